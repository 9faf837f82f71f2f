"""Encoders that answer at each position: masked words, tags, and the frames of speech."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from qat.data.rows import Example
from qat.layers.loss import IGNORED, UNLABELLED
from qat.tasks.by_example import OnAudio, OnText, Reading, every_token
from qat.utils.batches import Inputs

_MASKED = 0.15


class TokenClassification(OnText):
    auto_model, mapping = "AutoModelForTokenClassification", "FOR_TOKEN_CLASSIFICATION_MAPPING"

    def interpret(self, examples: list[Example], reading: Reading) -> list[Example]:
        for cells in (example.cells for example in examples):
            if isinstance(words := cells.get("tokens"), list):
                cells.setdefault("text", " ".join(map(str, words)))
        return super().interpret(examples, reading)

    def collate(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        batch = self.inputs(examples, reading)
        return batch | {"labels": every_token(batch)}

    def labels(self, batch: Inputs) -> Tensor:
        return every_token(batch)


class MaskedLM(TokenClassification):
    auto_model, mapping = "AutoModelForMaskedLM", "FOR_MASKED_LM_MAPPING"

    def collate(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        """A text is masked alike whenever it is read."""
        batch, tokenizer = self.inputs(examples, reading), reading.processor
        if tokenizer.mask_token_id is None:
            raise ValueError("the tokenizer has no mask token; see --tokenizer")
        ids, labels = batch["input_ids"], torch.full_like(batch["input_ids"], IGNORED)
        for row, example in enumerate(examples):
            seed = torch.Generator().manual_seed(zlib.crc32("".join(example.texts).encode()))
            words = (~torch.isin(ids[row], torch.tensor(tokenizer.all_special_ids))).nonzero()[:, 0]
            count = max(round(_MASKED * len(words)), 1)
            chosen = words[torch.randperm(len(words), generator=seed)[:count]]
            labels[row, chosen], ids[row, chosen] = ids[row, chosen], tokenizer.mask_token_id
        return batch | {"labels": labels}


class Ctc(OnAudio):
    """Each frame's distribution is compared, so transcripts are not needed."""

    auto_model, mapping = "AutoModelForCTC", "FOR_CTC_MAPPING"

    def labels(self, batch: Inputs) -> Tensor:
        given = super().labels(batch).flatten(1)
        return torch.where((given == IGNORED).all(1, keepdim=True), IGNORED, UNLABELLED)
