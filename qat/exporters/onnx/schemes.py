"""The formats that ONNX Runtime computes, and the initializers that hold a layer's weight.

A weight has one of two layouts. Both hold unsigned codes, since on CPUs without VNNI the product
of unsigned inputs with signed weights saturates.

- In blocks, for `MatMulNBits` and `GatherBlockQuantized`: [rows, blocks, bytes of a block], with
  the last block padded. Each row's zero points are packed into whole bytes.
- Whole, for `DequantizeLinear`: a linear layer's weight as [in, out], and a convolution's as torch
  has it. Codes and zero points have ONNX's own type for their width.
"""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from qat.exporters.integers import Integers, element_bits, integers_of, is_integer, is_symmetric
from qat.exporters.weights import weight_shape
from qat.layers import LayerSpec, QConv2d
from qat.layers.base import QuantizedLayer
from qat.layers.embedding import QEmbedding
from qat.layers.linear import Projection, QConv1D
from qat.qtypes import QType
from qat.qtypes.codes import pack_bits, unpack_bits

_GROUP_SIZES = (16, 32, 64, 128, 256)
_BLOCK_OF_A_ROW = 128  # `MatMulNBits` knows only blocks, so a row's scale is repeated for each.
_STATIC = (QType("uint8:tensor"), QType("int8:tensor"))


def as_served(spec: LayerSpec) -> LayerSpec:
    """Give 8-bit integer activations the scales that ONNX Runtime has beside this weight."""
    inputs, outputs = spec.input, spec.output
    if _is_int8(inputs):
        inputs = _served_inputs(spec)
    if _is_int8(outputs) and outputs not in _STATIC:
        outputs = _STATIC[0]
    return replace(spec, input=inputs, output=outputs)


def nearest(spec: LayerSpec) -> LayerSpec:
    """Return the closest spec that ONNX Runtime computes."""
    if spec.weight is None:
        return LayerSpec()
    weight = _nearest_weight(spec.weight)
    if spec.input is None:
        return LayerSpec(weight)
    if weight.format.span == "block":
        return LayerSpec(weight, _served_inputs(replace(spec, weight=weight)))
    if element_bits(weight) != 8 or not is_symmetric(weight):
        weight = QType("int8")
    outputs = spec.output
    if outputs is not None and outputs not in _STATIC:
        outputs = _STATIC[0]
    return LayerSpec(weight, _served_inputs(replace(spec, weight=weight)), output=outputs)


def obstacle(layer: QuantizedLayer) -> str | None:
    """Say why there is no operator for a layer whose formats ONNX Runtime has."""
    weight = layer.spec.weight
    if not isinstance(layer, Projection | QConv2d | QEmbedding):
        return f"a {type(layer).__name__}, which has no operator there; exclude it"
    if weight is None:
        return None
    if isinstance(layer, QConv2d) and weight.format.span == "block" and layer.spec.input:
        return "a convolution with weights in groups and quantized inputs; use int8 for both"
    if isinstance(layer, QEmbedding) and layer.embedding_dim % block_size(weight):
        size = block_size(weight)
        return f"a width of {layer.embedding_dim}, which {size} does not divide; take other groups"
    return None


def is_in_blocks(layer: QuantizedLayer) -> bool:
    """Tell which of the two layouts a layer's weight has."""
    return not isinstance(layer, QConv2d) and layer.spec.input not in _STATIC


def block_size(weight: QType) -> int:
    """Return how many codes make a block of the first layout."""
    if weight.format.span == "block":
        return weight.format.block[1]
    return _BLOCK_OF_A_ROW


def matrix_shape(layer: QuantizedLayer) -> tuple[int, ...]:
    """Return the shape of a layer's weight, with its output channels first."""
    shape = weight_shape(layer, "weight")
    if isinstance(layer, QConv1D):
        return shape[::-1]
    return shape


def static_scale(qtype: QType, frozen_range: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scale and the unsigned zero point of activations with a frozen range."""
    scales = qtype.format.rule.scales(frozen_range.cpu(), qtype.format)
    zero = torch.tensor(128.0)
    if scales.zero is not None:
        zero = zero + scales.zero.reshape(())
    # An input that calibration saw only as zeros has the scale 0, by which nothing can divide.
    scale = scales.step.reshape(()).clamp(min=torch.finfo(torch.float32).tiny)
    return scale, zero.to(torch.uint8)


def encode(layer: QuantizedLayer) -> dict[str, Tensor]:
    """Return a weight's `codes`, `scales` and `zeros`. In the whole layout, a code is one byte."""
    (packed,) = layer.pack("weight")
    integers = integers_of(packed)
    if is_in_blocks(layer):
        return _in_blocks(integers, packed.qtype)
    fmt = packed.qtype.format
    codes, scales, zeros = integers
    if isinstance(layer, QConv2d):
        codes = layer.from_matrices([codes], matrix_shape(layer))
    else:
        codes = codes.T
    if fmt.span == "block":  # A convolution's, from [height, width, groups, out, blocks].
        scales, zeros = (part.permute(2, 3, 4, 0, 1).flatten(0, 1) for part in (scales, zeros))
    else:
        scales, zeros = (part.flatten()[: matrix_shape(layer)[0]] for part in (scales, zeros))
    return {"codes": codes.contiguous(), "scales": scales.contiguous(), "zeros": zeros.contiguous()}


def code_type(layer: QuantizedLayer) -> ir.DataType:
    """Return the ONNX type of a layer's codes and zero points."""
    assert layer.spec.weight is not None
    if element_bits(layer.spec.weight) == 4 and not is_in_blocks(layer):
        return ir.DataType.UINT4
    return ir.DataType.UINT8


def decode(layer: QuantizedLayer, stored: Mapping[str, Tensor]) -> Tensor:
    """Return the parameter that stored parts stand for, by the operators' definitions."""
    weight = layer.spec.weight
    assert weight is not None
    shape = matrix_shape(layer)
    scales = stored["scales"].float()
    if is_in_blocks(layer):
        bits, blocks = element_bits(weight), stored["codes"].shape[1]
        codes = _unpacked_rows(stored["codes"], bits).unflatten(1, (blocks, -1))
        zeros = torch.tensor(2 ** (bits - 1))
        if "zeros" in stored:
            zeros = _unpacked_rows(stored["zeros"], bits)[:, :blocks, None]
        values = ((codes - zeros) * scales[..., None]).flatten(1)[:, : shape[1]]
    elif not isinstance(layer, QConv2d):
        values = ((stored["codes"].int() - stored["zeros"].int()) * scales).T
    else:
        zeros = stored["zeros"].int()
        if weight.format.span == "block":
            block_of_channel = torch.arange(shape[1]) // block_size(weight)
            scales, zeros = scales[:, block_of_channel], zeros[:, block_of_channel]
        else:
            scales, zeros = scales.view(-1, 1, 1, 1), zeros.view(-1, 1, 1, 1)
        values = (stored["codes"].int() - zeros) * scales
    if isinstance(layer, QConv1D):
        return values.T
    return values


def _in_blocks(integers: Integers, weight: QType) -> dict[str, Tensor]:
    bits, size = element_bits(weight), block_size(weight)
    rows, width = integers.codes.shape
    codes = F.pad(integers.codes, (0, -width % size))
    blocks = codes.shape[1] // size
    parts = {
        "codes": pack_bits(codes, bits).view(rows, blocks, -1),
        "scales": integers.scales.contiguous(),
    }
    if not is_symmetric(weight):  # Without zero points, the operators take the middle code.
        zeros = F.pad(integers.zeros.expand(rows, blocks), (0, -blocks % (8 // bits)))
        parts["zeros"] = pack_bits(zeros, bits).view(rows, -1)
    return parts


def _unpacked_rows(packed: Tensor, bits: int) -> Tensor:
    return unpack_bits(packed.flatten(), bits, 8 * packed.numel() // bits).view(len(packed), -1)


def _is_int8(qtype: QType | None) -> bool:
    return qtype is not None and is_integer(qtype) and element_bits(qtype) == 8


def _served_inputs(spec: LayerSpec) -> QType:
    """Return the 8-bit format of inputs that goes with the spec's weight."""
    if spec.weight is not None and spec.weight.format.span == "block":
        # This is how `MatMulNBits` rounds its inputs at `accuracy_level` 4.
        return QType(f"int8symg{block_size(spec.weight)}:fp32")
    if spec.input in _STATIC:
        return spec.input
    return _STATIC[0]


def _nearest_weight(weight: QType) -> QType:
    fmt = weight.format
    has_blocks = fmt.span != "block" or fmt.block[1] in _GROUP_SIZES
    if is_integer(weight) and element_bits(weight) in (4, 8) and has_blocks:
        return weight
    if element_bits(weight) > 5:
        return QType("int8")
    return QType("int4g32")
