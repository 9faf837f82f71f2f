"""How a tensor divides into blocks, the groups of values that share a scale."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from qat.qtypes import hadamard
from qat.qtypes.table import Format


class Layout(NamedTuple):
    """A contiguous tensor seen as `batch` matrices, each tiled by blocks of one shape."""

    batch: int
    rows: int
    cols: int
    block_rows: int
    block_cols: int

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the tensor as a batch of matrices."""
        return self.batch, self.rows, self.cols

    @property
    def block_size(self) -> int:
        """The number of values in a block."""
        return self.block_rows * self.block_cols

    @property
    def counts(self) -> tuple[int, int, int]:
        """The number of blocks along each of the three axes. A partial block counts as one."""
        batch, rows, cols, block_rows, block_cols = self
        return batch, (rows + block_rows - 1) // block_rows, (cols + block_cols - 1) // block_cols

    def split(self, x: Tensor) -> Tensor:
        """Reshape `x` to [*counts, block_size], padding partial blocks with zeros."""
        batch, down, across = self.counts
        x = x.reshape(batch, self.rows, self.cols)
        padding = (0, -self.cols % self.block_cols, 0, -self.rows % self.block_rows)
        if any(padding):
            x = F.pad(x, padding)
        x = x.reshape(batch, down, self.block_rows, across, self.block_cols)
        return x.transpose(2, 3).reshape(batch, down, across, self.block_size)

    def join(self, blocks: Tensor, shape: Sequence[int]) -> Tensor:
        """Undo `split`: return a contiguous tensor of `shape`, without the padding."""
        batch, down, across = self.counts
        x = blocks.reshape(batch, down, across, self.block_rows, self.block_cols).transpose(2, 3)
        x = x.reshape(batch, down * self.block_rows, across * self.block_cols)
        return x[:, : self.rows, : self.cols].reshape(shape).contiguous()


class Adaptation(NamedTuple):
    """Turns a weight W into (W + up @ down) * multipliers. All are fp32, and any may be absent."""

    multipliers: Tensor | None = None
    """One for each block, as [*counts, 1]."""
    up: Tensor | None = None
    down: Tensor | None = None


def layout_of(shape: Sequence[int], fmt: Format, dim: int) -> Layout:
    """Return the blocks of `fmt` along `dim`. Elementwise formats have blocks of one value."""
    shape = tuple(shape) or (1,)
    dim %= len(shape)
    across, along = fmt.block
    if fmt.span == "row":
        along = max(shape[dim], 1)
    if across == 1:
        return layout_of_runs(shape, dim, along)
    if len(shape) == 1:
        return Layout(1, 1, shape[0], across, along)
    if dim < len(shape) - 2:
        raise ValueError(f"two-dimensional blocks tile the last two axes, not axis {dim}")
    batch = math.prod(shape[:-2])
    rows, cols = shape[-2:]
    if dim == len(shape) - 1:
        return Layout(batch, rows, cols, across, along)
    return Layout(batch, rows, cols, along, across)


def layout_of_runs(shape: Sequence[int], dim: int, length: int) -> Layout:
    """Return the layout whose blocks are runs of `length` consecutive values along `dim`."""
    shape = tuple(shape) or (1,)
    dim %= len(shape)
    outer = math.prod(shape[:dim])
    inner = math.prod(shape[dim + 1 :])
    if inner == 1:
        return Layout(1, outer, shape[dim], 1, length)
    return Layout(outer, shape[dim], inner, length, 1)


@lru_cache(maxsize=4096)
def kernel_layout(
    shape: tuple[int, ...], fmt: Format, dim: int, rotate: bool
) -> tuple[Layout, bool]:
    """Return the blocks that a kernel walks, and whether it applies the rotation itself.

    A kernel can fuse the Hadamard rotation only if each block holds whole runs of the rotation.
    """
    if fmt.elementwise and rotate:
        return layout_of_runs(shape, dim, hadamard.SIZE), True
    if fmt.elementwise:
        # Any blocks give the same result, so take those that read memory in order.
        return Layout(1, 1, math.prod(shape), 1, 64), False
    layout = layout_of(shape, fmt, dim)
    holds_whole_runs = fmt.block[0] == 1 and layout.block_size % hadamard.SIZE == 0
    return layout, rotate and holds_whole_runs
