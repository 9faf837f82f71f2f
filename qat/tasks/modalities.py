"""Turns examples of text, images or sound into a model's inputs. Tasks inherit one of these."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from qat.data.columns import count_unread_cells, text_columns, text_of
from qat.data.media import open_audio, open_image
from qat.data.options import DataOptions
from qat.data.rows import Example
from qat.data.sources import naming
from qat.tasks.base import Processor
from qat.tasks.by_example import ByExample, Reading
from qat.utils.batches import Inputs

logger = logging.getLogger(__name__)

_LABEL_COLUMNS = ("label", "labels")


class OnText(ByExample):
    """A task whose examples are a text, or a pair of texts."""

    pairs: ClassVar[tuple[tuple[str, str], ...]] = ()
    """The usual names of two columns that go together."""

    def interpret(self, examples: list[Example], reading: Reading) -> list[Example]:
        examples = self.with_texts(examples, reading.options, reading.left_out)
        return [example for example in examples if self.keeps(example, reading)]

    def with_texts(
        self, examples: list[Example], options: DataOptions, left_out: Counter[str]
    ) -> list[Example]:
        """Return the examples that have a text, with their `texts` filled in."""
        rows = [
            {name: cell for name, cell in example.cells.items() if name not in _LABEL_COLUMNS}
            for example in examples
        ]
        columns = text_columns(rows, options.text_column, options.prompt_column, self.pairs)
        logger.info("Taking the text from %s.", " and ".join(map(repr, columns)))
        filled = []
        for example, row in zip(examples, rows, strict=True):
            count_unread_cells(row, columns, left_out)
            with naming(example.place):
                texts = tuple(text_of(example.cells, name) for name in columns)
            if texts[0].strip():
                filled.append(replace(example, texts=texts))
            else:
                left_out["rows without text"] += 1
        return filled

    def keeps(self, example: Example, reading: Reading) -> bool:
        """Return whether an example is of use. One that is too long is kept, cut and counted."""
        if count_tokens(example.texts, reading.processor) > reading.length:
            reading.left_out[f"ends of texts that have more than {reading.length:,} tokens"] += 1
        return True

    def inputs(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        rows = [example.texts for example in examples]
        columns = [list(column) for column in zip(*rows, strict=True)]
        encoded = reading.processor(
            *columns,
            padding=len(examples) > 1,
            truncation=True,
            max_length=reading.length,
            return_tensors="pt",
        )
        return dict(encoded)


class OnImages(ByExample):
    """A task whose examples are one image each."""

    auto_processor = "AutoImageProcessor"
    medium = "image"
    least_tokens = 32
    examples_per_batch = 8

    def inputs(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        images = []
        for example in examples:
            with naming(example.place):
                images.append(open_image(example.media[0]))
        return {"pixel_values": reading.processor(images, return_tensors="pt")["pixel_values"]}


class OnAudio(ByExample):
    """A task whose examples are one sound each."""

    auto_processor = "AutoFeatureExtractor"
    medium = "audio"
    least_tokens = 256

    def interpret(self, examples: list[Example], reading: Reading) -> list[Example]:
        examples = super().interpret(examples, reading)
        extractor = _feature_extractor(reading)
        seconds = getattr(extractor, "chunk_length", None)  # all that Whisper hears of a sound
        if not seconds:
            return examples
        kept = []
        for example in examples:
            sound = _sound_of(example, extractor.sampling_rate)
            if len(sound) <= seconds * extractor.sampling_rate:
                kept.append(example)
            elif self.needs_whole_inputs(reading):
                description = f"sounds of more than the {seconds} seconds that the model hears"
                reading.left_out[description] += 1
            else:
                reading.left_out[f"ends of sounds of more than {seconds} seconds"] += 1
                kept.append(example)
        return kept

    def inputs(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        extractor = _feature_extractor(reading)
        rate = extractor.sampling_rate
        sounds = [_sound_of(example, rate) for example in examples]
        options = {"sampling_rate": rate, "return_tensors": "pt"}
        if not hasattr(extractor, "chunk_length"):  # Whisper's extractor pads to that length itself
            options["padding"] = True
        return dict(extractor(sounds, **options))


def count_tokens(texts: Sequence[str], tokenizer: Processor) -> int:
    """Return the length of a text, or of a pair of texts that are read together."""
    return len(tokenizer(*texts, verbose=False)["input_ids"])


def _feature_extractor(reading: Reading) -> Any:
    return getattr(reading.processor, "feature_extractor", reading.processor)


def _sound_of(example: Example, rate: int) -> Any:
    with naming(example.place):
        return open_audio(example.media[0], rate)
