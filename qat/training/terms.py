"""The parts of a training loss."""

from collections.abc import Sequence
from dataclasses import dataclass

from qat.data.splits import Examples, Order, Rows
from qat.training.teacher import CACHED, TeacherCache
from qat.utils.batches import Inputs


@dataclass(frozen=True)
class Term:
    """A mean over the predictions of `size` rows in each step. A loss is the weighted sum."""

    examples: Examples
    order: Order
    size: int
    distils: bool = False
    """KL to the teacher, or else cross-entropy with the labels."""
    weight: float = 1.0
    cache: TeacherCache | None = None
    """Stands for the teacher on these examples."""

    def rows(self, step: int) -> list[int]:
        return self.order.take(step * self.size, self.size)

    def inputs(self, rows: Sequence[int]) -> Inputs:
        cached = {} if self.cache is None else {CACHED: self.cache.hidden(rows)}
        return self.examples.batch(rows) | cached


@dataclass(frozen=True)
class Listed:
    """Finished batches as examples, to be taken one at a time."""

    batches: Sequence[Inputs]

    def __len__(self) -> int:
        return len(self.batches)

    def batch(self, rows: Rows) -> Inputs:
        (row,) = rows
        return self.batches[row]
