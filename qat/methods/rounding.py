"""Rounding one matrix so that its outputs, not its weights, stay close."""

import torch
from torch import Tensor

from qat.qtypes import QType, reference
from qat.qtypes.blocks import layout_of
from qat.qtypes.elements import levels
from qat.qtypes.ops import quantize
from qat.qtypes.scales import FP32_MAX, Scales
from qat.qtypes.table import Format

_PANEL = 32  # columns whose errors reach the rest in one matrix product
_INSET = 0.9  # how far a latent value may lie from its grid point, towards the edge of its cell
_WEIGHTS_AT_ONCE = 2**26  # a sweep holds about ten copies of them
_WIDEST_IN_FP64 = 4096  # a wider factor would set the peak memory; the damping makes fp32 enough


def search_ranges(weight: Tensor, qtype: QType, whole: Tensor | None, importance: Tensor) -> Tensor:
    """For each block, the range whose rounding has the least error under column `importance`."""
    fmt, nearest = qtype.format, QType(qtype.desc.removesuffix(":sr"))
    layout = layout_of(weight.shape, fmt, -1)
    measured = fmt.rule.ranges(layout.split(weight), fmt)
    best, least = measured, torch.full_like(measured[..., :1], torch.inf)
    for factor in fmt.rule.search_factors(fmt):
        ranges = measured * factor
        error = quantize(weight, nearest, whole_range=whole, block_ranges=ranges).sub_(weight)
        cost = layout.split(error.square_().mul_(importance)).sum(-1, keepdim=True)
        best, least = torch.where(cost < least, ranges, best), torch.minimum(cost, least)
    return best


def grid_of(weight: Tensor, fmt: Format, whole: Tensor | None, ranges: Tensor | None) -> Scales:
    """The scale and zero point of every single weight."""
    layout = layout_of(weight.shape, fmt, -1)
    encoded = reference.encode(weight, fmt, -1, whole, ranges)
    scales = encoded.scales

    def spread(values: Tensor) -> Tensor:
        return layout.join(values.expand_as(encoded.elements), weight.shape)

    step = spread(scales.step)
    return Scales(step, step, zero=None if scales.zero is None else spread(scales.zero))


def compensate(weight: Tensor, hessian: Tensor, grid: Scales, fmt: Format) -> None:
    """Replace W by latent values whose rounding Q on `grid` keeps (Q - W) H (Q - W)ᵀ small.

    Columns are rounded in order of importance, and those still free absorb each error (GPTQ,
    Frantar et al., 2022). Then each column is chosen again with all the others fixed. A latent
    value leans towards the column's best value, so training first flips the closest calls.

    `hessian` is overwritten: for a wide layer, each copy takes gigabytes.
    """
    order = hessian.diagonal().argsort(descending=True)
    hessian.copy_(hessian[order[:, None], order])
    # With H = U Uᵀ and U upper triangular, U says how earlier errors shift a column's best value.
    dtype = torch.float64 if len(hessian) <= _WIDEST_IN_FP64 else torch.float32
    upper = torch.linalg.cholesky(hessian.flip(0, 1).to(dtype)).flip(0, 1)
    first = upper.div_(upper.diagonal().clone()).T.float().contiguous()
    del upper
    second = hessian.div_(hessian.diagonal()[:, None].clone())
    at_once = max(_WEIGHTS_AT_ONCE // weight.shape[1], 1)
    for start in range(0, len(weight), at_once):  # rows do not affect each other
        rows = slice(start, start + at_once)
        zero = None if grid.zero is None else grid.zero[rows].T[order]
        found = _sweep(weight[rows].T[order], grid.step[rows].T[order], zero, first, second, fmt)
        weight[rows] = found[order.argsort()].T


def peak_bytes(rows: int, columns: int) -> int:
    """What `compensate` and its arguments take: while it factors, or while it sweeps."""
    factors = (20 if columns <= _WIDEST_IN_FP64 else 12) * columns**2
    sweep = 8 * columns**2 + 36 * min(rows * columns, _WEIGHTS_AT_ONCE)
    return 8 * rows * columns + max(factors, sweep)


def _sweep(
    target: Tensor, step: Tensor, zero: Tensor | None, first: Tensor, second: Tensor, fmt: Format
) -> Tensor:
    """Both passes, each with its feedback. Here a row is one of the weight's columns."""
    assert fmt.element is not None
    inverse = torch.where(step == 0, 0.0, step.reciprocal()).clamp(-FP32_MAX, FP32_MAX)
    values = levels(fmt.element).to(target.device)
    values = torch.cat((-values[1:].flip(0), values)) if fmt.element.sign_bit else values
    borders = values[:-1].lerp(values[1:], 0.5)

    def nearest(x: Tensor, column: int) -> Tensor:
        x = x * inverse[column] if zero is None else zero[column].addcmul(x, inverse[column])
        found = values.take(torch.bucketize(x, borders))
        return (found if zero is None else found.sub_(zero[column])).mul_(step[column])

    rounded, best, error = target.clone(), torch.empty_like(target), torch.zeros_like(target)
    for feedback in (first, second):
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
    reach = torch.abs(step, out=error)
    nearby = rounded.lerp(best.clamp_(rounded - reach, rounded + reach), _INSET)
    return fmt.rule.latent(rounded, nearby, fmt)
