"""Grouped products multiply for all experts at once, on rows that are sorted by expert.

No shape here depends on the routing, so the host never waits for the device to learn it.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.layers.products import Cast, Matmul

_ALIGNMENT = 8  # values; torch's kernels want rows that start at multiples of 16 bytes


@dataclass(frozen=True, eq=False)
class Grouped(Matmul):
    """The products of a stack of experts, where X is [rows, in] and W is [experts, out, in]."""

    ends: Tensor
    """For each expert, the index after its last row."""
    row_experts: Tensor
    """For each row, its expert."""

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = _grouped_product(x, weight.mT, self.ends)
        if bias is None:
            return y
        return y + bias[self.row_experts]

    def input_grad(self, dy: Tensor, weight: Tensor, x_shape: torch.Size) -> Tensor:
        return _grouped_product(dy, weight, self.ends)

    def weight_grad(
        self, dy: Tensor, x: Tensor, w_shape: torch.Size, casts: tuple[Cast, Cast] | None
    ) -> Tensor:
        dy, x = self.along_tokens(dy, x, casts)
        return _grouped_product(dy.T, x, self.ends)

    def bias_grad(self, dy: Tensor) -> Tensor:
        experts = torch.arange(len(self.ends), device=dy.device)
        return (experts[:, None] == self.row_experts).to(dy.dtype) @ dy


def sort_by_expert(choices: Tensor, experts: int, multiple: int) -> tuple[Grouped, Tensor]:
    """Return the product for rows that are sorted by expert, and the row of each of the `choices`.

    Each expert's rows start at a `multiple`, so that no block along the tokens mixes two experts.
    """
    counts = choices.new_zeros(experts).scatter_add_(0, choices, torch.ones_like(choices))
    padding = -counts % multiple
    padding_before = padding.cumsum(0) - padding
    sorted_choices, order = choices.sort(stable=True)
    ranks = torch.arange(len(choices), device=choices.device)
    positions = torch.empty_like(order).scatter_(0, order, ranks + padding_before[sorted_choices])

    # There are rows for the most padding that any routing needs. The last expert takes the rest.
    most_rows = len(choices) + experts * (multiple - 1)
    rows = (most_rows + multiple - 1) // multiple * multiple
    ends = F.pad((counts + padding).cumsum(0)[:-1], (0, 1), value=rows)
    row_experts = torch.bucketize(torch.arange(rows, device=choices.device), ends, right=True)
    return Grouped(ends.int(), row_experts), positions


def _grouped_product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Return `a @ b` for each expert, in one of two forms.

    If `b` is a stack of matrices, `ends` divides the rows of `a`, and the result is a matrix. If
    `b` is a matrix, `ends` divides the axis that is summed over, and the result is a stack.
    """
    result: Tensor = torch.ops.qat.grouped_product(a, b, ends)
    return result


def _multiply(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Implement the operator `qat::grouped_product`."""
    if a.numel() == 0 or b.numel() == 0:
        return a.new_zeros(_result_shape(a, b, ends))
    if a.device.type in ("cpu", "mps") or a.dtype == torch.float64:
        return _multiply_in_a_loop(a, b, ends)
    return _multiply_in_one_kernel(a, b, ends)


def _multiply_in_one_kernel(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    columns = b.shape[-1]
    if b.ndim == 3:
        y = F.grouped_mm(_aligned(a, -1), _aligned(_aligned(b, -1), -2), offs=ends)
        return y[:, :columns].contiguous()
    y = F.grouped_mm(_aligned(a.T, -1).T, _aligned(b, -1), offs=ends)
    # Not every kernel writes the result of an expert that has no rows.
    has_no_rows = ends.diff(prepend=ends.new_zeros(1)) == 0
    return y[:, : a.shape[0], :columns].masked_fill(has_no_rows[:, None, None], 0).contiguous()


def _multiply_in_a_loop(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    result = _empty_result(a, b, ends)
    start = 0
    for expert, end in enumerate(ends.tolist()):
        if b.ndim == 2:
            torch.mm(a[:, start:end], b[start:end], out=result[expert])
        elif end > start:
            torch.mm(a[start:end], b[expert], out=result[start:end])
        start = end
    return result


def _aligned(x: Tensor, dim: int) -> Tensor:
    """Pad the last axis (`dim` -1) or the one before it (-2) to a multiple of `_ALIGNMENT`."""
    missing = -x.shape[dim] % _ALIGNMENT
    if not missing:
        return x
    if dim == -1:
        return F.pad(x, (0, missing))
    return F.pad(x, (0, 0, 0, missing))


def _result_shape(a: Tensor, b: Tensor, ends: Tensor) -> tuple[int, ...]:
    if b.ndim == 3:
        return (a.shape[0], b.shape[-1])
    return (ends.shape[0], a.shape[0], b.shape[-1])


def _empty_result(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty(_result_shape(a, b, ends))


_library = torch.library.Library("qat", "FRAGMENT")
_library.define("grouped_product(Tensor a, Tensor b, Tensor ends) -> Tensor")
_library.impl("grouped_product", _multiply, "CompositeExplicitAutograd")
_library.impl("grouped_product", _empty_result, "Meta")
