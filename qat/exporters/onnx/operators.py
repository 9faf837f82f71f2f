"""Modules that torch's exporter traces in place of quantized layers.

Each emits ONNX operators on hollow buffers, which have shapes but no values. `tracing` puts the
real codes into the graph afterwards, so that a model need not fit in memory to be traced.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.exporters.integers import element_bits, is_symmetric
from qat.exporters.onnx import schemes
from qat.layers import QConv2d
from qat.layers.base import QuantizedLayer
from qat.layers.embedding import QEmbedding, QScaledEmbedding
from qat.qtypes import QType

_SCALE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FP32_INPUTS, _INT8_INPUTS = 1, 4  # The `accuracy_level`s of `MatMulNBits`.


class Codes(nn.Module):
    """The hollow parts of one weight, under the names that `schemes.encode` gives them."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None

    def __init__(self, layer: QuantizedLayer) -> None:
        super().__init__()
        weight = layer.spec.weight
        assert weight is not None
        self.shape = schemes.matrix_shape(layer)
        self.bits = element_bits(weight)
        self.block_size = schemes.block_size(weight)
        self.has_groups = weight.format.span == "block"
        rows, width, *kernel = self.shape
        self.blocks = math.ceil(width / self.block_size)

        zeros_shape: Sequence[int] | None
        if schemes.is_in_blocks(layer):
            codes_shape: Sequence[int] = (rows, self.blocks, self.block_size * self.bits // 8)
            scales_shape: Sequence[int] = (rows, self.blocks if self.has_groups else 1)
            zeros_shape = None
            if not is_symmetric(weight):
                zeros_shape = (rows, math.ceil(self.blocks * self.bits / 8))
        else:
            codes_shape = self.shape if kernel else (width, rows)
            scales_shape = (rows, self.blocks, *kernel) if self.has_groups else (rows,)
            zeros_shape = scales_shape
        scale_dtype = _SCALE_DTYPES[weight.format.scale_type]
        self.register_buffer("codes", torch.empty(codes_shape, dtype=torch.uint8))
        self.register_buffer("scales", torch.empty(scales_shape, dtype=scale_dtype))
        self.register_buffer("zeros", None)
        if zeros_shape is not None:
            self.zeros = torch.empty(zeros_shape, dtype=torch.uint8)

    def block_scales(self) -> Tensor:
        """Return an fp32 scale for each block. The runtime computes these once, as it loads."""
        if self.has_groups:
            return self.scales.float()
        return self.scales.float().expand(-1, self.blocks)

    def dequantized(self, channel_axis: int) -> Tensor:
        """Return a weight of the whole layout, whose output channels lie along `channel_axis`."""
        attributes = {"axis": channel_axis}
        if self.has_groups:
            attributes = {"axis": 1, "block_size": self.block_size}
        inputs = (self.codes, self.scales.float(), self.zeros)
        return _operator("DequantizeLinear", inputs, attributes, self.codes.shape)


class StaticRounding(nn.Module):
    """A `QuantizeLinear` and a `DequantizeLinear`, which the runtime fuses with the layer."""

    scale: Tensor
    zero: Tensor

    def __init__(self, qtype: QType, frozen_range: Tensor | None) -> None:
        super().__init__()
        if frozen_range is None:  # The model is only tried out, before it is calibrated.
            frozen_range = torch.ones(qtype.format.rule.range_width(qtype.format))
        scale, zero = schemes.static_scale(qtype, frozen_range)
        self.register_buffer("scale", scale)
        self.register_buffer("zero", zero)

    def forward(self, x: Tensor) -> Tensor:
        codes = _operator("QuantizeLinear", (x, self.scale, self.zero), {}, x.shape, torch.uint8)
        return _operator("DequantizeLinear", (codes, self.scale, self.zero), {}, x.shape)


class StandIn(nn.Module):
    """The base of the modules that take the place of a layer with a quantized weight."""

    bias: Tensor | None

    def __init__(self, layer: QuantizedLayer, stored: Codes, bias: Tensor | None) -> None:
        super().__init__()
        # Models read such attributes as a layer's width, and its weight's dtype.
        for name, value in vars(layer).items():
            if not name.startswith("_") and isinstance(value, int | float | str | tuple | None):
                setattr(self, name, value)
        self.weight = torch.empty(0)
        self.stored = stored
        self.bias = bias
        self.in_blocks = schemes.is_in_blocks(layer)
        self.rounds_blocks_of_inputs = self.in_blocks and layer.spec.input is not None
        self.round_input: nn.Module = nn.Identity()
        self.round_output: nn.Module = nn.Identity()
        if layer.spec.input is not None and not self.in_blocks:
            self.round_input = StaticRounding(layer.spec.input, layer.quantizer.input_range)
        if layer.spec.output is not None:
            self.round_output = StaticRounding(layer.spec.output, layer.quantizer.output_range)


class Linear(StandIn):
    """`MatMulNBits`, or with static inputs a `MatMul` of dequantized operands."""

    def forward(self, input: Tensor) -> Tensor:
        stored = self.stored
        rows, width = stored.shape
        shape = (*input.shape[:-1], rows)
        if self.in_blocks:
            attributes = {
                "K": width,
                "N": rows,
                "bits": stored.bits,
                "block_size": stored.block_size,
                "accuracy_level": _INT8_INPUTS if self.rounds_blocks_of_inputs else _FP32_INPUTS,
            }
            inputs = (input, stored.codes, stored.block_scales(), stored.zeros)
            y = _operator("com.microsoft::MatMulNBits", inputs, attributes, shape)
        else:
            y = _operator("MatMul", (self.round_input(input), stored.dequantized(1)), {}, shape)
        if self.bias is not None:
            y = y + self.bias
        rounded: Tensor = self.round_output(y)
        return rounded


class Convolution(StandIn):
    """A `Conv` of dequantized operands."""

    def __init__(self, layer: QConv2d, stored: Codes, bias: Tensor | None) -> None:
        super().__init__(layer, stored, bias)
        self.product = layer.product()
        self.padding_first = None
        if layer.padding_mode != "zeros" or isinstance(layer.padding, str):
            mode = layer.padding_mode.replace("zeros", "constant")
            self.padding_first = (layer._reversed_padding_repeated_twice, mode)

    def forward(self, input: Tensor) -> Tensor:
        if self.padding_first is not None:
            input = F.pad(input, *self.padding_first)
        y = self.product.output(self.round_input(input), self.stored.dequantized(0), self.bias)
        rounded: Tensor = self.round_output(y)
        return rounded


class Embedding(StandIn):
    """`GatherBlockQuantized`, which decodes only the rows that it looks up."""

    def __init__(self, layer: QEmbedding, stored: Codes, bias: Tensor | None) -> None:
        super().__init__(layer, stored, bias)
        self.factor = None
        if isinstance(layer, QScaledEmbedding):
            self.factor = float(layer.embed_scale)

    def forward(self, input: Tensor) -> Tensor:
        stored = self.stored
        attributes = {
            "bits": stored.bits,
            "block_size": stored.block_size,
            "gather_axis": 0,
            "quantize_axis": 1,
        }
        inputs = (stored.codes.flatten(1), input, stored.block_scales(), stored.zeros)
        shape = (*input.shape, stored.shape[1])
        rows = _operator("com.microsoft::GatherBlockQuantized", inputs, attributes, shape)
        if self.factor is None:
            return rows
        return rows * self.factor


def stand_in(layer: QuantizedLayer, stored: Codes, bias: Tensor | None) -> StandIn:
    """Return the module that computes a layer from `stored`, and adds `bias`."""
    if isinstance(layer, QConv2d):
        return Convolution(layer, stored, bias)
    if isinstance(layer, QEmbedding):
        return Embedding(layer, stored, bias)
    return Linear(layer, stored, bias)


def _operator(
    name: str,
    inputs: Sequence[Tensor | None],
    attributes: dict[str, Any],
    shape: Sequence[int],
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Emit one node. Outside of a trace, this gives zeros. Absent inputs must come last."""
    present = [tensor for tensor in inputs if tensor is not None]
    version = 1 if "::" in name else None
    return torch.onnx.ops.symbolic(
        name, present, attributes, dtype=dtype, shape=list(shape), version=version
    )
