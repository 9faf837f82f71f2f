"""Gives linear layers, convolutions and experts one interface, as weight matrices."""

from collections.abc import Callable
from dataclasses import dataclass, field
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
    """One product of a model, seen as Y = X Wᵀ. This base class serves linear layers."""

    module: nn.Module
    transposed: bool = False
    """Whether a float layer keeps its weight as [in, out]. A converted layer knows that itself."""

    def weight(self) -> Tensor:
        """Return a view of the weight as [out, in]."""
        if isinstance(self.module, Projection):
            return self.module.matrix()
        weight = cast(Tensor, self.module.weight)
        if self.transposed:
            return weight.T
        return weight

    def assign(self, values: Tensor) -> None:
        """Replace the weight by `values`, which have the shape of `weight`."""
        self.weight().copy_(values)

    def rows(self, x: Tensor) -> Tensor:
        """Return the input `x` of a call as [tokens, in]."""
        return x.reshape(-1, x.shape[-1])

    def quantized_rows(self, x: Tensor) -> Tensor:
        """Return the rows of `x` as the layer multiplies them, after its input quantizer."""
        return self.quantizer.input_operand(self.rows(x), x.dtype).quantized

    def blocked(self, values: Tensor) -> Tensor:
        """Arrange values of shape [out, in] as the quantizer divides them into blocks."""
        return values

    def unblocked(self, values: Tensor) -> Tensor:
        """Undo `blocked`."""
        return values

    def freeze(self, name: str, ranges: Tensor) -> None:
        """Set this matrix's `weight_range` or `block_ranges`, as `name` says."""
        setattr(self.quantizer, name, ranges)

    @property
    def bias(self) -> Tensor | None:
        return cast(Tensor | None, self.module.bias)

    @property
    def quantizer(self) -> Quantizer:
        """The quantizer of this weight. Only a converted layer has one."""
        return cast(QuantizedLayer, self.module).quantizer

    def edit_rows(self, rows: Tensor | slice, edit: Callable[[Tensor], Tensor]) -> None:
        """Apply `edit` in place to these rows of the weight, and to their biases."""
        for tensor in (self.weight(), self.bias):
            if tensor is not None:
                tensor[rows] = edit(tensor[rows]).to(tensor.dtype)


@dataclass(frozen=True)
class Kernel(Matrix):
    """The weight of a convolution with one group. Its tokens are the patches of the image."""

    module: QConv2d

    def weight(self) -> Tensor:
        return cast(Tensor, self.module.weight.view(self.module.out_channels, -1))

    def rows(self, x: Tensor) -> Tensor:
        return self._patches(self.module.padded(x))

    def quantized_rows(self, x: Tensor) -> Tensor:
        padded = self.module.padded(x)
        operand = self.quantizer.input_operand(padded, x.dtype, self.module.product(), False)
        return self._patches(operand.quantized)

    def blocked(self, values: Tensor) -> Tensor:
        kernels = values.reshape(-1, *self.module.weight.shape[1:])
        qtype = self.module.spec.weight or QType("none")
        return self.module.product().to_matrices(kernels, qtype)

    def unblocked(self, values: Tensor) -> Tensor:
        return self.module.from_matrices([values], self.module.weight.shape).flatten(1)

    def _patches(self, x: Tensor) -> Tensor:
        conv = self.module.product()
        columns = F.unfold(x, self.module.kernel_size, conv.dilation, conv.padding, conv.stride)
        return columns.mT.flatten(0, 1)


@dataclass(frozen=True, kw_only=True)
class Expert(Matrix):
    """The matrix of expert number `slot`, in the 3-D parameter `name` that holds all experts."""

    module: QExperts
    name: str
    slot: int

    def weight(self) -> Tensor:
        return self.module.matrices(self.name)[self.slot]

    @property
    def bias(self) -> Tensor | None:
        return self.module.bias_of(self.name, self.slot)

    @property
    def quantizer(self) -> Quantizer:
        return self.module.quantizers()[self.name]


@dataclass(frozen=True, kw_only=True)
class ExpertBatch(Matrix):
    """The matrices of the experts `slots`, in the 3-D parameter `name`.

    Every tensor here has a first axis over those experts: inputs are [experts, tokens, in].
    """

    module: QExperts
    name: str
    slots: Tensor = field(compare=False)

    def weight(self) -> Tensor:
        """Return a copy of the weights, as [experts, out, in]. `assign` changes them."""
        return self.module.stacked(self.name)[self.slots]

    def assign(self, values: Tensor) -> None:
        stack = self.module.stacked(self.name)
        stack[self.slots] = values.to(stack.dtype)

    def rows(self, x: Tensor) -> Tensor:
        return x

    def quantized_rows(self, x: Tensor) -> Tensor:
        return self.quantizer.input_operand(x, x.dtype).quantized.view(x.shape)

    def frozen(self, name: str) -> Tensor | None:
        """Return these experts' `weight_range` or `block_ranges`, if the layer has any."""
        ranges: Tensor | None = getattr(self.quantizer, name)
        if ranges is None:
            return None
        return ranges[self.slots]

    def freeze(self, name: str, ranges: Tensor) -> None:
        if name == "block_ranges":  # A search gives the experts' rows of blocks on one axis.
            ranges = ranges.reshape(len(self.slots), 1, -1, *ranges.shape[-2:])
        if getattr(self.quantizer, name) is None:
            experts = len(self.module.stacked(self.name))
            setattr(self.quantizer, name, ranges.new_ones(experts, *ranges.shape[1:]))
        getattr(self.quantizer, name)[self.slots] = ranges

    @property
    def bias(self) -> Tensor | None:
        return self.module.bias_of(self.name, self.slots)

    @property
    def quantizer(self) -> Quantizer:
        return self.module.quantizers()[self.name]


def matrix_of(module: nn.Module) -> Matrix | None:
    """Return the matrix of any linear layer, or of a converted convolution with one group."""
    if isinstance(module, QConv2d):
        if module.groups == 1 and module.weight.is_contiguous():
            return Kernel(module)
        return None
    if isinstance(module, Projection | nn.Linear):
        return Matrix(module)
    if type(module).__name__ == "Conv1D":  # GPT-2's linear layer
        return Matrix(module, transposed=True)
    return None


@dataclass(frozen=True)
class Group:
    """Matrices that read the same tensor, and quantize it and their weights alike."""

    matrices: tuple[Matrix, ...]
    residual: nn.Module | None = None
    """The norm that reads the residual stream, if the group's output is then added to it."""

    @property
    def first(self) -> Matrix:
        return self.matrices[0]
