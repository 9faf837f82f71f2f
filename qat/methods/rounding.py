"""Rounding one matrix so that its outputs, not its weights, stay close."""

import torch
from torch import Tensor

from qat.qtypes import QType, reference
from qat.qtypes.blocks import layout_of
from qat.qtypes.elements import levels
from qat.qtypes.ops import quantize
from qat.qtypes.scales import FP32_MAX, Scales, ranges_of
from qat.qtypes.table import Format, Rule

_PANEL = 32  # columns whose errors reach the rest in one matrix product
_INSET = 0.9  # how far a latent value may lie from its grid point, towards the edge of its cell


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
    """Latent values whose rounding Q on `grid` keeps (Q - W) H (Q - W)ᵀ small.

    Columns are rounded in order of importance, and those still free absorb each error (GPTQ,
    Frantar et al., 2022). Then each column is chosen again with all the others fixed. A latent
    value leans towards the column's best value, so training first flips the closest calls.
    """
    assert fmt.element is not None
    order = hessian.diagonal().argsort(descending=True)
    hessian = hessian[order][:, order]
    target, step = weight.T[order], grid.step.T[order]
    inverse = torch.where(step == 0, 0.0, step.reciprocal()).clamp(-FP32_MAX, FP32_MAX)
    zero = None if grid.zero is None else grid.zero.T[order]
    values = levels(fmt.element).to(weight.device)
    values = torch.cat((-values[1:].flip(0), values)) if fmt.element.sign_bit else values
    borders = values[:-1].lerp(values[1:], 0.5)

    def nearest(x: Tensor, column: int) -> Tensor:
        x = x * inverse[column] if zero is None else zero[column].addcmul(x, inverse[column])
        found = values.take(torch.bucketize(x, borders))
        return (found if zero is None else found.sub_(zero[column])).mul_(step[column])

    # With H = U Uᵀ and U upper triangular, U says how earlier errors shift a column's best value.
    upper = torch.linalg.cholesky(hessian.flip(0, 1).double()).flip(0, 1)
    first = (upper / upper.diagonal()).T.float().contiguous()
    rounded, best, error = target.clone(), torch.empty_like(target), torch.zeros_like(target)
    for feedback in (first, hessian / hessian.diagonal()[:, None]):
        for start in range(0, len(target), _PANEL):
            panel = slice(start, start + _PANEL)
            known = slice(start) if feedback is first else slice(None)
            wanted = torch.addmm(
                rounded[panel], feedback[panel, known], error[known], out=best[panel]
            )
            moves = torch.zeros_like(wanted)
            rows = zip(wanted, feedback[panel, panel], rounded[panel], moves, strict=True)
            for column, (x, pulls, current, move) in enumerate(rows, start):
                found = nearest(x.addmv_(moves.T, pulls), column)
                torch.sub(current, found, out=move)
                current.copy_(found)
            error[panel] = target[panel] - rounded[panel]
    if fmt.rule is Rule.HIFX:  # its doublings follow the values, so these stay on their thresholds
        rounded *= 1 + 2**-7
    elif not fmt.four_over_six:  # so does this format's choice of scale
        rounded = rounded.lerp(best.clamp(rounded - step.abs(), rounded + step.abs()), _INSET)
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
