"""The checks and conversions that operands need before a kernel reads them through pointers."""

import math

import torch
from torch import Tensor

from qat.qtypes import hadamard
from qat.qtypes.blocks import Layout, kernel_layout, layout_of
from qat.qtypes.codes import Scaling, Stream, packed_bytes
from qat.qtypes.reference import matrix_axis, zero_non_finite
from qat.qtypes.scales import ScaleRule
from qat.qtypes.table import Format
from qat.qtypes.two_level import Precomputed, PrecomputedWithOffset, inner_format

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
"""The dtypes that the kernels read and write. The C++ kernel numbers them in this order."""


def prepare_operands(
    x: Tensor,
    fmt: Format,
    dim: int,
    tensor_amax: Tensor | None,
    block_ranges: Tensor | None,
    rotate: bool,
) -> tuple[Tensor, Format, Layout, Tensor | None, Tensor | None, bool]:
    """Do the part of `quantize` that no kernel does, and check the sizes of the ranges.

    That part is the scales of a two-level format, and a rotation that cannot be fused.

    Returns:
        The kernel's `x`, `fmt`, `layout`, `tensor_amax`, `block_ranges` and `rotate`. The tensors
        are contiguous. For a stack with a row of `tensor_amax` for each matrix, the layout is that
        of one matrix.
    """
    if fmt.inner is not None:
        if rotate:
            x = hadamard.rotate(x, dim)
            rotate = False
        fmt, block_ranges = _precompute_scales(x, fmt, dim, block_ranges)

    if tensor_amax is not None and tensor_amax.ndim == 2:
        matrices = len(x)
        layout, fuses_rotation = kernel_layout(x.shape[1:], fmt, matrix_axis(dim), rotate)
    else:
        matrices = 1
        layout, fuses_rotation = kernel_layout(x.shape, fmt, dim, rotate)
    if rotate and not fuses_rotation:
        x = hadamard.rotate(x, dim)

    if tensor_amax is not None:
        tensor_amax = checked_ranges(tensor_amax, matrices * fmt.rule.range_width(fmt), x)
    if block_ranges is not None:
        blocks = matrices * math.prod(layout.counts)
        block_ranges = checked_ranges(block_ranges, blocks * fmt.rule.range_width(fmt), x)
    return x.contiguous(), fmt, layout, tensor_amax, block_ranges, fuses_rotation


def checked_ranges(ranges: Tensor, count: int, x: Tensor) -> Tensor:
    """Return `ranges`, which must hold `count` numbers, as contiguous fp32 on the device of `x`."""
    if ranges.numel() != count:
        raise RuntimeError(f"{ranges.numel()} ranges were given for {count}")
    if ranges.dtype != torch.float32 or ranges.device != x.device:
        ranges = ranges.to(x.device, torch.float32)
    return ranges.contiguous()


def check_streams(codes: Stream, scaling: Scaling, layout: Layout) -> None:
    """Raise ValueError unless each stream has the size, dtype and device that a kernel assumes.

    A damaged file must not lead a kernel past the end of its memory.
    """
    device = codes.data.device
    _check_stream(codes, math.prod(layout.shape), device)
    blocks = math.prod(layout.counts)
    for stream in scaling.slots():
        if stream is not None:
            _check_stream(stream, max(blocks * stream.per_block, 1), device)


def _check_stream(stream: Stream, count: int, device: torch.device) -> None:
    data = stream.data
    if stream.table is None:
        fits = data.dtype in FLOATS and data.numel() == count
    else:
        fits = data.dtype == torch.uint8 and data.numel() == packed_bytes(count, stream.bits)
    if not fits or data.device != device:
        raise ValueError("the parts of this packed tensor do not fit its shape and format")


def _precompute_scales(
    x: Tensor, fmt: Format, dim: int, ranges: Tensor | None
) -> tuple[Format, Tensor]:
    """Reduce a two-level format to one level, by computing its scales here.

    Returns:
        A format whose blocks are the sub-blocks, and the step and any offset of each of them. The
        kernel takes these in place of block ranges.
    """
    layout = layout_of(x.shape, fmt, dim)
    blocks = layout.split(x)
    if ranges is None:
        ranges = fmt.rule.ranges(blocks.float(), fmt)
    ranges = ranges.to(x.device, torch.float32).reshape(*layout.counts, -1)

    # A NaN or an infinity must spoil its entire block, but the kernel sees only sub-blocks. So
    # every step of such a block is made NaN: 0 times a number is 0 only if that is finite.
    ends = torch.stack((blocks.amax(-1), blocks.amin(-1)), -1).float()
    nan_if_broken = (torch.cat((ranges, ends), -1) * 0).sum(-1, keepdim=True).abs()
    scales = fmt.rule.scales(zero_non_finite(ranges), fmt)
    columns = [scales.step - nan_if_broken]
    rule: ScaleRule = Precomputed()
    if scales.offset is not None:
        columns.append(scales.offset)
        rule = PrecomputedWithOffset()
    precomputed = torch.stack(columns, -1)

    # Put the sub-blocks in the order of their own layout, without those that are only padding.
    inner = inner_format(fmt)
    _, down, across = layout_of(x.shape, inner, dim).counts
    if layout.block_rows == 1:
        precomputed = precomputed.flatten(2, 3)[:, :, :across]
    else:
        precomputed = precomputed.transpose(2, 3).flatten(1, 2)[:, :down]
    return Format(fmt.element, rule, block=inner.block, stochastic=fmt.stochastic), precomputed
