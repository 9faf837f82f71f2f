"""The data of a run: what trains, what calibrates, and what is held out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from qat.utils.batches import Inputs

Rows = Sequence[int] | NDArray[np.int64]


class Examples(Protocol):
    def __len__(self) -> int: ...

    def batch(self, rows: Rows) -> Inputs:
        """Model inputs with their labels. The row -1 is padding, of which nothing counts."""


def strided(total: int, count: int) -> NDArray[np.int64]:
    """Up to `count` rows, evenly spread."""
    return np.arange(min(count, total)) * max(total // max(count, 1), 1)


class Order:
    """The training rows, shuffled afresh for each epoch. A place in it is only a number, so a run
    can go on from any step, with any number of processes."""

    def __init__(self, rows: NDArray[np.int64], seed: int) -> None:
        self.size = len(rows)
        self._epoch = lru_cache(2)(lambda n: np.random.default_rng([seed, n]).permutation(rows))

    def take(self, start: int, count: int) -> list[int]:
        places = (divmod(place, self.size) for place in range(start, start + count))
        return [int(self._epoch(epoch)[index]) for epoch, index in places]


@dataclass(frozen=True)
class Splits:
    examples: Examples
    order: Order
    calibration: Sequence[Inputs]
    few: Sequence[Inputs]
    """Enough of `calibration` for ranges, and for the energy of channels."""
    validation: Sequence[Inputs]
    """Held out of the training data. Every choice is made on it, never on `evaluation`."""
    evaluation: Sequence[Inputs]
    fingerprint: list[int]
    """Tells whether a resumed run reads the same data."""
    broad: Sequence[Inputs] = ()
    """The model's own held-out text, where some is mixed into the data. Choices rest on it too."""
    unmixed: "Splits | None" = None
    """There, the data alone."""
