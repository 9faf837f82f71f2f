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


class GptqSolver:
    """Rounds a W to the Q that keeps (Q - W) H (Q - W)ᵀ small.

    Columns are rounded in order of importance, and those still free absorb each error (GPTQ,
    Frantar et al., 2022). Then each column is chosen again with all the others fixed.
    """

    def __init__(self, hessian: Tensor) -> None:
        """`hessian` is overwritten: for a wide layer, each copy takes gigabytes."""
        self._order, upper = _factored(hessian)
        self.importance = upper.diagonal().square()[self._order.argsort()]
        """What an error in each column costs, once the later ones have made up for it."""
        self._first = upper.div_(upper.diagonal().clone()).T.contiguous()
        del upper
        self._second = hessian.div_(hessian.diagonal()[:, None].clone())

    def round(self, weight: Tensor, grid: Scales, fmt: Format) -> None:
        """Replace W by latent values that round to Q on `grid`. Each leans towards its best value,
        so that training first flips the closest calls."""
        order, at_once = self._order, max(_WEIGHTS_AT_ONCE // weight.shape[1], 1)
        for start in range(0, len(weight), at_once):  # rows do not affect each other
            rows = slice(start, start + at_once)
            zero = None if grid.zero is None else _by_column(grid.zero[rows], order)
            target, step = _by_column(weight[rows], order), _by_column(grid.step[rows], order)
            found = _sweep(target, step, zero, self._first, self._second, fmt)
            weight[rows] = found[order.argsort()].T


class OutputFeedback:
    """Error feedback on the output side, as in YAQA (Tseng et al., 2025).

    The loss is about tr(G (Q - W) H (Q - W)ᵀ), where G is the Fisher information of the outputs.
    The rows take turns, in order of importance, and each turn makes up for those before it.
    """

    def __init__(self, weight: Tensor, fisher: Tensor, turns: int) -> None:
        """`fisher` is overwritten."""
        self.order, self._upper = _factored(fisher)
        self._weight, self._errors = weight[self.order], weight[:0]
        self._ends = [len(weight) * (turn + 1) // turns for turn in range(turns)]

    def next_target(self) -> Tensor:
        """The best values for the next rows of `order`."""
        done = slice(len(self._errors))
        rows = slice(done.stop, self._ends.pop(0))
        pull = self._upper[done, rows].T @ self._errors
        own = self._upper[rows, rows].T
        return self._weight[rows] + torch.linalg.solve_triangular(own, pull, upper=False)

    def settle(self, rounded: Tensor) -> None:
        wanted = self._weight[len(self._errors) :][: len(rounded)]
        self._errors = torch.cat((self._errors, wanted - rounded))


def peak_bytes(rows: int, columns: int) -> int:
    """What `GptqSolver` and its arguments take: while it factors, or while it sweeps."""
    factors = 12 * columns**2
    sweep = 8 * columns**2 + 36 * min(rows * columns, _WEIGHTS_AT_ONCE)
    return 8 * rows * columns + max(factors, sweep)


def _factored(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Sorts `matrix` by its diagonal. Returns that order, and the upper triangular U for which it
    is then U Uᵀ. U says how earlier errors shift the best value of what comes later."""
    order = matrix.diagonal().argsort(descending=True)
    torch.index_select(matrix.index_select(0, order), 1, order, out=matrix)
    return order, torch.linalg.cholesky(matrix.flip(0, 1)).flip(0, 1)  # damped, so fp32 is enough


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
