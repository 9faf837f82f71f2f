"""Tasks whose data is a set of examples, and the three kinds of input that they take."""

import hashlib
import logging
import zlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from torch import Tensor

from qat.data.columns import known_names, text_columns, text_of
from qat.data.media import Medium, open_audio, open_image
from qat.data.options import SMALL_CALIBRATION_TOKENS, DataOptions
from qat.data.rows import Batches, Collated, Example, read_examples
from qat.data.sources import Source, naming
from qat.data.splits import Order, Splits, in_evaluation
from qat.layers.loss import IGNORED, UNLABELLED
from qat.tasks.base import Processor, Task
from qat.utils.batches import Inputs, longest_sequence
from qat.utils.progress import progress

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

_FOR_A_WINDOW = 4  # held-out examples
_PIXELS_A_TOKEN = 256


@dataclass(frozen=True)
class Reading:
    options: DataOptions
    model: "PreTrainedModel"
    processor: Processor
    left_out: Counter[str] = field(default_factory=Counter)
    """What has been dropped from the examples, by a plain description."""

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

    def needs_whole_inputs(self, reading: Reading) -> bool:
        """Whether the run learns targets that would be made up if their inputs were cut."""
        return False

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
        evaluating = Reading(options, model, processor)
        evaluation = self._evaluation(evaluating) if options.eval_data else None
        wanted = _FOR_A_WINDOW * options.eval_windows
        calibrating = -(-options.calibration_tokens // self.least_tokens)
        count = wanted + max(steps, 1) * batch_size + calibrating
        drawn = self._draw(options.source(), reading, max(count, 5 * wanted))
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
        scored = evaluation.examples.examples if evaluation else ()
        return replace(
            splits,
            evaluation=evaluation or splits.validation,
            fingerprint=fingerprint,
            digest=self._digest([*found, *scored]),
            left_out=dict(+reading.left_out) | in_evaluation(+evaluating.left_out),
        )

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
        few = list(sizes)[: max(len(sizes) * SMALL_CALIBRATION_TOKENS // total, 1)]
        alike = sorted(sizes, key=sizes.__getitem__)  # neighbours of one length run together
        calibration = (Batches(examples, rows, self.at_once) for rows in (alike, few))
        held = self._batches(held_out, reading)
        return Splits(examples, order, next(calibration), next(calibration), held, held, [])

    def evaluation(
        self, options: DataOptions, model: "PreTrainedModel", processor: Processor
    ) -> Sequence[Inputs]:
        return self._evaluation(Reading(options, model, processor))

    def _evaluation(self, reading: Reading) -> Batches:
        count = _FOR_A_WINDOW * reading.options.eval_windows
        drawn = self._draw(reading.options.eval_source(), reading, count)
        return self._batches(self._ready(drawn, reading), reading)

    def _draw(self, source: Source, reading: Reading, count: int) -> list[Example]:
        known = known_names(reading.options.text_column, reading.options.prompt_column)
        examples = read_examples(source, self.medium, known, count)
        reading.left_out.update(source.left_out)
        return examples

    def _digest(self, examples: Sequence[Example]) -> str:
        """A hash of the examples as they are given. Decoded media, and targets that the model
        writes, may differ between machines."""
        digest = hashlib.sha256()
        for example in examples:
            digest.update(repr((example.texts, example.label, example.cells)).encode())
            for medium in example.media:
                if isinstance(medium, Path):
                    medium = medium.read_bytes()
                if isinstance(medium, bytes):
                    digest.update(medium)
        return digest.hexdigest()

    def _ready(self, examples: list[Example], reading: Reading) -> list[Example]:
        if not (found := self.interpret(examples, reading)):
            reasons = "".join(f"; {name}: {n:,}" for name, n in (+reading.left_out).items())
            raise ValueError(f"{examples[0].place} and all other rows hold no text to use{reasons}")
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
        examples = self.with_texts(examples, reading.options, reading.left_out)
        return [example for example in examples if self.keeps(example, reading)]

    def with_texts(
        self, examples: list[Example], options: DataOptions, left_out: Counter[str]
    ) -> list[Example]:
        """The examples that have a text, with their `texts` filled in."""
        rows = [
            {k: v for k, v in e.cells.items() if k not in ("label", "labels")} for e in examples
        ]
        columns = text_columns(rows, options.text_column, options.prompt_column, self.pairs)
        logger.info("Taking the text from %s.", " and ".join(map(repr, columns)))
        filled = []
        for example in examples:
            with naming(example.place):
                texts = tuple(text_of(example.cells, name) for name in columns)
            if texts[0].strip():
                filled.append(replace(example, texts=texts))
            else:
                left_out["rows without text"] += 1
        return filled

    def keeps(self, example: Example, reading: Reading) -> bool:
        """Whether an example is of use. One that is too long is cut, and counted."""
        if count_tokens(example.texts, reading.processor) > reading.length:
            reading.left_out[f"ends of texts that have more than {reading.length:,} tokens"] += 1
        return True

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
        examples = super().interpret(examples, reading)
        extractor = getattr(reading.processor, "feature_extractor", reading.processor)
        seconds = getattr(extractor, "chunk_length", None)
        if not seconds:
            return examples
        kept = []
        for example in examples:
            with naming(example.place):
                sound = open_audio(example.media[0], extractor.sampling_rate)
            if len(sound) <= seconds * extractor.sampling_rate:
                kept.append(example)
            elif self.needs_whole_inputs(reading):
                reading.left_out[
                    f"sounds of more than the {seconds} seconds that the model hears"
                ] += 1
            else:
                reading.left_out[f"ends of sounds of more than {seconds} seconds"] += 1
                kept.append(example)
        return kept

    def inputs(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        extractor = getattr(reading.processor, "feature_extractor", reading.processor)
        sounds, rate = [], extractor.sampling_rate
        for example in examples:
            with naming(example.place):
                sounds.append(open_audio(example.media[0], rate))
        # Whisper's pads to its own fixed length.
        padding = {} if hasattr(extractor, "chunk_length") else {"padding": True}
        return dict(extractor(sounds, sampling_rate=rate, return_tensors="pt", **padding))


def count_tokens(texts: Sequence[str], tokenizer: Processor) -> int:
    """The length of a text, or of a pair of texts that are read together."""
    return len(tokenizer(*texts, verbose=False)["input_ids"])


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
