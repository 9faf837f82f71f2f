"""Rounding one matrix so that its outputs, not its weights, stay close."""

import torch
from torch import Tensor

from qat.qtypes import QType, reference
from qat.qtypes.blocks import layout_of
from qat.qtypes.ops import quantize
from qat.qtypes.scales import Scales, ranges_of
from qat.qtypes.table import Format, Rule

_PANEL = 64  # columns whose errors reach the rest in one matrix product
OPT = {"sweeps": 1, "importance": 0.0}


def search_ranges(weight: Tensor, qtype: QType, whole: Tensor | None, importance: Tensor) -> Tensor:
    """For each block, the range whose rounding has the least error under column `importance`."""
    fmt, nearest = qtype.format, QType(qtype.desc.removesuffix(":sr"))
    layout = layout_of(weight.shape, fmt, -1)
    measured = ranges_of(layout.split(weight), fmt)
    best, least = measured, torch.full_like(measured[..., :1], torch.inf)
    for factor in _factors(fmt):
        ranges = measured * factor
        error = quantize(weight, nearest, whole_range=whole, block_ranges=ranges).sub_(weight)
        cost = layout.split(error.square_().mul_(importance)).sum(-1, keepdim=True)
        best, least = torch.where(cost < least, ranges, best), torch.minimum(cost, least)
    return best


def grid_of(weight: Tensor, fmt: Format, whole: Tensor | None, ranges: Tensor | None) -> Scales:
    """The scale and zero point of every single weight."""
    layout = layout_of(weight.shape, fmt, -1)
    encoded = reference.encode(weight, fmt, -1, whole, ranges)
    scales = reference.with_doublings(encoded.scales, encoded.doublings)

    def spread(values: Tensor) -> Tensor:
        return layout.join(values.expand_as(encoded.elements), weight.shape)

    step = spread(scales.step)
    return Scales(step, step, zero=None if scales.zero is None else spread(scales.zero))


def compensated(weight: Tensor, hessian: Tensor, grid: Scales, fmt: Format) -> Tensor:
    """Values on `grid` that keep (Q - W) H (Q - W)ᵀ small.

    Columns are rounded in order of importance, and those still free absorb each error (GPTQ,
    Frantar et al., 2022). Then each column is chosen again with all the others fixed.
    """
    order = hessian.diagonal().argsort(descending=True)
    hessian = hessian[order][:, order]
    target, step = weight.T[order], grid.step.T[order]
    zero = None if grid.zero is None else grid.zero.T[order]

    def nearest(values: Tensor, column: int) -> Tensor:
        scales = Scales(step[column], step[column], zero=None if zero is None else zero[column])
        return reference.from_elements(reference.to_elements(values, scales, fmt), scales)

    # With H = U Uᵀ and U upper triangular, U says how earlier errors shift a column's best value.
    upper = torch.linalg.cholesky(hessian.flip(0, 1).double()).flip(0, 1)
    feedback = (upper / upper.diagonal()).T.float().contiguous()
    error = torch.zeros_like(target)
    rounded = torch.empty_like(target)
    for sweep in range(1 + OPT["sweeps"]):
        for start in range(0, len(target), _PANEL):
            panel = slice(start, start + _PANEL)
            known = slice(None) if sweep else slice(start)
            pull = feedback[panel, known] @ error[known]
            for offset, column in enumerate(range(len(target))[panel]):
                before = rounded[column].clone() if sweep else target[column]
                rounded[column] = nearest(before + pull[offset], column)
                pull[offset + 1 :].addr_(
                    feedback[panel, column][offset + 1 :], before - rounded[column]
                )
            error[panel] = target[panel] - rounded[panel]
        feedback = hessian / hessian.diagonal()[:, None]
    return rounded[order.argsort()].T


def _factors(fmt: Format) -> list[float]:
    """Multiples of a block's own range to try. Plain rounding comes first, and wins ties."""
    assert fmt.element is not None
    if fmt.rule is Rule.POW2:
        return [1, 2, 0.5]
    if fmt.rule is Rule.NVFP4:  # mapping the largest value to 4 or 5 often fits better than 6
        return [2 ** (n / 9) for n in (0, -2, -1, 1, 2, 3, 4, 5, 6)]
    if fmt.rule is Rule.HIFX:
        return [2 ** (n / 5) for n in (0, -2, -1, 1, 2, 3)]
    lowest = 0.4 if fmt.element.bits <= 3 else 0.7
    return [1, *torch.linspace(lowest, 1.15, 16).tolist()]
