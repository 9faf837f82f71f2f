"""A packed layer keeps its weights in memory as codes and scales.

Two hooks surround each of its calls. For a step of generation on a CPU, the layer multiplies
straight from the codes. For any other call, the weight is unpacked until the call ends.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from qat.layers.base import QuantizedLayer
from qat.layers.core import Operand
from qat.layers.linear import Projection
from qat.layers.products import Matmul
from qat.qtypes import PackedTensor
from qat.qtypes.kernels import cpu
from qat.qtypes.ops import is_watched

_MAX_SEQUENCES_FROM_CODES = 8  # a larger batch unpacks the weight
_UNPACKED_SLOT = -1  # the unpacked parameter's place in the quantizer's cache


@dataclass(frozen=True)
class FromCodes(Matmul):
    """A forward product whose kernel holds the packed weight, and reads its codes directly."""

    multiply: Callable[[Tensor], Tensor]

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = self.multiply(x)
        if bias is not None:
            y.add_(bias)
        return y


class PackedWeight(nn.Module):
    """Holds the packed matrices of one parameter.

    Each part, such as the codes or the scales, is a buffer of bytes, so that no cast of the model
    rounds it. `types` has the parts' real dtypes.
    """

    codes: Tensor

    def __init__(self, matrices: Sequence[PackedTensor], shape: Sequence[int]) -> None:
        super().__init__()
        first = matrices[0]
        self.qtype = first.qtype
        self.matrix_shape = first.shape
        self.shape = tuple(shape)
        self.types = {name: part.dtype for name, part in first.parts.items()}
        for name in self.types:
            stacked = torch.stack([matrix.parts[name] for matrix in matrices])
            self.register_buffer(name, stacked.view(torch.uint8))
        # The product is valid for as long as the buffers stay at these addresses.
        self._product: FromCodes | None = None
        self._product_addresses: list[int] | None = None

    def matrices(self, dtype: torch.dtype = torch.float32) -> list[PackedTensor]:
        """Return views of the matrices, which unpack to `dtype`."""
        stacks = [getattr(self, name).view(part_dtype) for name, part_dtype in self.types.items()]
        matrices = []
        for tensors in zip(*stacks, strict=True):
            parts = dict(zip(self.types, tensors, strict=True))
            matrices.append(PackedTensor(self.qtype, self.matrix_shape, dtype, -1, parts))
        return matrices

    def product(self) -> FromCodes | None:
        """Return the product with the first matrix, if the CPU's kernel can read its codes."""
        addresses = [getattr(self, name).data_ptr() for name in self.types]
        if addresses != self._product_addresses:
            self._product = _product_from_codes(self.matrices()[0])
            self._product_addresses = addresses
        return self._product

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle leaves out the product, which points into this module's buffers."""
        return super().__getstate__() | {"_product": None, "_product_addresses": None}


def hold_packed(layer: QuantizedLayer, name: str, weight: PackedWeight) -> None:
    """Put `weight` in the place of the parameter `name`. An empty one stays, to carry the dtype."""
    if not is_packed(layer):
        layer.register_forward_pre_hook(_before_call)
        layer.register_forward_hook(_after_call, always_call=True)
    empty = torch.empty(0, dtype=getattr(layer, name).dtype)
    setattr(layer, name, nn.Parameter(empty, requires_grad=False))
    layer.quantizers()[name].stored = weight


def is_packed(model: nn.Module) -> bool:
    """Return whether any weight of a model or a layer is packed."""
    return any(isinstance(module, PackedWeight) for module in model.modules())


def _product_from_codes(matrix: PackedTensor) -> FromCodes | None:
    if not all(part.is_cpu for part in matrix.parts.values()):
        return None
    multiply = cpu.multiplier(*matrix.streams())
    if multiply is None:
        return None
    return FromCodes(multiply)


def _before_call(layer: QuantizedLayer, args: Sequence[object]) -> None:
    if isinstance(layer, Projection) and args and _is_cpu_generation_step(layer, args[0]):
        quantizer = layer.quantizer
        product = cast(PackedWeight, quantizer.stored).product()
        if product is not None:
            spec = quantizer.spec
            # Where the quantizer has work to do, it sees the empty weight and takes the product.
            if spec.input is None and spec.output is None and not spec.changes_input:
                vars(layer)["packed_product"] = product
            return
    for name in layer.weight_names():
        vars(layer)[name] = _unpacked(layer, name)  # this hides the empty parameter


def _after_call(layer: QuantizedLayer, args: object, output: object) -> None:
    vars(layer).pop("packed_product", None)
    for name in layer.weight_names():
        vars(layer).pop(name, None)


def _is_cpu_generation_step(layer: Projection, x: object) -> bool:
    """Return whether `x` is one token of each of a few sequences, in plain fp32 on the CPU."""
    if not isinstance(x, Tensor) or not x.is_cpu or x.ndim != 3:
        return False
    sequences, tokens, _ = x.shape
    if tokens != 1 or not 0 < sequences <= _MAX_SEQUENCES_FROM_CODES:
        return False
    if layer.quantizer.fastforward:  # evaluation uses this mode, and needs sums in the usual order
        return False
    if x.dtype != torch.float32 or layer.weight.dtype != torch.float32:
        return False
    return not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or is_watched(x))


def _unpacked(layer: QuantizedLayer, name: str) -> Tensor:
    """Return the values of the parameter `name`, which fast-forward mode unpacks only once."""
    quantizer = layer.quantizers()[name]
    if not quantizer.fastforward:
        return layer.rounded(name)

    def unpack() -> Operand:
        weight = layer.rounded(name)
        return Operand(weight, weight)

    codes = cast(PackedWeight, quantizer.stored).codes
    dtype = getattr(layer, name).dtype
    return quantizer.cache.get(_UNPACKED_SLOT, codes, (), dtype, unpack).quantized
