"""Several processes that divide one piece of work."""

from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Processes:
    """Process `rank` of `size`. By default it is alone, and then nothing is exchanged."""

    rank = 0
    size = 1

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        """Replace `values` by their sum over all processes, and return them."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def max(self, values: Tensor) -> Tensor:
        """Replace `values` by their maximum over all processes, and return them."""
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values

    def broadcast(self, values: Tensor) -> None:
        """Replace `values` by those of rank 0."""
        if self.size > 1:
            contiguous = values.contiguous()
            dist.broadcast(contiguous, 0)
            values.copy_(contiguous)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Return the result of `work`. A subclass that can send it runs it on rank 0 alone."""
        return work()

    def wait(self) -> None:
        """Wait until every process has come this far."""


ALONE = Processes()
