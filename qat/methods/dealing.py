"""Deals out the rows of a tensor to the processes, and collects what each has made of its own."""

from torch import Tensor

from qat.utils.processes import Processes


def own_share(count: int, processes: Processes) -> slice:
    """Return this process's part of `count` things. It may be empty."""
    start = count * processes.rank // processes.size
    return slice(start, count * (processes.rank + 1) // processes.size)


def collect_shares(values: Tensor, processes: Processes) -> Tensor:
    """Replace each row of `values` by that of the process whose share it is, and return them."""
    if processes.size == 1:
        return values
    own = own_share(len(values), processes)
    values[: own.start] = 0  # A sum with zeros is exact, and shares need not be of equal size.
    values[own.stop :] = 0
    return values.copy_(processes.sum(values.contiguous()))
