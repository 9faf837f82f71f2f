"""The quantizer in plain torch: the specification of every kernel, and their fallback."""

from typing import NamedTuple

import torch
from torch import Tensor

from qat.qtypes import hadamard, noise
from qat.qtypes.blocks import layout_of
from qat.qtypes.scales import FP32_MAX, Scales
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
    return layout_of(x.shape, fmt, dim).join(decode(encoded, fmt, dtype), x.shape)


def keep_mask(x: Tensor, drop: int) -> Tensor:
    """False at the `drop` smallest magnitudes along the last axis; among equals, at the first."""
    smallest = x.abs().argsort(dim=-1, stable=True)[..., :drop]
    return x.new_ones(x.shape, dtype=torch.bool).scatter_(-1, smallest, False)
