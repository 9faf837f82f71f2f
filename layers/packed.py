"""Layers whose weights stay packed in memory, and are unpacked for the length of a call."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from qat.layers.base import QuantizedLayer
from qat.layers.core import Operand
from qat.qtypes import PackedTensor


class PackedWeight(nn.Module):
    """The matrices of one parameter. The buffers are bytes, so no cast of the model rounds them."""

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


def _unpack(layer: QuantizedLayer, args: object) -> None:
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
    for name in layer.weight_names():
        vars(layer).pop(name, None)
