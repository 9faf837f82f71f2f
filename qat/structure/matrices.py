"""Weight matrices, whatever layer holds them, and the groups of them that read one input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn

from qat.layers.base import QuantizedLayer
from qat.layers.conv import QConv2d
from qat.layers.experts import QExperts
from qat.layers.linear import Projection
from qat.layers.quantizer import Quantizer
from qat.qtypes import QType


@dataclass(frozen=True)
class Matrix:
    """One product of a model, seen as Y = X Wᵀ. This kind is a linear layer's."""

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
        return x.reshape(-1, x.shape[-1])

    def quantized_rows(self, x: Tensor) -> Tensor:
        """What the layer makes of that input before it multiplies."""
        return self.quantizer.input_operand(self.rows(x), x.dtype).quantized

    def blocked(self, values: Tensor) -> Tensor:
        """Values like the weight's, arranged as the quantizer divides them into blocks."""
        return values

    def unblocked(self, values: Tensor) -> Tensor:
        return values

    def freeze(self, name: str, ranges: Tensor) -> None:
        """Fix this matrix's `weight_range` or `block_ranges`."""
        setattr(self.quantizer, name, ranges)

    @property
    def bias(self) -> Tensor | None:
        return cast(Tensor | None, self.module.bias)

    @property
    def quantizer(self) -> Quantizer:
        """Of a converted layer."""
        return cast(QuantizedLayer, self.module).quantizer

    def edit_rows(self, rows: Tensor | slice, edit: Callable[[Tensor], Tensor]) -> None:
        """Change some outputs: these rows of the weight, and their biases."""
        for tensor in (self.weight(), self.bias):
            if tensor is not None:
                tensor[rows] = edit(tensor[rows]).to(tensor.dtype)


@dataclass(frozen=True)
class Kernel(Matrix):
    """A convolution's, of one group. A token is a patch of the image."""

    module: QConv2d

    def weight(self) -> Tensor:
        return cast(Tensor, self.module.weight.view(self.module.out_channels, -1))

    def rows(self, x: Tensor) -> Tensor:
        return self._patches(self.module.padded(x))

    def quantized_rows(self, x: Tensor) -> Tensor:
        padded, product = self.module.padded(x), self.module.product()
        return self._patches(
            self.quantizer.input_operand(padded, x.dtype, product, False).quantized
        )

    def blocked(self, values: Tensor) -> Tensor:
        kernels = values.reshape(-1, *self.module.weight.shape[1:])
        return self.module.product().to_matrices(kernels, self.module.spec.weight or QType("none"))

    def unblocked(self, values: Tensor) -> Tensor:
        return self.module.from_matrices([values], self.module.weight.shape).flatten(1)

    def _patches(self, x: Tensor) -> Tensor:
        size, how = self.module.kernel_size, self.module.product()
        return F.unfold(x, size, how.dilation, how.padding, how.stride).mT.flatten(0, 1)


@dataclass(frozen=True, kw_only=True)
class Expert(Matrix):
    """One expert's part of the parameter `name`."""

    module: QExperts
    name: str
    slot: int

    def weight(self) -> Tensor:
        return self.module.matrices(self.name)[self.slot]

    def freeze(self, name: str, ranges: Tensor) -> None:
        if getattr(self.quantizer, name) is None:
            count = len(getattr(self.module, self.name))
            setattr(self.quantizer, name, ranges.new_ones(count, *ranges.shape))
        getattr(self.quantizer, name)[self.slot] = ranges

    @property
    def bias(self) -> Tensor | None:
        return self.module.bias_of(self.name, self.slot)

    @property
    def quantizer(self) -> Quantizer:
        return self.module.quantizers()[self.name]


def matrix_of(module: nn.Module) -> Matrix | None:
    """For a linear layer, converted or not, and for a converted convolution of one group."""
    if isinstance(module, QConv2d):
        return Kernel(module) if module.groups == 1 and module.weight.is_contiguous() else None
    if isinstance(module, Projection | nn.Linear):
        return Matrix(module)
    return Matrix(module, transposed=True) if type(module).__name__ == "Conv1D" else None


@dataclass(frozen=True)
class Group:
    """Matrices that read the same tensor, and treat it and their weights alike."""

    matrices: tuple[Matrix, ...]
    residual: nn.Module | None = None
    """If their output is added to the residual stream: the module that read it last."""

    @property
    def first(self) -> Matrix:
        return self.matrices[0]
