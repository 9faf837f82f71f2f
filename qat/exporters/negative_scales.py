"""Stores negative scales of 4-bit groups as positive ones with zero points.

The search for scales may choose a negative one, unless the format has `:pos`. Some kernels of vLLM
read scales as unsigned, or are closed and tested on positive ones alone. For a code c in [-8, 7],
c * -s equals (c' + 1) * s with c' = -1 - c in the same range, so a zero point gives the same value.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from qat.exporters.weights import base_name, codes_of, rounded_layers, stored_weight
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.layers.quantizer import Quantizer
from qat.qtypes import PackedTensor, QType
from qat.qtypes.codes import pack_bits

AT_RISK = re.compile(r"int4g\d+")
"""The formats, without their options, that such kernels run."""
_BITS = 4
_HIGHEST_CODE = 15
_CODE_OF_ZERO = 8


def layers_with_zero_points(model: nn.Module) -> set[QuantizedLayer]:
    """Return the layers to store so: all of a format, if any of them has a negative scale.

    Servers join layers, and need one scheme for them. Their lookup of embeddings takes any scale.
    """
    at_risk = [
        layer
        for layer in rounded_layers(model).values()
        if AT_RISK.fullmatch(base_name(layer.spec.weight)) and not isinstance(layer, nn.Embedding)
    ]
    formats = {layer.spec.weight for layer in at_risk if _has_negative_scale(layer)}
    return {layer for layer in at_risk if layer.spec.weight in formats}


@contextmanager
def stored_formats(model: nn.Module) -> Iterator[None]:
    """Give the layers the formats in which they are stored. They cannot run within this context."""
    trained: dict[Quantizer, LayerSpec] = {}
    for layer in layers_with_zero_points(model):
        trained |= {quantizer: quantizer.spec for quantizer in layer.quantizers().values()}
    try:
        for quantizer, spec in trained.items():
            assert spec.weight is not None
            quantizer.spec = replace(spec, weight=asymmetric(spec.weight))
        yield
    finally:
        for quantizer, spec in trained.items():
            quantizer.spec = spec


def asymmetric(qtype: QType) -> QType:
    """Return the format with zero points that has the same groups and the same type of scales."""
    return QType(f"u{base_name(qtype)}:{qtype.format.scale_type}")


def with_zero_points(packed: PackedTensor) -> PackedTensor:
    """Return a matrix of the same values, with no negative scale."""
    scales = packed.parts["scales"].cpu()
    is_negative = scales.view(-1, 1) < 0
    codes = codes_of(packed).view(len(is_negative), -1)
    codes = torch.where(is_negative, _HIGHEST_CODE - codes, codes)
    zeros = torch.where(is_negative, _HIGHEST_CODE - _CODE_OF_ZERO, _CODE_OF_ZERO)
    parts = {
        "codes": pack_bits(codes, _BITS),
        "scales": scales.abs(),
        "zeros": pack_bits(zeros, _BITS),
    }
    return replace(packed, qtype=asymmetric(packed.qtype), parts=parts)


def _has_negative_scale(layer: QuantizedLayer) -> bool:
    """Tell from the layer's stored scales, or from the ranges that its scales follow."""
    for name, quantizer in layer.quantizers().items():
        signs: list[Tensor] = []
        stored = stored_weight(layer, name)
        if stored is not None:
            signs = [matrix.parts["scales"] for matrix in stored.matrices()]
        elif quantizer.block_ranges is not None and not quantizer.block_ranges.is_meta:
            signs = [quantizer.block_ranges]
        if any((tensor < 0).any() for tensor in signs):
            return True
    return False
