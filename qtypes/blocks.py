"""How a tensor divides into blocks."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from qat.qtypes.hadamard import SIZE as ROTATED
from qat.qtypes.table import Format


class Layout(NamedTuple):
    """A contiguous tensor seen as `batch` matrices, each tiled by blocks of one shape."""

    batch: int
    rows: int
    cols: int
    block_rows: int
    block_cols: int

    @property
    def counts(self) -> tuple[int, int, int]:
        """The number of blocks along each of the three axes."""
        return self.batch, -(-self.rows // self.block_rows), -(-self.cols // self.block_cols)

    def split(self, x: Tensor) -> Tensor:
        """`x` as [*counts, values of a block], padded with zeros."""
        batch, down, across = self.counts
        x = x.reshape(batch, self.rows, self.cols)
        padding = (0, -self.cols % self.block_cols, 0, -self.rows % self.block_rows)
        if any(padding):
            x = F.pad(x, padding)
        x = x.reshape(batch, down, self.block_rows, across, self.block_cols)
        return x.transpose(2, 3).reshape(batch, down, across, self.block_rows * self.block_cols)

    def join(self, blocks: Tensor, shape: Sequence[int]) -> Tensor:
        """The inverse of `split`."""
        batch, down, across = self.counts
        x = blocks.reshape(batch, down, across, self.block_rows, self.block_cols).transpose(2, 3)
        x = x.reshape(batch, down * self.block_rows, across * self.block_cols)
        return x[:, : self.rows, : self.cols].reshape(shape).contiguous()


def runs(shape: Sequence[int], dim: int, length: int) -> Layout:
    """Blocks of `length` consecutive values along `dim`."""
    shape = tuple(shape) or (1,)
    dim %= len(shape)
    outer, inner = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
    if inner == 1:
        return Layout(1, outer, shape[dim], 1, length)
    return Layout(outer, shape[dim], inner, length, 1)


@lru_cache(maxsize=4096)
def kernel_layout(
    shape: tuple[int, ...], fmt: Format, dim: int, rotate: bool
) -> tuple[Layout, bool]:
    """The blocks that a kernel walks, and whether it can rotate within them."""
    if fmt.elementwise and rotate:
        return runs(shape, dim, ROTATED), True
    if fmt.elementwise:  # neighbours do not matter, so memory is read in order
        return Layout(1, 1, math.prod(shape), 1, 64), False
    layout = layout_of(shape, fmt, dim)
    whole_runs = fmt.block[0] == 1 and layout.block_rows * layout.block_cols % ROTATED == 0
    return layout, rotate and whole_runs


def layout_of(shape: Sequence[int], fmt: Format, dim: int) -> Layout:
    """The blocks of `fmt` along `dim`. Elementwise formats have blocks of one value."""
    shape = tuple(shape) or (1,)
    dim %= len(shape)
    across, along = fmt.block
    if fmt.span == "row":
        along = max(shape[dim], 1)
    if across == 1:
        return runs(shape, dim, along)
    if len(shape) == 1:
        return Layout(1, 1, shape[0], across, along)
    if dim < len(shape) - 2:
        raise ValueError(f"two-dimensional blocks tile the last two axes, not axis {dim}")
    block = (across, along) if dim == len(shape) - 1 else (along, across)
    return Layout(math.prod(shape[:-2]), shape[-2], shape[-1], *block)
