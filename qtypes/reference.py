"""The quantizer in plain torch: the specification of every kernel, and their fallback."""

import math
from collections.abc import Callable
from functools import reduce, wraps
from typing import NamedTuple

import torch
from torch import Tensor

from qat.qtypes import hadamard, noise
from qat.qtypes.blocks import Layout, layout_of
from qat.qtypes.codes import Scaling, Stream
from qat.qtypes.scales import FP32_MAX, Scales
from qat.qtypes.sums import folded_sum
from qat.qtypes.table import Format


class Encoded(NamedTuple):
    """Quantized blocks, before codes are assigned. The last axis runs over a block."""

    elements: Tensor
    scales: Scales
    broken: Tensor  # blocks that held a NaN or an infinity


def to_fp32(x: Tensor) -> Tensor:
    """`x` in fp32, with finite fp64 values kept finite."""
    if x.dtype == torch.float64:
        x = torch.where(x.isfinite(), x.clamp(-FP32_MAX, FP32_MAX), x)
    return x.float()


def tensor_range(x: Tensor, fmt: Format, dim: int = -1, rotate: bool = False) -> Tensor:
    """The range of all the finite values of `x`."""
    x = hadamard.rotate(x, dim) if rotate else to_fp32(x)
    finite = x.nan_to_num(0.0, 0.0, 0.0).flatten()
    return fmt.rule.ranges(finite if finite.numel() else x.new_zeros(1), fmt)


def matrix_ranges(stack: Tensor, fmt: Format) -> Tensor:
    """`tensor_range` of each matrix of a stack."""
    return fmt.rule.ranges(to_fp32(stack).nan_to_num(0.0, 0.0, 0.0).flatten(1), fmt)


def encode(
    x: Tensor,
    fmt: Format,
    dim: int,
    whole_range: Tensor | None = None,
    block_ranges: Tensor | None = None,
    seed: Tensor | None = None,
) -> Encoded:
    """Choose scales and elements. Ranges that are given replace the measured ones."""
    layout = layout_of(x.shape, fmt, dim)
    blocks = layout.split(to_fp32(x))
    broken = ~blocks.isfinite().all(-1, keepdim=True)
    blocks = blocks.nan_to_num(0.0, 0.0, 0.0)
    if fmt.span == "tensor":
        assert whole_range is not None
        ranges = whole_range
    elif block_ranges is not None:
        ranges = block_ranges.reshape(*layout.counts, -1)
        broken = broken | ~ranges.isfinite().all(-1, keepdim=True)
        ranges = ranges.nan_to_num(0.0, 0.0, 0.0)
    else:
        ranges = fmt.rule.ranges(blocks, fmt)

    scales = fmt.rule.choose(blocks, ranges, fmt, whole_range)
    dither = None if seed is None else layout.split(noise.uniform(x.shape, seed))
    return Encoded(fmt.rule.encode(blocks, scales, fmt, dither), scales, broken)


def decode(encoded: Encoded, fmt: Format, dtype: torch.dtype) -> Tensor:
    """The blocks' values in `dtype`: saturated, and NaN throughout a broken block."""
    values = fmt.rule.decode(encoded.elements, encoded.scales)
    return _saturated(values.masked_fill_(encoded.broken, torch.nan), dtype)


def by_matrix(quantize_one: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Lets a backend's `quantize` take a stack, with a row of `whole_range` for each."""

    @wraps(quantize_one)
    def quantize_all(
        x: Tensor,
        fmt: Format,
        dim: int,
        whole: Tensor | None,
        blocks: Tensor | None,
        seed: Tensor | None,
        *rest: object,
    ) -> Tensor:
        if whole is None or whole.ndim < 2:
            return quantize_one(x, fmt, dim, whole, blocks, seed, *rest)
        parts = []
        for index, matrix in enumerate(x):
            own = None if blocks is None else blocks.reshape(len(x), -1)[index]
            keys = None if seed is None else noise.advanced(seed, index * matrix.numel())
            parts.append(quantize_one(matrix, fmt, dim % 3 - 1, whole[index], own, keys, *rest))
        return torch.stack(parts)

    return quantize_all


@by_matrix
def quantize(
    x: Tensor,
    fmt: Format,
    dim: int,
    whole_range: Tensor | None,
    block_ranges: Tensor | None,
    seed: Tensor | None,
    rotate: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Quantize and dequantize."""
    if rotate:
        x = hadamard.rotate(x, dim)
    if fmt.element is None:
        return x.to(dtype, copy=True, memory_format=torch.contiguous_format)
    encoded = encode(x, fmt, dim, whole_range, block_ranges, seed)
    return layout_of(x.shape, fmt, dim).join(decode(encoded, fmt, dtype), x.shape)


def keep_mask(x: Tensor, drop: int) -> Tensor:
    """False at the `drop` smallest magnitudes along the last axis; among equals, at the first."""
    smallest = x.abs().argsort(dim=-1, stable=True)[..., :drop]
    return x.new_ones(x.shape, dtype=torch.bool).scatter_(-1, smallest, False)


def unpack(codes: Stream, scaling: Scaling, layout: Layout, dtype: torch.dtype) -> Tensor:
    """The values of a packed tensor, as [batch, rows, cols]."""
    shape, size = layout[:3], layout.block_rows * layout.block_cols

    def spread(stream: Stream) -> Tensor:
        if (count := stream.per_block) == 0:
            return stream.read(1)
        values = stream.read(math.prod(layout.counts) * count).view(*layout.counts, count)
        return values.repeat_interleave(size // count, -1) if count > 1 else values

    values = layout.split(codes.read(math.prod(shape)))
    if scaling.zero is not None:
        values = values - spread(scaling.zero)
    values = values * reduce(torch.mul, map(spread, scaling.factors))
    if scaling.offsets:
        values -= reduce(torch.mul, map(spread, scaling.offsets))
    return layout.join(_saturated(values, dtype), shape)


def best_factors(
    blocks: Tensor,
    importance: Tensor,
    fmt: Format,
    whole: Tensor | None,
    ranges: Tensor,
    factors: Tensor,
) -> Tensor:
    """For each row of finite `blocks`, the first of `factors` on its range with the least weighted
    squared error. The format has one level, and rounds to nearest."""
    best = factors[:1].expand(len(blocks), 1)
    least = torch.full_like(best, torch.inf)
    for factor in factors:
        scales = fmt.rule.choose(blocks, ranges * factor, fmt, whole)
        values = fmt.rule.decode(fmt.rule.encode(blocks, scales, fmt), scales)
        cost = folded_sum((_saturated(values, blocks.dtype) - blocks).square() * importance)
        best, least = (
            torch.where(cost < least, factor, best),
            torch.where(cost < least, cost, least),
        )
    return best


def round_panel(
    wanted: Tensor,
    rounded: Tensor,
    pulls: Tensor,
    step: Tensor,
    zero: Tensor | None,
    levels: Tensor,
) -> None:
    """GPTQ's inner loop, in place. A row here is one of the weight's columns.

    Row j of `rounded` moves to the point (level - zero) * step that is nearest to row j of
    `wanted`, and each later row k of `wanted` makes up for `pulls[k, j]` of that move.
    """
    borders = (levels[:-1] + levels[1:]) * 0.5
    for j, x in enumerate(wanted):
        scaled = torch.where(step[j] == 0, 0.0, x / step[j])
        found = levels[torch.bucketize(scaled if zero is None else scaled + zero[j], borders)]
        found = (found if zero is None else found - zero[j]) * step[j]
        wanted[j + 1 :] += pulls[j + 1 :, j, None] * (rounded[j] - found)
        rounded[j] = found


def _saturated(values: Tensor, dtype: torch.dtype) -> Tensor:
    top = min(torch.finfo(dtype).max, FP32_MAX)
    return values.clamp_(-top, top).to(dtype)
