"""Weight matrices, whatever layer holds them, and the groups of them that read one input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from torch import Tensor, nn

from qat.layers.linear import Projection
from qat.layers.quantizer import Quantizer


@dataclass(frozen=True)
class Matrix:
    """One product of a model, seen as Y = X Wᵀ."""

    module: nn.Module
    transposed: bool = False
    """Whether a float layer keeps its weight as [in, out]. A converted one knows."""

    def weight(self) -> Tensor:
        """A view, as [out, in]."""
        if isinstance(self.module, Projection):
            return self.module.matrix()
        weight = cast(Tensor, self.module.weight)
        return weight.T if self.transposed else weight

    def rows(self, x: Tensor) -> Tensor:
        """The input of a call, as [tokens, in]."""
        return x.flatten(0, -2)

    @property
    def bias(self) -> Tensor | None:
        return cast(Tensor | None, self.module.bias)

    @property
    def quantizer(self) -> Quantizer:
        """Of a converted layer."""
        return cast(Projection, self.module).quantizer

    def edit_rows(self, rows: Tensor | slice, edit: Callable[[Tensor], Tensor]) -> None:
        """Change some outputs: these rows of the weight, and their biases."""
        for tensor in (self.weight(), self.bias):
            if tensor is not None:
                tensor[rows] = edit(tensor[rows]).to(tensor.dtype)


@dataclass(frozen=True)
class Group:
    """Matrices that read the same tensor, and treat it and their weights alike."""

    matrices: tuple[Matrix, ...]
    residual: nn.Module | None = None
    """If their output is added to the residual stream: the module that read it last."""

    @property
    def first(self) -> Matrix:
        return self.matrices[0]
