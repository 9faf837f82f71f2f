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


def scheme_of(weight: QType, inputs: QType | None) -> QuantizationScheme:
    """Describe a layer's formats. The scheme has no targets yet."""
    input_arguments = None
    if inputs is not None:
        input_arguments = arguments(inputs, is_input=True)
    return QuantizationScheme(
        targets=[],
        weights=arguments(weight, is_input=False),
        input_activations=input_arguments,
        format=_storage_format(weight, inputs),
    )


def arguments(qtype: QType, is_input: bool) -> QuantizationArgs:
    """Describe the format of a weight or of an activation."""
    fmt = qtype.format
    assert fmt.element is not None
    options = _strategy(qtype, is_input)
    options["dynamic"] = is_input and fmt.span != "tensor"
    if isinstance(fmt.rule, Nvfp4):
        options["strategy"] = "tensor_group"
        options["scale_dtype"] = options["zp_dtype"] = torch.float8_e4m3fn
        if is_input:  # The blocks' scales are dynamic, under a frozen global one.
            options["dynamic"] = "local"
    elif isinstance(fmt.rule, PowerOfTwo):
        options["scale_dtype"] = options["zp_dtype"] = torch.uint8
    return QuantizationArgs(
        num_bits=fmt.element.bits,
        type="float" if fmt.element.sign_bit else "int",
        symmetric=not isinstance(fmt.rule, MinMax),
        **options,
    )


def encode(packed: PackedTensor, inputs: QType | None, pieces: int = 1) -> list[dict[str, Tensor]]:
    """Split a matrix into `pieces` equal runs of rows, and return the tensors that store each."""
    element = packed.qtype.format.element
    assert element is not None
    tensors = _scales(packed) | _codes(packed)
    encoded = []
    for index in range(pieces):
        piece = {}
        for name, tensor in tensors.items():
            if tensor.ndim == 2:
                piece[name] = tensor.chunk(pieces)[index].cpu()
            else:  # Each piece gets its own copy of a scale that is for the whole matrix.
                piece[name] = tensor.clone().cpu()
        if _storage_format(packed.qtype, inputs) == IN_WORDS:
            _pack_into_words(piece, element.bits)
        encoded.append(piece)
    return encoded


def input_tensors(qtype: QType | None, amax: Tensor | None) -> dict[str, Tensor]:
    """Return the frozen scale of a layer's input, by its name in the layer, if it has one."""
    if qtype is None or amax is None:
        return {}
    if isinstance(qtype.format.rule, Nvfp4):
        return {"input_global_scale": Nvfp4.gain(amax, qtype.format)}
    return {"input_scale": static_scale(qtype, amax)}


def static_scale(qtype: QType, amax: Tensor) -> Tensor:
    """Return the one scale that a per-tensor format takes for this amax."""
    return qtype.format.rule.scales(amax, qtype.format).step


def _strategy(qtype: QType, is_input: bool) -> dict[str, Any]:
    """Say which values share a scale."""
    fmt = qtype.format
    block_rows, block_columns = fmt.block
    if fmt.span == "tensor":
        return {"strategy": "tensor"}
    if fmt.span != "block":
        return {"strategy": "token" if is_input else "channel"}
    if block_rows > 1:
        return {"strategy": "block", "block_structure": [block_rows, block_columns]}
    return {"strategy": "group", "group_size": block_columns}


def _scale_shape(packed: PackedTensor) -> tuple[int, ...]:
    fmt = packed.qtype.format
    if fmt.span == "tensor":
        return (1,)
    return tuple(layout_of(packed.shape, fmt, -1).counts[1:])


def _scales(packed: PackedTensor) -> dict[str, Tensor]:
    scales = packed.parts["scales"].view(_scale_shape(packed))
    if isinstance(packed.qtype.format.rule, Nvfp4):
        return {
            "weight_scale": scales.view(torch.float8_e4m3fn),
            "weight_global_scale": packed.parts["gain"],
        }
    return {"weight_scale": scales}


def _codes(packed: PackedTensor) -> dict[str, Tensor]:
    """Return FP4 codes two to a byte, and FP8 or signed integer ones a byte each."""
    element = packed.qtype.format.element
    assert element is not None
    rows = packed.shape[0]
    if element.sign_bit and element.bits == 4:
        return {"weight_packed": packed.parts["codes"].view(rows, -1)}
    if element.sign_bit:
        return {"weight": packed.parts["codes"].view(torch.float8_e4m3fn).view(rows, -1)}
    lowest = int(element.lowest)  # Our integer codes count up from that.
    tensors = {"weight": (codes_of(packed).int() + lowest).to(torch.int8)}
    if "zeros" in packed.parts:
        shape = _scale_shape(packed)
        zeros = unpack_bits(packed.parts["zeros"], element.bits, torch.Size(shape).numel())
        tensors["weight_zero_point"] = (zeros + lowest).to(torch.int8).view(shape)
    return tensors


def _pack_into_words(tensors: dict[str, Tensor], bits: int) -> None:
    """Replace integer codes and zero points by 32-bit words that hold several each."""
    tensors["weight_shape"] = torch.tensor(tensors["weight"].shape)
    tensors["weight_packed"] = in_words(tensors.pop("weight"), bits)
    zeros = tensors.get("weight_zero_point")
    if zeros is not None and zeros.ndim == 2:  # These are packed along the rows.
        tensors["weight_zero_point"] = in_words(zeros.T, bits).T


def _storage_format(weight: QType, inputs: QType | None) -> str:
    """Return the library's name for the way in which such a layer is stored."""
    if weight.desc.startswith("nvfp4"):
        return "nvfp4-pack-quantized"
    if weight.desc.startswith("mxfp4"):
        return "mxfp4-pack-quantized"
    if weight.desc.startswith("mxfp8"):
        return "mxfp8-quantized"
    if weight.desc.startswith("fp8e4"):
        if inputs is None:
            return "naive-quantized"
        return "float-quantized"
    if weight.desc.startswith("int8") and str(inputs).startswith("int8"):
        return "int-quantized"
    return IN_WORDS
