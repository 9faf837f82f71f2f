"""The quantizer in plain torch: the specification of every kernel, and their fallback."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qat.qtypes import hadamard, noise
from qat.qtypes.blocks import layout_of
from qat.qtypes.elements import round_to
from qat.qtypes.scales import FP32_MAX, Scales, ranges_of, scales_of
from qat.qtypes.table import Format, Rule


class Encoded(NamedTuple):
    """Quantized blocks, before codes are assigned. The last axis runs over a block."""

    elements: Tensor
    scales: Scales
    doublings: tuple[Tensor, Tensor] | None  # `hifx`: one flag for each run of 8, and of 4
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
    return ranges_of(finite if finite.numel() else x.new_zeros(1), fmt)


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
        ranges = ranges_of(blocks, fmt)

    scales = choose_scales(blocks, ranges, fmt, whole_range)
    doublings = doublings_of(blocks, scales) if fmt.rule is Rule.HIFX else None
    dither = None if seed is None else layout.split(noise.uniform(x.shape, seed))
    elements = to_elements(blocks, with_doublings(scales, doublings), fmt, dither)
    return Encoded(elements, scales, doublings, broken)


def decode(encoded: Encoded, dtype: torch.dtype) -> Tensor:
    """The blocks' values in `dtype`: saturated, and NaN throughout a broken block."""
    values = from_elements(encoded.elements, with_doublings(encoded.scales, encoded.doublings))
    top = min(torch.finfo(dtype).max, FP32_MAX)
    return values.clamp_(-top, top).masked_fill_(encoded.broken, torch.nan).to(dtype)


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
    return layout_of(x.shape, fmt, dim).join(decode(encoded, dtype), x.shape)


def keep_mask(x: Tensor, drop: int) -> Tensor:
    """False at the `drop` smallest magnitudes along the last axis; among equals, at the first."""
    smallest = x.abs().argsort(dim=-1, stable=True)[..., :drop]
    return x.new_ones(x.shape, dtype=torch.bool).scatter_(-1, smallest, False)


def choose_scales(
    blocks: Tensor, ranges: Tensor, fmt: Format, whole_range: Tensor | None
) -> Scales:
    """`scales_of`, and for `:4over6` the better of its two candidates."""
    six = scales_of(ranges, fmt, whole_range)
    if not fmt.four_over_six:
        return six
    four = scales_of(ranges, replace(fmt, divisor=4), whole_range)

    def error(scales: Scales) -> Tensor:
        values = from_elements(to_elements(blocks, scales, fmt), scales)
        return (values - blocks).double().square().sum(-1, keepdim=True)

    better = error(four) < error(six)
    return Scales(four.stored.where(better, six.stored), four.step.where(better, six.step))


def to_elements(x: Tensor, scales: Scales, fmt: Format, dither: Tensor | None = None) -> Tensor:
    assert fmt.element is not None
    # An inverse is only close to 1 / step, which would bias stochastic rounding.
    exact = scales.inverse is None or dither is not None
    scaled = x / scales.step if exact else x * scales.inverse  # type: ignore[operator]
    scaled = torch.where(scales.step == 0, 0.0, scaled)
    if scales.zero is not None:
        scaled = scaled + scales.zero
    return round_to(scaled, fmt.element, dither)


def from_elements(elements: Tensor, scales: Scales) -> Tensor:
    return (elements if scales.zero is None else elements - scales.zero) * scales.step


def doublings_of(blocks: Tensor, scales: Scales) -> tuple[Tensor, Tensor]:
    assert scales.inverse is not None
    fours = blocks.abs().unflatten(-1, (16, 4)).amax(-1) * scales.inverse
    by_eight = fours.unflatten(-1, (8, 2)).amax(-1) >= 4
    by_four = fours >= torch.where(by_eight, 4.0, 2.0).repeat_interleave(2, -1)
    return by_eight, by_four


def with_doublings(scales: Scales, doublings: tuple[Tensor, Tensor] | None) -> Scales:
    """Scales for each value of a `hifx` block; other formats' scales are returned as they are."""
    if doublings is None:
        return scales
    by_eight, by_four = (1 + flags.float() for flags in doublings)
    by_run = by_eight.repeat_interleave(2, -1) * by_four
    factor = by_run[..., None].expand(*by_run.shape, 4).flatten(-2)
    inverse = None if scales.inverse is None else scales.inverse / factor
    return Scales(scales.stored, scales.step * factor, inverse)
