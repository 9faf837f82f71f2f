"""Takes whole blocks from all over an operand, so that measuring it costs the same at any size.

The unit is a tile: the fewest blocks that also hold whole runs of the Hadamard rotation. Rounded by
itself, under its tensor's amax, a tile gives the same values as it does within the tensor.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.numerics.operands import Cast
from qat.qtypes import QType, hadamard
from qat.qtypes.backends import backend_for

_FEWEST_TILES = 16  # for formats whose blocks are whole rows
_ELEMENTWISE_RUN = 16
_GOLDEN_SECTION = (math.sqrt(5) - 1) / 2


class Sample(NamedTuple):
    """Some tiles of an operand, copied out of it."""

    tiles: Tensor
    """[tiles, across, along], not yet rotated."""
    qtype: QType
    rotate: bool
    amax: Tensor | None
    """[tiles, range width], if the format has a tensor scale."""
    block_ranges: Tensor | None
    """[tiles, range width], if they are frozen or learned."""


def take_sample(cast: Cast, size: int | None) -> Sample:
    """Return about `size` values of an operand, or with None all of them.

    The choice depends only on the operand's shape, so a weight's sample is the same at each step.
    """
    fmt = cast.qtype.format
    matrices = cast.matrices
    if cast.rotate:
        matrices = _padded(matrices, rows=hadamard.SIZE, columns=1)  # as dW pads its tokens
    amax = None
    if fmt.has_tensor_scale:
        amax = cast.amax
        if amax is None:
            backend = backend_for(matrices.device.type, None)
            amax = backend.tensor_range(matrices, fmt, cast.dim, cast.rotate)

    matrices = matrices.reshape(-1, *matrices.shape[-2:]).movedim(cast.dim, -1)
    across, along = _tile_shape(cast, length=matrices.shape[-1])
    tiled = _padded(matrices, across, along).unflatten(2, (-1, along)).unflatten(1, (-1, across))
    grid = (tiled.shape[0], tiled.shape[1], tiled.shape[3])
    count = math.prod(grid)
    if size is not None:
        count = min(count, max(size // (across * along), _FEWEST_TILES))
    chosen, matrix, row, column = _positions(grid, count, matrices.device)

    if amax is not None and amax.ndim == 2:
        amax = amax[matrix]
    elif amax is not None:
        amax = amax.expand(count, -1)
    block_ranges = None
    if cast.block_ranges is not None:
        block_ranges = cast.block_ranges.reshape(math.prod(grid), -1)[chosen]
    return Sample(tiled[matrix, row, :, column, :], cast.qtype, cast.rotate, amax, block_ranges)


def spread_indices(total: int, count: int, device: torch.device) -> Tensor:
    """Return `count` different indices below `total`, spread evenly and in no regular pattern."""
    if count >= total:
        return torch.arange(total, device=device)
    stride = round(total * _GOLDEN_SECTION)
    while math.gcd(stride, total) != 1:
        stride += 1
    return torch.arange(count, device=device) * stride % total


@lru_cache(maxsize=64)
def _positions(grid: tuple[int, int, int], count: int, device: torch.device) -> tuple[Tensor, ...]:
    """Return the indices of `count` tiles, followed by their coordinates in the grid."""
    _, rows, columns = grid
    chosen = spread_indices(math.prod(grid), count, device)
    return chosen, chosen // (rows * columns), chosen // columns % rows, chosen % columns


def _tile_shape(cast: Cast, length: int) -> tuple[int, int]:
    """Return the size of a tile across and along the blocks' axis, which has this length."""
    fmt = cast.qtype.format
    across, along = fmt.block
    if fmt.span == "row":
        along = length
    elif fmt.elementwise:
        along = _ELEMENTWISE_RUN
    if cast.rotate:
        along = math.lcm(along, hadamard.SIZE)
    return across, along


def _padded(matrices: Tensor, rows: int, columns: int) -> Tensor:
    """Pad the last two axes with zeros, to multiples of `rows` and `columns`."""
    padding = (0, -matrices.shape[-1] % columns, 0, -matrices.shape[-2] % rows)
    if any(padding):
        return F.pad(matrices, padding)
    return matrices
