"""The data of a run: what trains, what calibrates, and what is held out."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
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


def digest_of(batches: Iterable[Inputs], earlier: str = "") -> str:
    """A hash of every tensor in the batches, and of an `earlier` digest."""
    digest = hashlib.sha256(earlier.encode())
    for batch in batches:
        for name, tensor in sorted(batch.items()):
            if isinstance(tensor, torch.Tensor):
                digest.update(f"{name}{tuple(tensor.shape)}".encode())
                digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def in_evaluation(left_out: Mapping[str, int]) -> dict[str, int]:
    """What is left out of the data for evaluation, under names that say so."""
    return {f"{name} (in --eval-data)": count for name, count in left_out.items()}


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
    small_calibration: Sequence[Inputs]
    """Enough of `calibration` for ranges, and for the energy of channels."""
    validation: Sequence[Inputs]
    """Held out of the training data. Every choice is made on it, never on `evaluation`."""
    evaluation: Sequence[Inputs]
    fingerprint: list[int]
    """Tells whether a resumed run reads the same data."""
    synthetic_validation: Sequence[Inputs] = ()
    """The model's own held-out text, where some is mixed into the data. Choices rest on it too."""
    unmixed: "Splits | None" = None
    """The splits of the user's data alone, where the model's own text is mixed in."""
    digest: str = ""
    """A hash of all tokens and loss masks, those of `evaluation` included."""
    left_out: dict[str, int] = field(default_factory=dict)
    """How much was dropped from the user's data, by a plain description of each kind."""
    stop_tokens: tuple[int, ...] = ()
    """The ids of the tokens that end the learned answers of the user's data."""
    learned_tokens: tuple[int, ...] = ()
    """The sorted ids that occur in the user's data, as inputs or as labels."""
