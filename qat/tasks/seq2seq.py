"""Encoder-decoders, from text or from speech."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from qat.conversion.modes import evaluating
from qat.data.columns import known_names, text_columns, text_of
from qat.data.lengths import context_of, quietly, rounded_up
from qat.data.options import USUAL_LENGTH, DataOptions
from qat.data.rows import Example, read_examples
from qat.data.sources import naming
from qat.data.splits import strided
from qat.layers.loss import IGNORED, UNLABELLED
from qat.tasks.base import Processor
from qat.tasks.by_example import ByExample, OnAudio, OnText, Reading, count_tokens
from qat.tasks.writing import CUT, PROMPTS, Prompt
from qat.utils.batches import Inputs, as_dict, longest_sequence
from qat.utils.devices import device_of
from qat.utils.progress import progress

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

logger = logging.getLogger(__name__)

_WRITTEN = 64  # tokens of a target that the model writes
_MEASURED = 2**14  # examples, whose lengths decide that of the sequences
_TRANSCRIPTS = ("text", "sentence", "transcription", "transcript")


class EncoderDecoder(ByExample):
    """Where the data has no targets, the float model writes them."""

    @classmethod
    def recognises(cls, classes: Collection[str], config: "PreTrainedConfig") -> bool:
        return super().recognises(classes, config) and config.is_encoder_decoder

    def needs_whole_inputs(self, reading: Reading) -> bool:
        return reading.options.learns

    def with_targets(
        self, examples: list[Example], targets: Sequence[str] | None, reading: Reading
    ) -> list[Example]:
        if not examples:
            return []
        if targets is None:
            logger.info("The data has no targets, so the float model writes them.")
            size = 16 if self.medium else 64
            starts = progress(range(0, len(examples), size), "Writing targets")
            batches = (self.inputs(examples[at : at + size], reading) for at in starts)
            length = min(_WRITTEN, reading.length // 2)
            rows = [row for batch in batches for row in _write(reading.model, batch, length)]
        else:
            tokenizer = getattr(reading.processor, "tokenizer", reading.processor)
            configs = reading.model.generation_config, reading.model.config
            start = next(n for c in configs if (n := c.decoder_start_token_id) is not None)
            encoded = tokenizer(text_target=list(targets), verbose=False)["input_ids"]
            rows = [ids if ids[:1] == [start] and ids[1:] else [start, *ids] for ids in encoded]
        cut = sum(len(row) > reading.length for row in rows)
        reading.left_out[f"ends of targets that have more than {reading.length:,} tokens"] += cut
        pairs = zip(examples, rows, strict=True)
        return [replace(example, target=tuple(row[: reading.length])) for example, row in pairs]

    def collate(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        rows = [torch.tensor(example.target) for example in examples]
        targets = pad_sequence(rows, batch_first=True, padding_value=IGNORED)
        decoder = {
            "decoder_input_ids": targets[:, :-1].clamp(min=0),
            "labels": targets[:, 1:].clone(),
        }
        return self.inputs(examples, reading) | decoder

    def labels(self, batch: Inputs) -> Tensor:
        if "labels" in batch:
            return batch["labels"]
        mask = batch.get("decoder_attention_mask", torch.ones_like(batch["decoder_input_ids"]))
        return torch.where(mask != 0, UNLABELLED, IGNORED)

    def prompts(self, batches: Sequence[Inputs], processor: Processor) -> list[Prompt]:
        def text(ids: Tensor) -> str:
            decoded: str = processor.decode(ids[ids >= 0].tolist(), skip_special_tokens=True)
            return decoded

        return [
            Prompt(
                {k: v[:1] for k, v in batch.items() if k not in ("labels", "decoder_input_ids")},
                f"{text(batch['input_ids'][0])} " if "input_ids" in batch else "",
                text(batch["labels"][0]),
            )
            for batch in (batches[index] for index in strided(len(batches), PROMPTS))
        ]

    def show(
        self, model: "PreTrainedModel", processor: Processor, prompts: Sequence[Prompt], tokens: int
    ) -> list[str]:
        most = getattr(model.config, "max_target_positions", longest_sequence(model)) // 2
        length = min(tokens, _WRITTEN, most)
        rows = [_write(model, prompt.inputs, length)[0] for prompt in prompts]
        return [
            processor.decode(row, skip_special_tokens=True) + CUT * (len(row) > length)
            for row in rows
        ]


class Seq2Seq(EncoderDecoder, OnText):
    auto_model, mapping = "AutoModelForSeq2SeqLM", "FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING"
    pairs = (
        *(("source", "target"), ("input", "output"), ("input", "target")),
        *(("text", "summary"), ("document", "summary"), ("article", "highlights")),
    )

    def fitting_length(
        self, options: DataOptions, config: "PreTrainedConfig", processor: Processor
    ) -> int:
        known = known_names(options.text_column, options.prompt_column)
        with quietly():
            examples = read_examples(options.source(), None, known, _MEASURED)
            examples = self.with_texts(examples, options, Counter())
        # A target also has the token that the decoder starts from.
        lengths = (count_tokens([text], processor) + 1 for e in examples for text in e.texts)
        longest = rounded_up(max(USUAL_LENGTH, max(lengths, default=0)))
        return int(min(longest, context_of(config), processor.model_max_length))

    def keeps(self, example: Example, reading: Reading) -> bool:
        source, has_target = replace(example, texts=example.texts[:1]), len(example.texts) > 1
        if not (has_target and self.needs_whole_inputs(reading)):
            return super().keeps(source, reading)
        if not example.texts[1].strip():
            reading.left_out["rows without a target"] += 1
            return False
        fits = count_tokens(source.texts, reading.processor) <= reading.length
        if not fits:
            reading.left_out[f"pairs whose source has more than {reading.length:,} tokens"] += 1
        return fits

    def interpret(self, examples: list[Example], reading: Reading) -> list[Example]:
        found = super().interpret(examples, reading)
        targets = [example.texts[1] for example in found if example.texts[1:]] or None
        sources = [replace(example, texts=example.texts[:1]) for example in found]
        return self.with_targets(sources, targets, reading)


class SpeechSeq2Seq(EncoderDecoder, OnAudio):
    auto_model, mapping = "AutoModelForSpeechSeq2Seq", "FOR_SPEECH_SEQ_2_SEQ_MAPPING"
    auto_processor = "AutoProcessor"

    def interpret(self, examples: list[Example], reading: Reading) -> list[Example]:
        examples, rows = super().interpret(examples, reading), [e.cells for e in examples]
        usual = (name for name in _TRANSCRIPTS if any(name in row for row in rows))
        if (given := reading.options.text_column or next(usual, None)) is None:
            return self.with_targets(examples, None, reading)
        (column,), targets = text_columns(rows, given, None), []
        for example in examples:
            with naming(example.place):
                targets.append(text_of(example.cells, column))
        return self.with_targets(examples, targets, reading)


@torch.no_grad()
def _write(model: "PreTrainedModel", batch: Inputs, length: int) -> list[list[int]]:
    """Greedily. Each row has the tokens that it started from, and ends with its first end token."""
    greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "min_length": 0}
    greedy |= {"max_length": 1 + length, "return_dict_in_generate": True}
    with evaluating(model):
        inputs = as_dict(batch, device_of(model))
        rows = model.generate(**inputs, **greedy).sequences.tolist()
    given = model.generation_config.eos_token_id
    ends = given if isinstance(given, list) else [given]
    return [
        row[: next((n + 1 for n, t in enumerate(row) if n and t in ends), None)] for row in rows
    ]
