"""What every kernel needs done to its operands before it reads them through bare pointers."""

import math

import torch
from torch import Tensor

from qat.qtypes import hadamard
from qat.qtypes.blocks import Layout, kernel_layout
from qat.qtypes.table import Format


def ready(
    x: Tensor, fmt: Format, dim: int, whole: Tensor | None, blocks: Tensor | None, rotate: bool
) -> tuple[Tensor, Layout, Tensor | None, Tensor | None, bool]:
    """Contiguous tensors of checked sizes, and whether the rotation is still to be done."""
    layout, fused = kernel_layout(x.shape, fmt, dim, rotate)
    if rotate and not fused:
        x = hadamard.rotate(x, dim)
    if whole is not None:
        whole = _checked(whole, fmt.rule.range_width(fmt), x)
    if blocks is not None:
        blocks = _checked(blocks, math.prod(layout.counts) * fmt.rule.range_width(fmt), x)
    return x.contiguous(), layout, whole, blocks, fused


def _checked(ranges: Tensor, count: int, x: Tensor) -> Tensor:
    if ranges.numel() != count:
        raise RuntimeError(f"{ranges.numel()} ranges were given for {count}")
    if ranges.dtype != torch.float32 or not (ranges.is_cpu and x.is_cpu):
        ranges = ranges.to(x.device, torch.float32)
    return ranges.contiguous()
