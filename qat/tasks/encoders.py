"""The tasks of encoders that predict at each position: tags, masked tokens and speech frames."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from qat.data.rows import Example
from qat.layers.loss import IGNORED, UNLABELLED
from qat.tasks.base import token_labels
from qat.tasks.by_example import Reading
from qat.tasks.modalities import OnAudio, OnText
from qat.utils.batches import Inputs

_MASKED_SHARE = 0.15


class TokenClassification(OnText):
    """A tagger. Its logits at each token are compared with the float model's, without labels."""

    auto_model = "AutoModelForTokenClassification"
    mapping = "FOR_TOKEN_CLASSIFICATION_MAPPING"

    def interpret(self, examples: list[Example], reading: Reading) -> list[Example]:
        for example in examples:
            words = example.cells.get("tokens")
            if isinstance(words, list):
                example.cells.setdefault("text", " ".join(map(str, words)))
        return super().interpret(examples, reading)

    def collate(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        batch = self.inputs(examples, reading)
        return batch | {"labels": self.labels(batch)}

    def labels(self, batch: Inputs) -> Tensor:
        return token_labels(batch, "input_ids", "attention_mask")


class MaskedLM(TokenClassification):
    """A model that predicts masked tokens. A text is masked alike whenever it is read."""

    auto_model = "AutoModelForMaskedLM"
    mapping = "FOR_MASKED_LM_MAPPING"

    def collate(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        batch = self.inputs(examples, reading)
        tokenizer = reading.processor
        if tokenizer.mask_token_id is None:
            raise ValueError("the tokenizer has no mask token; see --tokenizer")
        ids = batch["input_ids"]
        labels = torch.full_like(ids, IGNORED)
        special_ids = torch.tensor(tokenizer.all_special_ids)
        for row, example in enumerate(examples):
            generator = torch.Generator().manual_seed(zlib.crc32("".join(example.texts).encode()))
            maskable = (~torch.isin(ids[row], special_ids)).nonzero()[:, 0]
            count = max(round(_MASKED_SHARE * len(maskable)), 1)
            masked = maskable[torch.randperm(len(maskable), generator=generator)[:count]]
            labels[row, masked] = ids[row, masked]
            ids[row, masked] = tokenizer.mask_token_id
        return batch | {"labels": labels}


class Ctc(OnAudio):
    """A CTC speech model. Its logits at each frame are compared, so it needs no transcripts."""

    auto_model = "AutoModelForCTC"
    mapping = "FOR_CTC_MAPPING"

    def labels(self, batch: Inputs) -> Tensor:
        is_ignored = (super().labels(batch).flatten(1) == IGNORED).all(1, keepdim=True)
        return torch.where(is_ignored, IGNORED, UNLABELLED)
