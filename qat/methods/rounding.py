"""Rounding one matrix so that its outputs, not its weights, stay close."""

import torch
from torch import Tensor

from qat.qtypes.blocks import layout_of
from qat.qtypes.elements import signed_levels
from qat.qtypes.fitting import PANEL, round_panel
from qat.qtypes.scales import Scales
from qat.qtypes.table import Format

_INSET = 0.9  # how far a latent value may lie from its grid point, towards the edge of its cell
_WEIGHTS_AT_ONCE = 2**26  # a sweep holds about ten copies of them


def grid_of(weight: Tensor, fmt: Format, whole: Tensor | None, ranges: Tensor | None) -> Scales:
    """The scale and zero point of every single weight."""
    layout = layout_of(weight.shape, fmt, -1)
    blocks = layout.split(weight)
    given = whole if ranges is None else ranges
    scales = fmt.rule.choose(blocks, blocks if given is None else given, fmt, whole)

    def spread(values: Tensor) -> Tensor:
        return layout.join(values.expand_as(blocks), weight.shape)

    step, zero = scales.step, scales.zero
    if scales.offset is not None:  # a zero point that is no integer
        zero = torch.where(step == 0, 0.0, scales.offset / step)
    step = spread(step)
    return Scales(step, step, zero=None if zero is None else spread(zero))


def compensate(weight: Tensor, hessian: Tensor, grid: Scales, fmt: Format) -> None:
    """Replace W by latent values whose rounding Q on `grid` keeps (Q - W) H (Q - W)ᵀ small.

    Columns are rounded in order of importance, and those still free absorb each error (GPTQ,
    Frantar et al., 2022). Then each column is chosen again with all the others fixed. A latent
    value leans towards the column's best value, so training first flips the closest calls.

    `hessian` is overwritten: for a wide layer, each copy takes gigabytes.
    """
    order = hessian.diagonal().argsort(descending=True)
    torch.index_select(hessian.index_select(0, order), 1, order, out=hessian)
    # With H = U Uᵀ and U upper triangular, U says how earlier errors shift a column's best value.
    upper = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1)  # damped, so fp32 is enough
    first = upper.div_(upper.diagonal().clone()).T.contiguous()
    del upper
    second = hessian.div_(hessian.diagonal()[:, None].clone())
    at_once = max(_WEIGHTS_AT_ONCE // weight.shape[1], 1)
    for start in range(0, len(weight), at_once):  # rows do not affect each other
        rows = slice(start, start + at_once)
        zero = None if grid.zero is None else _by_column(grid.zero[rows], order)
        target, step = _by_column(weight[rows], order), _by_column(grid.step[rows], order)
        found = _sweep(target, step, zero, first, second, fmt)
        weight[rows] = found[order.argsort()].T


def peak_bytes(rows: int, columns: int) -> int:
    """What `compensate` and its arguments take: while it factors, or while it sweeps."""
    factors = 12 * columns**2
    sweep = 8 * columns**2 + 36 * min(rows * columns, _WEIGHTS_AT_ONCE)
    return 8 * rows * columns + max(factors, sweep)


def _by_column(matrix: Tensor, order: Tensor) -> Tensor:
    return matrix.T.contiguous().index_select(0, order)


def _sweep(
    target: Tensor, step: Tensor, zero: Tensor | None, first: Tensor, second: Tensor, fmt: Format
) -> Tensor:
    """Both passes, each with its feedback. Here a row is one of the weight's columns."""
    assert fmt.element is not None
    levels = signed_levels(fmt.element, target.device)
    rounded, best, error = target.clone(), torch.empty_like(target), torch.zeros_like(target)
    for feedback in (first, second):
        for start in range(0, len(target), PANEL):
            panel = slice(start, start + PANEL)
            known = slice(start) if feedback is first else slice(None)
            current, wanted, pulls = rounded[panel], best[panel], feedback[panel]
            torch.addmm(current, pulls[:, known], error[known], out=wanted)
            grid = step[panel], None if zero is None else zero[panel], levels
            round_panel(wanted, current, pulls[:, panel].contiguous(), *grid)
            torch.sub(target[panel], current, out=error[panel])
    reach = torch.abs(step, out=error)
    nearby = rounded.lerp(best.clamp_(rounded - reach, rounded + reach), _INSET)
    return fmt.rule.latent(rounded, nearby, fmt)
