"""The tasks of encoder-decoder models, which read a text or a sound and write a text."""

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
from qat.layers.loss import IGNORED
from qat.tasks.base import Processor, token_labels
from qat.tasks.by_example import ByExample, Reading, longest_target
from qat.tasks.modalities import OnAudio, OnText, count_tokens
from qat.tasks.writing import CUT, PROMPTS, Prompt, configured_end_tokens, first_end
from qat.utils.batches import Inputs, as_dict
from qat.utils.devices import device_of
from qat.utils.progress import progress

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

logger = logging.getLogger(__name__)

_LONGEST_WRITTEN_TARGET = 64  # tokens
# The batches in which the model writes targets have so many examples.
_TEXTS_PER_BATCH = 64
_SOUNDS_PER_BATCH = 16
_EXAMPLES_MEASURED = 2**14  # to choose the length of the sequences
_TRANSCRIPT_COLUMNS = ("text", "sentence", "transcription", "transcript")


class EncoderDecoder(ByExample):
    """A model that writes a target for each input. The float model writes missing ones."""

    writes_targets = True

    @classmethod
    def recognises(cls, classes: Collection[str], config: "PreTrainedConfig") -> bool:
        return super().recognises(classes, config) and config.is_encoder_decoder

    def needs_whole_inputs(self, reading: Reading) -> bool:
        return reading.options.learns

    def with_targets(
        self, examples: list[Example], texts: Sequence[str] | None, reading: Reading
    ) -> list[Example]:
        """Return the examples with their `target` tokens: those of `texts`, or else the model's."""
        if not examples:
            return []
        if texts is None:
            targets = self._write_targets(examples, reading)
        else:
            targets = _encode_targets(texts, reading)
        cut = sum(len(target) > reading.length for target in targets)
        reading.left_out[f"ends of targets that have more than {reading.length:,} tokens"] += cut
        return [
            replace(example, target=tuple(target[: reading.length]))
            for example, target in zip(examples, targets, strict=True)
        ]

    def collate(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        rows = [torch.tensor(example.target) for example in examples]
        targets = pad_sequence(rows, batch_first=True, padding_value=IGNORED)
        decoder = {
            "decoder_input_ids": targets[:, :-1].clamp(min=0),
            "labels": targets[:, 1:].clone(),
        }
        return self.inputs(examples, reading) | decoder

    def labels(self, batch: Inputs) -> Tensor:
        return token_labels(batch, "decoder_input_ids", "decoder_attention_mask")

    def prompts(self, batches: Sequence[Inputs], processor: Processor) -> list[Prompt]:
        return [_prompt_of(batches[index], processor) for index in strided(len(batches), PROMPTS)]

    def show(
        self, model: "PreTrainedModel", processor: Processor, prompts: Sequence[Prompt], tokens: int
    ) -> list[str]:
        length = min(tokens, _LONGEST_WRITTEN_TARGET, longest_target(model) // 2)
        texts = []
        for prompt in prompts:
            target = _generate(model, prompt.inputs, length)[0]
            text = processor.decode(target, skip_special_tokens=True)
            if len(target) > length:
                text += CUT
            texts.append(text)
        return texts

    def _write_targets(self, examples: list[Example], reading: Reading) -> list[list[int]]:
        logger.info("The data has no targets, so the float model writes them.")
        batch_size = _SOUNDS_PER_BATCH if self.medium else _TEXTS_PER_BATCH
        length = min(_LONGEST_WRITTEN_TARGET, reading.length // 2)
        targets = []
        for start in progress(range(0, len(examples), batch_size), "Writing targets"):
            batch = self.inputs(examples[start : start + batch_size], reading)
            targets += _generate(reading.model, batch, length)
        return targets


class Seq2Seq(EncoderDecoder, OnText):
    """A model that translates or summarises. An example is a source, with or without a target."""

    auto_model = "AutoModelForSeq2SeqLM"
    mapping = "FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING"
    pairs = (
        ("source", "target"),
        ("input", "output"),
        ("input", "target"),
        ("text", "summary"),
        ("document", "summary"),
        ("article", "highlights"),
    )

    def fitting_length(
        self, options: DataOptions, config: "PreTrainedConfig", processor: Processor
    ) -> int:
        columns = known_names(options.text_column, options.prompt_column)
        with quietly():
            examples = read_examples(options.source(), None, columns, _EXAMPLES_MEASURED)
            examples = self.with_texts(examples, options, Counter())
        longest = USUAL_LENGTH
        for example in examples:
            for text in example.texts:
                # A target also has the token that the decoder starts from.
                longest = max(longest, count_tokens([text], processor) + 1)
        return int(min(rounded_up(longest), context_of(config), processor.model_max_length))

    def keeps(self, example: Example, reading: Reading) -> bool:
        source = _source_of(example)
        has_target = len(example.texts) > 1
        if not (has_target and self.needs_whole_inputs(reading)):
            return super().keeps(source, reading)
        if not example.texts[1].strip():
            reading.left_out["rows without a target"] += 1
            return False
        if count_tokens(source.texts, reading.processor) > reading.length:
            reading.left_out[f"pairs whose source has more than {reading.length:,} tokens"] += 1
            return False
        return True

    def interpret(self, examples: list[Example], reading: Reading) -> list[Example]:
        examples = super().interpret(examples, reading)
        targets = [example.texts[1] for example in examples if len(example.texts) > 1]
        sources = [_source_of(example) for example in examples]
        return self.with_targets(sources, targets or None, reading)


class SpeechSeq2Seq(EncoderDecoder, OnAudio):
    """A model that transcribes. An example is a sound, with or without its transcript."""

    auto_model = "AutoModelForSpeechSeq2Seq"
    auto_processor = "AutoProcessor"
    mapping = "FOR_SPEECH_SEQ_2_SEQ_MAPPING"

    def interpret(self, examples: list[Example], reading: Reading) -> list[Example]:
        examples = super().interpret(examples, reading)
        column = _transcript_column(examples, reading.options)
        if column is None:
            return self.with_targets(examples, None, reading)
        transcripts = []
        for example in examples:
            with naming(example.place):
                transcripts.append(text_of(example.cells, column))
        return self.with_targets(examples, transcripts, reading)


def _source_of(example: Example) -> Example:
    return replace(example, texts=example.texts[:1])


def _transcript_column(examples: Sequence[Example], options: DataOptions) -> str | None:
    """Return the column that the user names, or else a usual one that the rows have, if any."""
    rows = [example.cells for example in examples]
    usual_names = (name for name in _TRANSCRIPT_COLUMNS if any(name in row for row in rows))
    name = options.text_column or next(usual_names, None)
    if name is None:
        return None
    (column,) = text_columns(rows, name, None)  # this raises if the rows lack it
    return column


def _encode_targets(texts: Sequence[str], reading: Reading) -> list[list[int]]:
    """Return the tokens of each text, beginning with the one that the decoder starts from."""
    start = reading.model.generation_config.decoder_start_token_id
    if start is None:
        start = reading.model.config.decoder_start_token_id
    targets = []
    for ids in reading.tokenizer(text_target=list(texts), verbose=False)["input_ids"]:
        # A lone token is the end of an empty text, even where that is the start token too.
        has_start = len(ids) > 1 and ids[0] == start
        if not has_start:
            ids = [start, *ids]
        targets.append(ids)
    return targets


def _prompt_of(batch: Inputs, processor: Processor) -> Prompt:
    """Return the first example of a batch as a prompt. That of a sound has no text."""

    def decode(ids: Tensor) -> str:
        decoded: str = processor.decode(ids[ids >= 0].tolist(), skip_special_tokens=True)
        return decoded

    decoder_keys = ("labels", "decoder_input_ids")
    inputs = {key: value[:1] for key, value in batch.items() if key not in decoder_keys}
    text = ""
    if "input_ids" in batch:
        text = decode(batch["input_ids"][0]) + " "
    return Prompt(inputs, text, answer=decode(batch["labels"][0]))


@torch.no_grad()
def _generate(model: "PreTrainedModel", batch: Inputs, length: int) -> list[list[int]]:
    """Return greedy targets, from the tokens that they start from to their first end token."""
    with evaluating(model):
        output = model.generate(
            **as_dict(batch, device_of(model)),
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            min_length=0,
            max_length=1 + length,
            return_dict_in_generate=True,
        )
    ends = configured_end_tokens(model)
    targets = []
    for target in output.sequences.tolist():
        end = first_end(target, ends, start=1)  # some decoders start from their end token
        if end is not None:
            target = target[: end + 1]
        targets.append(target)
    return targets
