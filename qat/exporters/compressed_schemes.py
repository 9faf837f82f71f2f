"""One matrix as compressed-tensors describes and stores it."""

from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from torch import Tensor

from qat.exporters.weights import codes_of
from qat.qtypes import PackedTensor, QType
from qat.qtypes.blocks import layout_of
from qat.qtypes.codes import unpack_bits
from qat.qtypes.rules import MinMax, Nvfp4, PowerOfTwo
from qat.storage.compressed import IN_WORDS, in_words


def arguments(qtype: QType, is_input: bool) -> QuantizationArgs:
    fmt = qtype.format
    assert fmt.element is not None
    across, along = fmt.block
    options: dict[str, Any] = {"strategy": "group", "group_size": along}
    if fmt.span != "block":
        options = {"strategy": "tensor" if fmt.span == "tensor" else ("channel", "token")[is_input]}
    elif across > 1:
        options = {"strategy": "block", "block_structure": [across, along]}
    options["dynamic"] = is_input and fmt.span != "tensor"
    if isinstance(fmt.rule, Nvfp4):
        options |= {"strategy": "tensor_group", "dynamic": is_input and "local"}
        options |= dict.fromkeys(("scale_dtype", "zp_dtype"), torch.float8_e4m3fn)
    elif isinstance(fmt.rule, PowerOfTwo):
        options |= dict.fromkeys(("scale_dtype", "zp_dtype"), torch.uint8)
    kind = "float" if fmt.element.sign_bit else "int"
    return QuantizationArgs(
        num_bits=fmt.element.bits, type=kind, symmetric=not isinstance(fmt.rule, MinMax), **options
    )


def scheme_of(weight: QType, inputs: QType | None) -> QuantizationScheme:
    return QuantizationScheme(
        targets=[],
        weights=arguments(weight, False),
        input_activations=inputs and arguments(inputs, True),
        format=_layout(weight, inputs),
    )


def encode(packed: PackedTensor, inputs: QType | None, pieces: int = 1) -> list[dict[str, Tensor]]:
    """The tensors of each of `pieces` equal runs of rows."""
    fmt, parts, rows = packed.qtype.format, packed.parts, packed.shape[0]
    assert fmt.element is not None
    counts = (1,) if fmt.span == "tensor" else layout_of(packed.shape, fmt, -1).counts[1:]
    tensors, bits = {"weight_scale": parts["scales"].view(counts)}, fmt.element.bits
    if isinstance(fmt.rule, Nvfp4):
        scale = tensors["weight_scale"].view(torch.float8_e4m3fn)
        tensors = {"weight_scale": scale, "weight_global_scale": parts["gain"]}
    if fmt.element.sign_bit and bits == 4:
        tensors["weight_packed"] = parts["codes"].view(rows, -1)
    elif fmt.element.sign_bit:
        tensors["weight"] = parts["codes"].view(torch.float8_e4m3fn).view(rows, -1)
    else:
        lowest = int(fmt.element.lowest)
        tensors["weight"] = (codes_of(packed).int() + lowest).to(torch.int8)
        if "zeros" in parts:
            zeros = unpack_bits(parts["zeros"], bits, tensors["weight_scale"].numel()) + lowest
            tensors["weight_zero_point"] = zeros.to(torch.int8).view(counts)

    found = [
        {k: (t.chunk(pieces)[i] if t.ndim == 2 else t.clone()).cpu() for k, t in tensors.items()}
        for i in range(pieces)
    ]
    for own in found if _layout(packed.qtype, inputs) == IN_WORDS else ():
        own["weight_shape"] = torch.tensor(own["weight"].shape)
        own["weight_packed"] = in_words(own.pop("weight"), bits)
        if "weight_zero_point" in own and own["weight_zero_point"].ndim == 2:
            own["weight_zero_point"] = in_words(own["weight_zero_point"].T, bits).T
    return found


def input_tensors(qtype: QType | None, whole: Tensor | None) -> dict[str, Tensor]:
    if qtype is None or whole is None:
        return {}
    if isinstance(qtype.format.rule, Nvfp4):
        return {"input_global_scale": Nvfp4.gain(whole, qtype.format)}
    return {"input_scale": static_scale(qtype, whole)}


def static_scale(qtype: QType, whole: Tensor) -> Tensor:
    return qtype.format.rule.scales(whole, qtype.format).step


def _layout(weight: QType, inputs: QType | None) -> str:
    layouts = {
        "nvfp4": "nvfp4-pack-quantized",
        "mxfp4": "mxfp4-pack-quantized",
        "mxfp8": "mxfp8-quantized",
        "fp8e4": "naive-quantized" if inputs is None else "float-quantized",
    }
    plain = weight.desc.startswith("int8") and inputs is not None and inputs.desc.startswith("int8")
    return layouts.get(weight.desc[:5], "int-quantized" if plain else IN_WORDS)
