"""Quantized, sparse and fused modules. They need only torch."""

from qat.layers.conv import QConv2d
from qat.layers.linear import QLinear, QSLinear, SLinear
from qat.layers.spec import LayerSpec

__all__ = ["LayerSpec", "QConv2d", "QLinear", "QSLinear", "SLinear"]
