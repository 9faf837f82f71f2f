"""The splits of a run say which data trains, which calibrates, and which is held out."""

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
    """Examples are numbered rows, of which any can be put in a batch."""

    def __len__(self) -> int: ...

    def batch(self, rows: Rows) -> Inputs:
        """Return model inputs with their labels. The row -1 is padding, which has no loss."""


def strided(total: int, count: int) -> NDArray[np.int64]:
    """Return up to `count` evenly spread indices below `total`."""
    stride = max(total // max(count, 1), 1)
    return np.arange(min(count, total)) * stride


def digest_of(batches: Iterable[Inputs], earlier: str = "") -> str:
    """Return a hash of every tensor in the batches, and of an `earlier` digest."""
    digest = hashlib.sha256(earlier.encode())
    for batch in batches:
        for name, tensor in sorted(batch.items()):
            if isinstance(tensor, torch.Tensor):
                digest.update(f"{name}{tuple(tensor.shape)}".encode())
                digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def in_evaluation(left_out: Mapping[str, int]) -> dict[str, int]:
    """Return the counts of what is left out of `--eval-data`, under names that say so."""
    return {f"{name} (in --eval-data)": count for name, count in left_out.items()}


class Order:
    """An order lists the training rows without end, shuffled afresh for each epoch.

    A position in it is only a number, so a run can resume at any step, with any number of ranks.
    """

    def __init__(self, rows: NDArray[np.int64], seed: int) -> None:
        @lru_cache(2)  # a batch may span two epochs
        def rows_of_epoch(epoch: int) -> NDArray[np.int64]:
            return np.random.default_rng([seed, epoch]).permutation(rows)

        self.size = len(rows)
        self._epoch = rows_of_epoch

    def take(self, start: int, count: int) -> list[int]:
        """Return the `count` rows from the position `start` on."""
        rows = []
        for position in range(start, start + count):
            epoch, index = divmod(position, self.size)
            rows.append(int(self._epoch(epoch)[index]))
        return rows


@dataclass(frozen=True)
class Splits:
    """The splits hold all the data of a run."""

    examples: Examples
    order: Order
    """Training takes the rows of `examples` in this order, which lacks the held-out ones."""
    calibration: Sequence[Inputs]
    small_calibration: Sequence[Inputs]
    """This part of `calibration` is enough for activation ranges and per-channel statistics."""
    validation: Sequence[Inputs]
    """These batches are held out of training. Every choice rests on them, not on `evaluation`."""
    evaluation: Sequence[Inputs]
    """The reported figures come from these batches."""
    fingerprint: list[int]
    """These numbers tell whether a resumed run reads the same data."""
    synthetic_validation: Sequence[Inputs] = ()
    """Where the model's own text is mixed in, this much is held out. Choices rest on it too."""
    whole_chats: Sequence[Inputs] = ()
    """Where the model has answered the data's prompts, these are the held-out ones, uncut."""
    unmixed: "Splits | None" = None
    """Where the model's own text is mixed in, these are the splits of the user's data alone."""
    digest: str = ""
    """This hash covers all tokens and loss masks, those of `evaluation` included."""
    left_out: dict[str, int] = field(default_factory=dict)
    """This counts what was dropped from the user's data, by a plain description of each kind."""
    stop_tokens: tuple[int, ...] = ()
    """These ids end the learned answers of the user's data."""
    learned_tokens: tuple[int, ...] = ()
    """These sorted ids occur in the user's data, as inputs or as labels."""
