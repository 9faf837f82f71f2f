"""Layers whose weights stay packed in memory. A few tokens are multiplied straight from the codes;
for more, the weight is unpacked for the length of the call."""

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

_FEW_SEQUENCES = 8


@dataclass(frozen=True)
class FromCodes(Matmul):
    multiply: Callable[[Tensor], Tensor]

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = self.multiply(x)
        return y if bias is None else y.add_(bias)


class PackedWeight(nn.Module):
    """The matrices of one parameter. The buffers are bytes, so no cast of the model rounds them."""

    _product: tuple[list[int], FromCodes | None] | None = None

    def __init__(self, matrices: Sequence[PackedTensor], shape: Sequence[int]) -> None:
        super().__init__()
        first = matrices[0]
        self.qtype, self.matrix_shape, self.shape = first.qtype, first.shape, tuple(shape)
        self.types = {name: part.dtype for name, part in first.parts.items()}
        for name in self.types:
            stacked = torch.stack([matrix.parts[name] for matrix in matrices])
            self.register_buffer(name, stacked.view(torch.uint8))

    def matrices(self, dtype: torch.dtype = torch.float32) -> list[PackedTensor]:
        parts = {name: getattr(self, name).view(kind) for name, kind in self.types.items()}
        return [
            PackedTensor(
                self.qtype, self.matrix_shape, dtype, -1, dict(zip(parts, row, strict=True))
            )
            for row in zip(*parts.values(), strict=True)
        ]

    def product(self) -> FromCodes | None:
        """Of the one matrix, if the CPU's kernel can read it where it lies now."""
        places = [cast(Tensor, part).data_ptr() for part in self._buffers.values()]
        if self._product is None or self._product[0] != places:
            matrix = self.matrices()[0]
            here = all(part.is_cpu for part in matrix.parts.values())
            multiply = cpu.multiplier(*matrix.streams()) if here else None
            self._product = places, multiply and FromCodes(multiply)
        return self._product[1]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_product": None}


def hold_packed(layer: QuantizedLayer, name: str, weight: PackedWeight) -> None:
    """Put `weight` in the place of a parameter, of which an empty one stays to carry the dtype."""
    if not is_packed(layer):
        layer.register_forward_pre_hook(_unpack)
        layer.register_forward_hook(_release, always_call=True)
    empty = torch.empty(0, dtype=getattr(layer, name).dtype)
    setattr(layer, name, nn.Parameter(empty, requires_grad=False))
    layer.quantizers()[name].stored = weight


def is_packed(model: nn.Module) -> bool:
    return any(isinstance(module, PackedWeight) for module in model.modules())


def _from_codes(layer: QuantizedLayer, args: Sequence[object]) -> FromCodes | None:
    """The product, if the call is a step of generation in fp32 on the CPU."""
    if not (isinstance(layer, Projection) and args and isinstance(x := args[0], Tensor)):
        return None
    # A module's attributes are slow to look up, for one token.
    weight = cast(Tensor, layer._parameters["weight"])
    quantizer = cast(Any, layer._modules["quantizer"])
    suits = (
        x.ndim == 3
        and x.shape[1] == 1
        and 0 < x.shape[0] <= _FEW_SEQUENCES
        and x.is_cpu
        and not quantizer.fastforward  # which evaluation takes, for sums in the usual order
        and x.dtype == weight.dtype == torch.float32
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or is_watched(x))
    )
    return quantizer._modules["stored"].product() if suits else None


def _unpack(layer: QuantizedLayer, args: Sequence[object]) -> None:
    if (product := _from_codes(layer, args)) is not None:
        spec = cast(Any, layer._modules["quantizer"]).spec
        if spec.input is None and spec.output is None and not spec.changes_input:
            vars(layer)["shortcut"] = product
        return  # or else the quantizer is handed the empty parameter
    for name, quantizer in layer.quantizers().items():

        def make(name: str = name) -> Operand:
            weight = layer.rounded(name)
            return Operand(weight, weight)

        codes, dtype = (
            cast(Tensor, cast(PackedWeight, quantizer.stored).codes),
            getattr(layer, name).dtype,
        )
        found = quantizer.cache.get(-1, codes, (), dtype, make) if quantizer.fastforward else make()
        vars(layer)[name] = found.quantized  # hides the empty parameter


def _release(layer: QuantizedLayer, args: object, output: object) -> None:
    for name in (*layer.weight_names(), "shortcut"):
        vars(layer).pop(name, None)
