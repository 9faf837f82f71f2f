"""GPTQ's linear algebra: rounds V to the Q that keeps tr(G (Q - V) H (Q - V)ᵀ) small.

`gptq.py` defines the symbols. `GptqSolver` serves H, the side of the columns, and `OutputFeedback`
serves G, the side of the rows. V and H may have a first axis over a batch of experts, which are
then rounded by the same operations as one matrix is.
"""

import torch
from torch import Tensor

from qat.methods.dealing import collect_shares, own_share
from qat.qtypes.blocks import layout_of
from qat.qtypes.elements import signed_levels
from qat.qtypes.fitting import PANEL, round_panel
from qat.qtypes.scales import Scales
from qat.qtypes.table import Format
from qat.utils.processes import ALONE, Processes

# A latent value may lie this far from its grid point, as a share of the way to its cell's edge.
_INSET = 0.9
# A sweep holds about ten copies of the weights that it rounds.
_WEIGHTS_AT_ONCE = 2**26


def grid_of(
    weight: Tensor, fmt: Format, tensor_amax: Tensor | None, block_ranges: Tensor | None
) -> Scales:
    """Return the scale and the zero point of every single weight, in the shape of `weight`.

    For a batch of matrices, `tensor_amax` has a row for each.
    """
    layout = layout_of(weight.shape, fmt, -1)
    blocks = layout.split(weight)
    if tensor_amax is not None and tensor_amax.ndim == 2:
        blocks = blocks.reshape(len(tensor_amax), -1, layout.block_size)
        tensor_amax = tensor_amax[:, None]
    if block_ranges is not None:
        ranges = block_ranges.reshape(*blocks.shape[:-1], -1)
    elif tensor_amax is not None:
        ranges = tensor_amax
    else:
        ranges = blocks
    scales = fmt.rule.choose(blocks, ranges, fmt, tensor_amax)

    def for_each_weight(values: Tensor) -> Tensor:
        return layout.join(values.expand_as(blocks), weight.shape)

    zero = scales.zero
    if scales.offset is not None:  # An offset is a zero point that need not be an integer.
        zero = torch.where(scales.step == 0, 0.0, scales.offset / scales.step)
    if zero is not None:
        zero = for_each_weight(zero)
    step = for_each_weight(scales.step)
    return Scales(step, step, zero=zero)


class GptqSolver:
    """Rounds rows of V column by column, in two passes.

    In the first, the columns are rounded in order of importance, and those still free absorb each
    error, as in GPTQ. In the second, each column is chosen again with all the others fixed. Each
    pass has a feedback matrix, whose entry (i, j) says how far an error in column j shifts the
    best value of column i.
    """

    def __init__(self, hessian: Tensor, processes: Processes = ALONE) -> None:
        """`hessian` is overwritten, since for a wide layer each copy takes gigabytes.

        The `processes` must all make the same calls, and each rounds its share of a matrix's rows.
        """
        self._processes = processes
        self._order, upper = _sort_and_factor(hessian)
        self._ranks = self._order.argsort()
        self.importance = diagonal_of(upper).square().gather(-1, self._ranks)
        """What an error in each column costs, once the later columns have made up for it."""
        self._first_feedback = upper.div_(diagonal_of(upper)[..., None, :].clone()).mT.contiguous()
        del upper
        self._second_feedback = hessian.div_(diagonal_of(hessian)[..., None].clone())

    def round(self, weight: Tensor, grid: Scales, fmt: Format) -> None:
        """Replace `weight` by latent values that round to Q on `grid`.

        Each leans towards its best unrounded value, so that training first flips the closest calls.
        """
        own = own_share(weight.shape[-2], self._processes)  # Rows do not affect each other.
        rows_at_once = max(_WEIGHTS_AT_ONCE // weight.shape[-1], 1)
        for start in range(own.start, own.stop, rows_at_once):
            rows = slice(start, min(start + rows_at_once, own.stop))
            target = self._sorted_columns(weight[..., rows, :])
            step = self._sorted_columns(grid.step[..., rows, :])
            zero = None
            if grid.zero is not None:
                zero = self._sorted_columns(grid.zero[..., rows, :])
            latent = self._sweep(target, step, zero, fmt)
            weight[..., rows, :] = _take_rows(latent, self._ranks).mT
        collect_shares(weight.movedim(-2, 0), self._processes)

    def _sorted_columns(self, matrix: Tensor) -> Tensor:
        """Return the transpose of `matrix`, with the most important column as its first row."""
        return _take_rows(matrix.mT.contiguous(), self._order)

    def _sweep(self, target: Tensor, step: Tensor, zero: Tensor | None, fmt: Format) -> Tensor:
        """Run both passes, and return the latent values. All tensors are `_sorted_columns`."""
        assert fmt.element is not None
        levels = signed_levels(fmt.element, target.device)
        rounded = target.clone()
        best = torch.empty_like(target)  # Each weight's best value, before it is rounded.
        error = torch.zeros_like(target)
        for feedback in (self._first_feedback, self._second_feedback):
            for start in range(0, target.shape[-2], PANEL):
                columns = slice(start, start + PANEL)
                panel = (..., columns, slice(None))
                known = slice(None)
                if feedback is self._first_feedback:  # The later columns have no error yet.
                    known = slice(start)
                known_errors = error[..., known, :]
                add_product(
                    rounded[panel], feedback[..., columns, known], known_errors, best[panel]
                )
                panel_zero = None
                if zero is not None:
                    panel_zero = zero[panel]
                within = feedback[..., columns, columns].contiguous()
                round_panel(best[panel], rounded[panel], within, step[panel], panel_zero, levels)
                torch.sub(target[panel], rounded[panel], out=error[panel])

        reach = torch.abs(step, out=error)
        nearby = rounded.lerp(best.clamp_(rounded - reach, rounded + reach), _INSET)
        return fmt.rule.latent(rounded, nearby, fmt)


class OutputFeedback:
    """Hands out the rows of V in turns, each shifted to make up for the errors of earlier turns.

    The rows come in order of importance. Call `next_target` and `record_rounded` for each turn.
    """

    def __init__(self, weight: Tensor, fisher: Tensor, turns: int) -> None:
        """`fisher` is overwritten."""
        self.order, self._upper = _sort_and_factor(fisher)
        self._weight = weight[self.order]
        self._errors = weight[:0]
        self._turn_ends = [len(weight) * (turn + 1) // turns for turn in range(turns)]

    def next_target(self) -> Tensor:
        """Return the best values for the next rows of `order`."""
        done = len(self._errors)
        rows = slice(done, self._turn_ends.pop(0))
        feedback = self._upper[:done, rows].T @ self._errors
        shift = torch.linalg.solve_triangular(self._upper[rows, rows].T, feedback, upper=False)
        target: Tensor = self._weight[rows] + shift
        return target

    def record_rounded(self, rounded: Tensor) -> None:
        """Note what the rows of the last `next_target` were rounded to."""
        done = len(self._errors)
        errors = self._weight[done : done + len(rounded)] - rounded
        self._errors = torch.cat((self._errors, errors))


def peak_bytes(rows: int, columns: int) -> int:
    """Return the most memory that `GptqSolver` and its arguments take for a matrix."""
    factoring = 12 * columns**2
    sweeping = 8 * columns**2 + 36 * min(rows * columns, _WEIGHTS_AT_ONCE)
    return 8 * rows * columns + max(factoring, sweeping)


def diagonal_of(matrix: Tensor) -> Tensor:
    """Return a view of the diagonal of a matrix, or of each in a batch."""
    return matrix.diagonal(dim1=-2, dim2=-1)


def add_product(start: Tensor, a: Tensor, b: Tensor, out: Tensor, alpha: float = 1) -> Tensor:
    """Write `start + alpha * a @ b` to `out`, which may be `start`. All may be batches."""
    if start.ndim == 2:
        return torch.addmm(start, a, b, alpha=alpha, out=out)
    return torch.baddbmm(start, a, b, alpha=alpha, out=out)


def _take_rows(matrix: Tensor, order: Tensor) -> Tensor:
    """Return the rows of a matrix in this order, or those of each in a batch in its own."""
    if matrix.ndim == 3:  # Copying whole rows is several times as fast as `gather` on a CPU.
        first_rows = torch.arange(0, order.numel(), order.shape[1], device=order.device)
        order = (order + first_rows[:, None]).flatten()
    return matrix.flatten(0, -2).index_select(0, order).view(matrix.shape)


def _sort_and_factor(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Sort the rows and columns of a symmetric matrix in place, by falling diagonal.

    Returns:
        That order, and the upper triangular U for which the sorted matrix is U Uᵀ. U says how
        earlier errors shift the best value of what comes later.
    """
    order = diagonal_of(matrix).argsort(descending=True)
    column_order = order[..., None, :].expand_as(matrix)
    torch.gather(_take_rows(matrix, order), -1, column_order, out=matrix)
    # The matrix is damped, so fp32 is enough.
    return order, torch.linalg.cholesky(matrix.flip(-2, -1)).flip(-2, -1)
