"""Changes to a weight matrix that take few numbers to state, and so can be stored for it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from qat.utils.devices import full_precision

EditKind = Literal["divide_rows", "multiply_columns", "rotate_rows", "rotate_columns"]


@dataclass(frozen=True, eq=False)
class Edit:
    """One step of smoothing or rotation. Rows are a layer's outputs, and columns its inputs.

    A rotation's operand is [heads, width, width], and the others have a factor for each channel.
    """

    kind: EditKind
    operand: Tensor
    rows: Tensor | None = None
    """The indices of the rows that change, for the two kinds that change rows."""
    transposed: bool = False
    """Whether the parameter holds the matrix as [in, out]."""

    @property
    def is_rotation(self) -> bool:
        return self.kind in ("rotate_rows", "rotate_columns")

    def apply(self, parameter: Tensor) -> None:
        """Change a weight in place. An edit of rows also takes a bias."""
        matrix = parameter
        if self.transposed:
            matrix = parameter.T
        with full_precision(parameter.device):
            if self.kind == "multiply_columns":
                matrix.mul_(self.operand)
            elif self.kind == "rotate_columns":
                heads, width, _ = self.operand.shape
                by_head = matrix.to(self.operand).unflatten(1, (heads, -1, width))
                matrix.copy_(torch.einsum("ogqd,gde->ogqe", by_head, self.operand).flatten(1))
            else:
                matrix[self.rows] = self._edited_rows(matrix[self.rows]).to(matrix.dtype)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Edit":
        """Return the edit with `function` applied to its operand. The indices stay on the host."""
        return replace(self, operand=function(self.operand))

    def _edited_rows(self, rows: Tensor) -> Tensor:
        if self.kind == "rotate_rows":
            heads, width, _ = self.operand.shape
            by_head = rows.to(self.operand).reshape(heads, width, -1)
            return (self.operand.mT @ by_head).view(rows.shape)
        if rows.ndim == 1:
            return rows / self.operand
        return rows / self.operand[:, None]


Edits = list[tuple[Tensor, Edit]]
"""Edits in the order in which they were made, each with the parameter that it changed."""
