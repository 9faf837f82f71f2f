"""Tasks whose data is a set of examples, and the three kinds of input that they take."""

import logging
import zlib
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qat.data.columns import known_names, text_columns, text_of
from qat.data.media import Medium, open_audio, open_image
from qat.data.options import FEW_TOKENS, DataOptions
from qat.data.rows import Batches, Collated, Example, read_examples
from qat.data.sources import Source, naming
from qat.data.splits import Order, Splits
from qat.layers.loss import IGNORED, UNLABELLED
from qat.tasks.base import Processor, Task
from qat.utils.batches import Inputs, longest_sequence
from qat.utils.progress import progress

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

_FOR_A_WINDOW = 4  # held-out examples
_PIXELS_A_TOKEN = 256


class Reading(NamedTuple):
    options: DataOptions
    model: "PreTrainedModel"
    processor: Processor

    @property
    def length(self) -> int:
        """The most tokens in a sequence."""
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        own = getattr(self.model.config, "max_target_positions", longest_sequence(self.model))
        return int(min(self.options.seq_len, own, getattr(tokenizer, "model_max_length", own)))


class ByExample(Task):
    medium: ClassVar[Medium | None] = None
    least_tokens: ClassVar[int] = 16
    """What an example counts for, at least, against `calibration_tokens`."""
    at_once: ClassVar[int] = 1
    """Examples in a batch that calibrates or is scored. Alone, each needs no padding."""

    def interpret(self, examples: list[Example], reading: Reading) -> list[Example]:
        """Fill in what `collate` needs, from their cells."""
        if self.medium and (bad := next((e for e in examples if len(e.media) != 1), None)):
            raise ValueError(
                f"{bad.place}: a row needs one file, in a column called {self.medium!r}"
            )
        return examples

    @abstractmethod
    def inputs(self, examples: Sequence[Example], reading: Reading) -> Inputs: ...

    def collate(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        """The inputs, and their `labels`."""
        labels = torch.tensor([example.label for example in examples])
        return self.inputs(examples, reading) | {"labels": labels}

    def labels(self, batch: Inputs) -> Tensor:
        first = next(value for value in batch.values() if isinstance(value, Tensor))
        return batch.get("labels", torch.full((len(first),), UNLABELLED).to(first.device))[:, None]

    def split(
        self,
        options: DataOptions,
        model: "PreTrainedModel",
        processor: Processor,
        batch_size: int = 1,
        steps: int = 0,
        synthetic: Tensor | None = None,
    ) -> Splits:
        reading = Reading(options, model, processor)
        evaluation = self.evaluation(*reading) if options.eval_data else None
        wanted = _FOR_A_WINDOW * options.eval_windows
        calibrating = -(-options.calibration_tokens // self.least_tokens)
        count = wanted + max(steps, 1) * batch_size + calibrating
        drawn = self._draw(options.source(), options, max(count, 5 * wanted))
        found, held_out = self._ready(drawn[:count], reading), min(wanted, max(len(drawn) // 5, 1))
        if len(found) < batch_size + held_out:
            raise ValueError(
                f"{options.data} gives {len(found)} examples, but one batch and the held-out data "
                f"need {batch_size + held_out}; add data, or lower --batch-size"
            )
        if held_out < wanted:
            logger.warning("The data is small: holding out %d examples.", held_out)
        splits = self.divide(found[held_out:], found[:held_out], reading)
        if steps:  # a batch that cannot be made, as without a padding token, fails now
            splits.examples.batch(splits.order.take(0, batch_size))
        about = repr([(Path(e.place).name, e.texts, e.label) for e in found])
        fingerprint = [len(found), zlib.crc32(about.encode())]
        return replace(splits, evaluation=evaluation or splits.validation, fingerprint=fingerprint)

    def divide(
        self, train: Sequence[Example], held_out: Sequence[Example], reading: Reading
    ) -> Splits:
        examples = Collated(train, partial(self.collate, reading=reading))
        order, sizes, total = Order(np.arange(len(train)), reading.options.seed), {}, 0
        # From the end of the first epoch, so that a short training run meets other examples.
        for row in reversed(order.take(0, len(train))):
            if total >= reading.options.calibration_tokens:
                break
            sizes[row] = max(_tokens(examples.batch([row])), self.least_tokens)
            total += sizes[row]
        few = list(sizes)[: max(len(sizes) * FEW_TOKENS // total, 1)]
        alike = sorted(sizes, key=sizes.__getitem__)  # neighbours of one length run together
        calibration = (Batches(examples, rows, self.at_once) for rows in (alike, few))
        held = self._batches(held_out, reading)
        return Splits(examples, order, next(calibration), next(calibration), held, held, [])

    def evaluation(
        self, options: DataOptions, model: "PreTrainedModel", processor: Processor
    ) -> Sequence[Inputs]:
        reading, count = Reading(options, model, processor), _FOR_A_WINDOW * options.eval_windows
        drawn = self._draw(options.eval_source(), options, count)
        return self._batches(self._ready(drawn, reading), reading)

    def _draw(self, source: Source, options: DataOptions, count: int) -> list[Example]:
        known = known_names(options.text_column, options.prompt_column)
        return read_examples(source, self.medium, known, count)

    def _ready(self, examples: list[Example], reading: Reading) -> list[Example]:
        if not (found := self.interpret(examples, reading)):
            raise ValueError(f"{examples[0].place} and all other rows hold no text")
        for example in progress(found, "Checking files") if self.medium else ():
            self.inputs([example], reading)
        return found

    def _batches(self, examples: Sequence[Example], reading: Reading) -> Batches:
        collated = Collated(examples, partial(self.collate, reading=reading))
        return Batches(collated, range(len(examples)), self.at_once)


class OnText(ByExample):
    pairs: ClassVar[tuple[tuple[str, str], ...]] = ()
    """Usual names of two columns that go together."""

    def interpret(self, examples: list[Example], reading: Reading) -> list[Example]:
        rows = [
            {k: v for k, v in e.cells.items() if k not in ("label", "labels")} for e in examples
        ]
        flags = reading.options.text_column, reading.options.prompt_column
        columns, found = text_columns(rows, *flags, self.pairs), []
        for example in examples:
            with naming(example.place):
                texts = tuple(text_of(example.cells, name) for name in columns)
            found += [replace(example, texts=texts)] if texts[0].strip() else []
        lengths = (len(reading.processor(e.texts[0], verbose=False)["input_ids"]) for e in found)
        logger.info(
            "Taking the text from %s. Empty: %d; cut at %d tokens: %d.",
            *(" and ".join(map(repr, columns)), len(examples) - len(found), reading.length),
            sum(length > reading.length for length in lengths),
        )
        return found

    def inputs(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        columns = (list(texts) for texts in zip(*(e.texts for e in examples), strict=True))
        options = {"truncation": True, "max_length": reading.length, "return_tensors": "pt"}
        return dict(reading.processor(*columns, padding=len(examples) > 1, **options))


class OnImages(ByExample):
    auto_processor, medium, least_tokens, at_once = "AutoImageProcessor", "image", 32, 8

    def inputs(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        images = []
        for example in examples:
            with naming(example.place):
                images.append(open_image(example.media[0]))
        return {"pixel_values": reading.processor(images, return_tensors="pt")["pixel_values"]}


class OnAudio(ByExample):
    auto_processor, medium, least_tokens = "AutoFeatureExtractor", "audio", 256

    def interpret(self, examples: list[Example], reading: Reading) -> list[Example]:
        extractor = getattr(reading.processor, "feature_extractor", reading.processor)
        if seconds := getattr(extractor, "chunk_length", None):
            logger.info("This model hears only the first %d seconds of each sound.", seconds)
        return super().interpret(examples, reading)

    def inputs(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        extractor = getattr(reading.processor, "feature_extractor", reading.processor)
        sounds, rate = [], extractor.sampling_rate
        for example in examples:
            with naming(example.place):
                sounds.append(open_audio(example.media[0], rate))
        # Whisper's pads to its own fixed length.
        padding = {} if hasattr(extractor, "chunk_length") else {"padding": True}
        return dict(extractor(sounds, sampling_rate=rate, return_tensors="pt", **padding))


def every_token(batch: Inputs) -> Tensor:
    """The batch's labels, or else UNLABELLED for all but padding."""
    if "labels" in batch:
        return batch["labels"]
    mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
    return torch.where(mask != 0, UNLABELLED, IGNORED)


def _tokens(batch: Inputs) -> int:
    if "input_ids" in batch or "pixel_values" not in batch:
        return batch["input_ids"].numel() if "input_ids" in batch else 0
    return batch["pixel_values"].shape[-2:].numel() // _PIXELS_A_TOKEN
