"""The products of all experts at once, on tokens that are sorted by expert.

No shape here depends on the routing, so the host never waits to learn it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.layers.products import Cast, Matmul

_ALIGNMENT = 8  # values; torch's kernels want rows that start at multiples of 16 bytes


@dataclass(frozen=True, eq=False)
class Grouped(Matmul):
    """X is [rows, in] and W is [experts, out, in]."""

    ends: Tensor
    """Where each expert's rows end."""
    owners: Tensor
    """Each row's expert."""

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = _grouped(x, weight.mT, self.ends)
        return y if bias is None else y + bias[self.owners]

    def input_grad(self, dy: Tensor, weight: Tensor, x_shape: torch.Size) -> Tensor:
        return _grouped(dy, weight, self.ends)

    def weight_grad(
        self, dy: Tensor, x: Tensor, w_shape: torch.Size, casts: tuple[Cast, Cast] | None
    ) -> Tensor:
        if casts is not None:
            dy, x = casts[0](dy, -2), casts[1](x, -2)
        return _grouped(dy.T, x, self.ends)

    def bias_grad(self, dy: Tensor) -> Tensor:
        experts = torch.arange(len(self.ends), device=dy.device)
        return (experts[:, None] == self.owners).to(dy.dtype) @ dy


class Sorted(NamedTuple):
    product: Grouped
    places: Tensor
    """The row of each choice of an expert."""


def sort_by_expert(choices: Tensor, experts: int, multiple: int) -> Sorted:
    """Each expert's rows begin at a `multiple`, so that no block along the tokens holds two's."""
    counts = choices.new_zeros(experts).scatter_add_(0, choices, torch.ones_like(choices))
    padding = -counts % multiple
    ordered, order = choices.sort(stable=True)
    ranks = torch.arange(len(choices), device=choices.device)
    places = torch.empty_like(order).scatter_(
        0, order, ranks + (padding.cumsum(0) - padding)[ordered]
    )
    rows = -(-(len(choices) + experts * (multiple - 1)) // multiple) * multiple
    ends = F.pad(
        (counts + padding).cumsum(0)[:-1], (0, 1), value=rows
    )  # the last takes the spare rows
    owners = torch.bucketize(torch.arange(rows, device=choices.device), ends, right=True)
    return Sorted(Grouped(ends.int(), owners), places)


def _grouped(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    result: Tensor = torch.ops.qat.grouped_product(a, b, ends)
    return result


def _on_any_device(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """With a stack `b`, `ends` divide the rows of `a`. Otherwise they divide the axis that is
    summed over, and the result is a stack."""
    shape = _shape(a, b, ends)
    if not (a.numel() and b.numel()):
        return a.new_zeros(shape)
    if a.device.type not in ("cpu", "mps") and a.dtype != torch.float64:
        if b.ndim == 3:
            y = F.grouped_mm(_aligned(a, -1), _aligned(_aligned(b, -1), -2), offs=ends)
            return y[:, : shape[1]].contiguous()
        y = F.grouped_mm(_aligned(a.T, -1).T, _aligned(b, -1), offs=ends)
        idle = ends.diff(prepend=ends.new_zeros(1)) == 0  # not every kernel writes their part
        return y[:, : shape[1], : shape[2]].masked_fill(idle[:, None, None], 0).contiguous()
    out, start = a.new_empty(shape), 0
    for expert, end in enumerate(ends.tolist()):
        if b.ndim == 2:
            torch.mm(a[:, start:end], b[start:end], out=out[expert])
        elif end > start:
            torch.mm(a[start:end], b[expert], out=out[start:end])
        start = end
    return out


def _aligned(x: Tensor, dim: int) -> Tensor:
    extra = -x.shape[dim] % _ALIGNMENT
    return F.pad(x, (0, extra) if dim == -1 else (0, 0, 0, extra)) if extra else x


def _shape(a: Tensor, b: Tensor, ends: Tensor) -> tuple[int, ...]:
    return (*ends.shape[: b.ndim == 2], a.shape[0], b.shape[-1])


_library = torch.library.Library("qat", "FRAGMENT")
_library.define("grouped_product(Tensor a, Tensor b, Tensor ends) -> Tensor")
_library.impl("grouped_product", _on_any_device, "CompositeExplicitAutograd")
_library.impl("grouped_product", lambda a, b, ends: a.new_empty(_shape(a, b, ends)), "Meta")
