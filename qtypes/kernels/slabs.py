"""Adapting a weight on a CPU a few rows at a time, so that the steps stay within its cache."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qat.qtypes.blocks import Adaptation, Layout

_VALUES = 2**18  # in a slab, for each thread


class Slab(NamedTuple):
    """Some rows of a weight, which are whole bands of its blocks."""

    rows: slice
    bands: slice
    weight: Tensor
    """These rows alone."""
    layout: Layout
    adaptation: Adaptation
    """This and the layout are those of the entire weight."""
    buffer: Tensor
    """Room for the slab in fp32, which all slabs share."""

    def updated(self) -> Tensor:
        """Return the slab of W + up @ down, which may be in the buffer."""
        _, up, down = self.adaptation
        if up is not None and down is not None:
            return self.buffer.copy_(self.weight).addmm_(up[self.rows], down)
        if self.weight.dtype != torch.float32:
            return self.buffer.copy_(self.weight)
        return self.weight

    def adapted(self) -> Tensor:
        """Return the slab of the adapted weight, which may be in the buffer."""
        if self.adaptation.multipliers is None:
            return self.updated()
        self.multiply(self.updated(), out=self.buffer)
        return self.buffer

    def multiply(self, values: Tensor, out: Tensor) -> None:
        """Multiply each block of a slab of `values` by its multiplier."""
        assert self.adaptation.multipliers is not None
        multipliers = self.adaptation.multipliers[0, self.bands, None]
        torch.mul(self.in_blocks(values), multipliers, out=self.in_blocks(out))

    def in_blocks(self, values: Tensor) -> Tensor:
        """View a slab as [bands, block rows, blocks across, block columns]."""
        *_, block_rows, block_cols = self.layout
        return values.unflatten(1, (-1, block_cols)).unflatten(0, (-1, block_rows))


def divides(layout: Layout) -> bool:
    """Return whether a layout is that of one matrix of whole blocks, which `of` needs."""
    batch, rows, cols, block_rows, block_cols = layout
    return batch == 1 and rows * cols > 0 and rows % block_rows == cols % block_cols == 0


def of(weight: Tensor, layout: Layout, adaptation: Adaptation) -> Iterator[Slab]:
    """Yield the slabs of `weight`."""
    height = layout.block_rows
    count = max(_VALUES * torch.get_num_threads() // (height * layout.cols), 1)
    buffer = torch.empty_like(
        weight[: count * height], dtype=torch.float32, memory_format=torch.contiguous_format
    )
    for first in range(0, layout.counts[1], count):
        bands = slice(first, first + count)
        rows = slice(first * height, (first + count) * height)
        values = weight[rows]
        yield Slab(rows, bands, values, layout, adaptation, buffer[: len(values)])
