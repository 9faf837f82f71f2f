"""What every kernel needs done to its operands before it reads them through bare pointers."""

import math

import torch
from torch import Tensor

from qat.qtypes import hadamard
from qat.qtypes.blocks import Layout, kernel_layout, layout_of
from qat.qtypes.codes import Scaling, Stream
from qat.qtypes.table import Format
from qat.qtypes.two_level import Given, GivenWithOffset, inner_of

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def ready(
    x: Tensor, fmt: Format, dim: int, whole: Tensor | None, blocks: Tensor | None, rotate: bool
) -> tuple[Tensor, Format, Layout, Tensor | None, Tensor | None, bool]:
    """Contiguous tensors of checked sizes, the format as a kernel takes it, and whether the
    rotation is still to be done. For a stack of matrices, the layout is that of one."""
    if fmt.inner is not None:
        x, rotate = hadamard.rotate(x, dim) if rotate else x, False
        fmt, blocks = _given(x, fmt, dim, blocks)
    count, shape, axis = 1, x.shape, dim
    if whole is not None and whole.ndim == 2:
        count, shape, axis = len(x), x.shape[1:], dim % 3 - 1
    layout, fused = kernel_layout(shape, fmt, axis, rotate)
    if rotate and not fused:
        x = hadamard.rotate(x, dim)
    if whole is not None:
        whole = checked(whole, count * fmt.rule.range_width(fmt), x)
    if blocks is not None:
        blocks = checked(blocks, count * math.prod(layout.counts) * fmt.rule.range_width(fmt), x)
    return x.contiguous(), fmt, layout, whole, blocks, fused


def check_streams(codes: Stream, scaling: Scaling, layout: Layout) -> None:
    """A damaged file must not lead a kernel past the end of its memory."""
    others = list(filter(None, scaling.slots()))
    counts = [max(math.prod(layout.counts) * stream.per_block, 1) for stream in others]
    for stream, count in zip((codes, *others), (math.prod(layout[:3]), *counts), strict=True):
        data, size = stream.data, count if stream.table is None else -(-count * stream.bits // 8)
        kinds = FLOATS if stream.table is None else (torch.uint8,)
        if data.numel() != size or data.dtype not in kinds or data.device != codes.data.device:
            raise ValueError("the parts of this packed tensor do not fit its shape and format")


def _given(x: Tensor, fmt: Format, dim: int, ranges: Tensor | None) -> tuple[Format, Tensor]:
    """For two levels: a format of the small blocks, and the step and any offset of each."""
    layout, inner = layout_of(x.shape, fmt, dim), inner_of(fmt)
    blocks = layout.split(x)
    if ranges is None:
        ranges = fmt.rule.ranges(blocks.float(), fmt)
    ranges = ranges.to(x.device, torch.float32).reshape(*layout.counts, -1)
    ends = torch.stack((blocks.amax(-1), blocks.amin(-1)), -1).float()
    poison = (torch.cat((ranges, ends), -1) * 0).sum(-1, keepdim=True).abs()  # 0, or else NaN
    scales = fmt.rule.scales(ranges.nan_to_num(0.0, 0.0, 0.0), fmt)
    parts = [scales.step - poison, *([] if scales.offset is None else [scales.offset])]
    given = torch.stack(parts, -1)
    _, down, across = layout_of(x.shape, inner, dim).counts
    if layout.block_rows == 1:
        given = given.flatten(2, 3)[:, :, :across]
    else:
        given = given.transpose(2, 3).flatten(1, 2)[:, :down]
    rule = Given() if scales.offset is None else GivenWithOffset()
    return Format(fmt.element, rule, block=inner.block, stochastic=fmt.stochastic), given


def checked(ranges: Tensor, count: int, x: Tensor) -> Tensor:
    if ranges.numel() != count:
        raise RuntimeError(f"{ranges.numel()} ranges were given for {count}")
    if ranges.dtype != torch.float32 or not (ranges.is_cpu and x.is_cpu):
        ranges = ranges.to(x.device, torch.float32)
    return ranges.contiguous()
