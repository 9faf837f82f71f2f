"""Defines the base class of tasks whose data is a set of separate examples."""

import hashlib
import logging
import math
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

from qat.data.columns import known_names
from qat.data.media import Medium
from qat.data.options import SMALL_CALIBRATION_TOKENS, DataOptions
from qat.data.rows import Batches, Collated, Example, read_examples
from qat.data.sources import Source
from qat.data.splits import Order, Splits, in_evaluation
from qat.layers.loss import UNLABELLED
from qat.tasks.base import Processor, Task
from qat.utils.batches import Inputs, longest_sequence
from qat.utils.progress import progress

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

_EXAMPLES_PER_WINDOW = 4  # are held out for each of `eval_windows`
_HELD_OUT_ONE_IN = 5  # examples, at most
_PIXELS_PER_TOKEN = 256


@dataclass(frozen=True)
class Reading:
    """What a task needs to turn rows into batches, and its count of what it drops on the way."""

    options: DataOptions
    model: "PreTrainedModel"
    processor: Processor
    left_out: Counter[str] = field(default_factory=Counter)
    """How much has been dropped from the examples, by a plain description."""

    @property
    def tokenizer(self) -> Processor:
        """The processor's tokenizer, or the processor itself if it holds none."""
        return getattr(self.processor, "tokenizer", self.processor)

    @property
    def length(self) -> int:
        """The most tokens that a sequence may have."""
        model_limit = longest_target(self.model)
        tokenizer_limit = getattr(self.tokenizer, "model_max_length", model_limit)
        return int(min(self.options.seq_len, model_limit, tokenizer_limit))


class ByExample(Task):
    """A task that reads each row of its data as one example.

    `interpret` turns the cells of the rows into texts, labels and targets, once. `collate` then
    makes a batch of some examples whenever one is needed.
    """

    medium: ClassVar[Medium | None] = None
    """The kind of file that each example has, if any."""
    least_tokens: ClassVar[int] = 16
    """What an example counts for, at least, against `calibration_tokens`."""
    examples_per_batch: ClassVar[int] = 1
    """The size of a batch that calibrates or is scored. An example alone needs no padding."""

    def interpret(self, examples: list[Example], reading: Reading) -> list[Example]:
        """Return the usable examples, with what `collate` needs filled in from their cells."""
        for example in examples:
            if self.medium and len(example.media) != 1:
                raise ValueError(
                    f"{example.place}: a row needs one file, in a column called {self.medium!r}"
                )
        return examples

    def needs_whole_inputs(self, reading: Reading) -> bool:
        """Return whether the run learns targets that would be made up if their inputs were cut."""
        return False

    @abstractmethod
    def inputs(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        """Return the model's inputs for a batch of examples."""

    def collate(self, examples: Sequence[Example], reading: Reading) -> Inputs:
        """Return the model's inputs for a batch of examples, and their `labels`."""
        labels = torch.tensor([example.label for example in examples])
        return self.inputs(examples, reading) | {"labels": labels}

    def labels(self, batch: Inputs) -> Tensor:
        if "labels" in batch:
            return batch["labels"][:, None]
        first = next(value for value in batch.values() if isinstance(value, Tensor))
        return torch.full((len(first), 1), UNLABELLED, device=first.device)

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
        eval_reading = Reading(options, model, processor)
        evaluation = None
        if options.eval_data:
            evaluation = self._evaluation(eval_reading)

        examples, held_out = self._read_enough(reading, batch_size, steps)
        splits = self.divide(examples[held_out:], examples[:held_out], reading)
        if steps:  # a batch that cannot be made, as without a padding token, must fail now
            splits.examples.batch(splits.order.take(0, batch_size))

        all_examples = list(examples)
        if evaluation:
            all_examples += evaluation.examples.examples
        return replace(
            splits,
            evaluation=evaluation or splits.validation,
            fingerprint=_fingerprint(examples),
            digest=_digest(all_examples),
            left_out=dict(+reading.left_out) | in_evaluation(+eval_reading.left_out),
        )

    def divide(
        self, train: Sequence[Example], held_out: Sequence[Example], reading: Reading
    ) -> Splits:
        """Return the splits of these examples. The calibration sets come from `train`."""
        examples = Collated(train, partial(self.collate, reading=reading))
        order = Order(np.arange(len(train)), reading.options.seed)
        # Calibration takes from the end of the first epoch, so that a short training run meets
        # other examples.
        tokens_by_row = {}
        tokens = 0
        for row in reversed(order.take(0, len(train))):
            if tokens >= reading.options.calibration_tokens:
                break
            tokens_by_row[row] = max(_calibration_tokens(examples.batch([row])), self.least_tokens)
            tokens += tokens_by_row[row]

        rows = list(tokens_by_row)
        by_length = sorted(rows, key=tokens_by_row.__getitem__)  # equal lengths can run together
        small_count = max(len(rows) * SMALL_CALIBRATION_TOKENS // tokens, 1)
        calibration = Batches(examples, by_length, self.examples_per_batch)
        small_calibration = Batches(examples, rows[:small_count], self.examples_per_batch)
        validation = self._batches(held_out, reading)
        return Splits(examples, order, calibration, small_calibration, validation, validation, [])

    def evaluation(
        self, options: DataOptions, model: "PreTrainedModel", processor: Processor
    ) -> Sequence[Inputs]:
        return self._evaluation(Reading(options, model, processor))

    def _evaluation(self, reading: Reading) -> Batches:
        count = _EXAMPLES_PER_WINDOW * reading.options.eval_windows
        rows = self._draw(reading.options.eval_source(), reading, count)
        return self._batches(self._prepare(rows, reading), reading)

    def _read_enough(
        self, reading: Reading, batch_size: int, steps: int
    ) -> tuple[list[Example], int]:
        """Return the examples that the run needs, and how many of the first ones to hold out."""
        options = reading.options
        for_validation = _EXAMPLES_PER_WINDOW * options.eval_windows
        for_training = max(steps, 1) * batch_size
        for_calibration = math.ceil(options.calibration_tokens / self.least_tokens)
        needed = for_validation + for_training + for_calibration
        # More rows may be drawn than are used, to see whether the data can spare the held-out ones.
        rows = self._draw(options.source(), reading, max(needed, _HELD_OUT_ONE_IN * for_validation))
        examples = self._prepare(rows[:needed], reading)
        held_out = min(for_validation, max(len(rows) // _HELD_OUT_ONE_IN, 1))
        if len(examples) < batch_size + held_out:
            raise ValueError(
                f"{options.data} gives {len(examples)} examples, but one batch and the held-out "
                f"data need {batch_size + held_out}; add data, or lower --batch-size"
            )
        if held_out < for_validation:
            logger.warning("The data is small: holding out %d examples.", held_out)
        return examples, held_out

    def _draw(self, source: Source, reading: Reading, count: int) -> list[Example]:
        """Read up to `count` rows, as examples that are not interpreted yet."""
        columns = known_names(reading.options.text_column, reading.options.prompt_column)
        rows = read_examples(source, self.medium, columns, count)
        reading.left_out.update(source.left_out)
        return rows

    def _prepare(self, rows: list[Example], reading: Reading) -> list[Example]:
        """Interpret the rows, and open each of their files once, so that a bad one fails early."""
        examples = self.interpret(rows, reading)
        if not examples:
            reasons = "".join(f"; {name}: {count:,}" for name, count in (+reading.left_out).items())
            raise ValueError(f"{rows[0].place} and all other rows hold no text to use{reasons}")
        if self.medium:
            for example in progress(examples, "Checking files"):
                self.inputs([example], reading)
        return examples

    def _batches(self, examples: Sequence[Example], reading: Reading) -> Batches:
        collated = Collated(examples, partial(self.collate, reading=reading))
        return Batches(collated, range(len(examples)), self.examples_per_batch)


def longest_target(model: "PreTrainedModel") -> int:
    """Return the most tokens that a model takes. Whisper has its own name for that limit."""
    return getattr(model.config, "max_target_positions", longest_sequence(model))


def _fingerprint(examples: Sequence[Example]) -> list[int]:
    """Return the number of examples, and a checksum of their places, texts and labels."""
    summary = [(Path(example.place).name, example.texts, example.label) for example in examples]
    return [len(examples), zlib.crc32(repr(summary).encode())]


def _digest(examples: Sequence[Example]) -> str:
    """Return a hash of the examples as the data gives them.

    Decoded media and targets that the model writes are left out, since they may differ between
    machines.
    """
    digest = hashlib.sha256()
    for example in examples:
        digest.update(repr((example.texts, example.label, example.cells)).encode())
        for medium in example.media:
            if isinstance(medium, Path):
                digest.update(medium.read_bytes())
            elif isinstance(medium, bytes):
                digest.update(medium)
    return digest.hexdigest()


def _calibration_tokens(batch: Inputs) -> int:
    """Return what a batch of one example counts for. A sound has only its task's `least_tokens`."""
    if "input_ids" in batch:
        return batch["input_ids"].numel()
    if "pixel_values" in batch:
        return batch["pixel_values"].shape[-2:].numel() // _PIXELS_PER_TOKEN
    return 0
