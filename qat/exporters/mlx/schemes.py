"""The formats that MLX has kernels for, and how it stores a matrix in each."""

import re
from collections.abc import Mapping
from typing import TypedDict

import torch
from torch import Tensor

from qat.conversion.mixes import row_lengths
from qat.exporters.integers import element_bits, integers_of, is_integer
from qat.exporters.weights import base_name
from qat.layers import LayerSpec, QConv2d
from qat.layers.base import QuantizedLayer
from qat.qtypes import PackedTensor, QType
from qat.qtypes.codes import pack_bits, unpack_bits

_BITS = (2, 3, 4, 5, 6, 8)
_GROUP_SIZES = (32, 64, 128)
_HELD = re.compile(
    r"affine[2-68](g32|g128)?|int[2-68]g(32|64|128)(:fp16)?(:pos)?|q[458]_0|q[45]_1"
    r"|(mxfp4|mxfp8e4m3)(:rceil|:ceil|:even)?|nvf4"
)
_FLOAT_MODES = {"mxfp4": "mxfp4", "mxfp8e4m3": "mxfp8", "nvf4": "nvfp4"}
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Scheme(TypedDict):
    """A format as the config of an MLX model names it."""

    group_size: int
    bits: int
    mode: str


def scheme_of(qtype: QType) -> Scheme:
    """Describe a format that MLX holds."""
    mode = _FLOAT_MODES.get(base_name(qtype), "affine")
    return {"group_size": qtype.format.block[1], "bits": element_bits(qtype), "mode": mode}


def nearest(spec: LayerSpec) -> LayerSpec:
    """Return the closest spec that MLX computes. Its inputs are always in float."""
    weight = spec.weight
    if weight is None:
        return LayerSpec()
    for descriptor in (weight.desc, served_weight(weight).desc, base_name(weight)):
        if _HELD.fullmatch(descriptor):
            return LayerSpec(descriptor)
    bits = min(_BITS, key=lambda bits: abs(bits - element_bits(weight)))
    return LayerSpec(f"affine{bits}")


def served_weight(weight: QType) -> QType:
    """Return MLX's own variant of a format, or the format itself if MLX has none.

    MLX stores an offset for each group of any integers, so they may as well use it.
    """
    if weight.desc == "nvfp4":  # mlx-lm's linear layers have no global scale.
        return QType("nvf4")
    bits, size = element_bits(weight), weight.format.block[1]
    has_even_levels = is_integer(weight) or weight.desc in ("q4_1", "q5_1")
    if has_even_levels and bits in _BITS and size in _GROUP_SIZES:
        return QType(f"affine{bits}g{size}")
    return weight


def obstacle(layer: QuantizedLayer) -> str | None:
    """Say why MLX cannot hold a layer whose format it has."""
    if layer.spec.weight is None:
        return None
    if isinstance(layer, QConv2d):
        return "a quantized convolution; exclude it"
    size = layer.spec.weight.format.block[1]
    for width in sorted(row_lengths(layer)):
        if width % size or width % 32:
            return (
                f"a width of {width}, which {max(size, 32)} does not divide; "
                "exclude it, or take smaller groups"
            )
    return None


def encode(packed: PackedTensor) -> dict[str, Tensor]:
    """Return a matrix's `weight`, its `scales`, and in the affine mode its `biases`."""
    rows = packed.shape[0]
    bits = element_bits(packed.qtype)
    parts = {name: part.cpu() for name, part in packed.parts.items()}
    stored = {"weight": parts["codes"], "scales": parts["scales"]}
    if "offsets" in parts:
        stored["biases"] = -parts["offsets"]
    elif is_integer(packed.qtype):
        stored["weight"] = pack_bits(integers_of(packed).codes, bits)
        stored["biases"] = parts["scales"] * -(2 ** (bits - 1))  # A power of two keeps it exact.
    # Like ours, MLX's codes follow each other lowest bits first, but it reads them as words.
    stored["weight"] = stored["weight"].clone().view(torch.uint32)
    return {name: tensor.reshape(rows, -1) for name, tensor in stored.items()}


def decode(stored: Mapping[str, Tensor], scheme: Scheme) -> Tensor:
    """Return a stored matrix in fp32, by MLX's definition of its mode and apart from `encode`."""
    packed = stored["weight"].contiguous().view(torch.uint8)
    codes = unpack_bits(packed.flatten(), scheme["bits"], 8 * packed.numel() // scheme["bits"])
    codes = codes.view(len(packed), -1, scheme["group_size"])
    scales = stored["scales"][..., None]
    if scheme["mode"] == "affine":
        return (codes * scales.float() + stored["biases"][..., None].float()).flatten(1)

    if scheme["bits"] == 8:
        elements = codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
    else:
        magnitudes = torch.tensor(_E2M1_MAGNITUDES)
        elements = torch.cat([magnitudes, -magnitudes])[codes]
    scale_type = torch.float8_e8m0fnu
    if scheme["mode"] == "nvfp4":
        scale_type = torch.float8_e4m3fn
    return (elements * scales.view(scale_type).float()).flatten(1)
