"""Quantized, sparse and fused modules, which depend only on torch and `qat.qtypes`.

To follow a quantized layer's call, read `linear.py`, then `quantizer.py`, which rounds the operands
as a `LayerSpec` (`spec.py`) says, and then `core.py`, which multiplies them and finds gradients.
"""

from qat.layers.conv import QConv2d
from qat.layers.linear import QLinear, QSLinear, SLinear
from qat.layers.spec import LayerSpec

__all__ = ["LayerSpec", "QConv2d", "QLinear", "QSLinear", "SLinear"]
