"""The terms of a training loss, each with its own examples."""

from collections.abc import Sequence
from dataclasses import dataclass

from qat.data.splits import Examples, Order, Rows
from qat.training.teacher import CACHED, TeacherCache
from qat.utils.batches import Inputs

PADDING_ROW = -1
"""The index of a row that only fills a batch. None of its predictions counts."""


@dataclass(frozen=True)
class Term:
    """A mean over the predictions of `size` rows in each step. The loss is a sum of terms."""

    examples: Examples
    order: Order
    size: int
    distils: bool = False
    """Whether this is the KL divergence from the teacher, or else the labels' cross-entropy."""
    weight: float = 1.0
    cache: TeacherCache | None = None
    """The teacher's outputs for these examples. Without them, the teacher runs live."""

    def rows(self, step: int) -> list[int]:
        """Return the indices of the examples that all processes together take in `step`."""
        return self.order.take(step * self.size, self.size)

    def inputs(self, rows: Sequence[int]) -> Inputs:
        """Return a batch of these rows, with the teacher's hidden states if they are cached."""
        batch = self.examples.batch(rows)
        if self.cache is None:
            return batch
        return batch | {CACHED: self.cache.hidden(rows, batch["labels"].shape[1])}


@dataclass(frozen=True)
class Listed:
    """Presents finished batches as `Examples`, in which each row is one whole batch."""

    batches: Sequence[Inputs]

    def __len__(self) -> int:
        return len(self.batches)

    def batch(self, rows: Rows) -> Inputs:
        """Return the batch at the one index in `rows`."""
        (row,) = rows
        return self.batches[row]
