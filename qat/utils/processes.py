"""Several processes that divide one piece of work."""

import torch.distributed as dist
from torch import Tensor


class Processes:
    """Process `rank` of `size`. By default one alone, for which nothing here does anything."""

    rank, size = 0, 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        """In place, over all processes."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def max(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values

    def wait(self) -> None:
        """Until every process has come this far."""


ALONE = Processes()
