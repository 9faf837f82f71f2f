"""Decodes to float the weights of a checkpoint that another tool has quantized."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from qat.utils.progress import progress
from qat.utils.scratch import Scratch

logger = logging.getLogger(__name__)

_METHODS = ("fp8", "fbgemm_fp8", "modelopt", "mxfp4", "compressed-tensors")
_FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_ACTIVATION_SCALES = ("input_scale", "activation_scale", "input_global_scale", "k_scale", "v_scale")


def check_decodable(settings: Mapping[str, Any]) -> None:
    """Refuse a checkpoint whose `quantization_config` has these settings, if we cannot read it."""
    method = settings.get("quant_method")
    if "quant_method" in settings and method not in _METHODS:
        raise OSError(
            f"it is quantized already, with {method}; give the float model, or a checkpoint in "
            "FP8, MXFP4 or compressed-tensors"
        )
    if settings.get("transform_config") or settings.get("sparsity_config"):
        raise OSError("it has rotations or compressed sparsity; give the float model")


def dequantized(
    stored: dict[str, Tensor], settings: Mapping[str, Any], dtype: torch.dtype
) -> dict[str, Tensor]:
    """Return the stored tensors with each weight's codes and scales replaced by its values.

    The tensors themselves say what is coded, since not every tool marks that in the config. Each
    decoded weight goes to disk as soon as it is made.

    Args:
        stored: A checkpoint's tensors.
        settings: Its `quantization_config`, which may be empty.
        dtype: The dtype of the decoded weights.
    """
    # Each decoder removes from `remaining` the tensors that it uses.
    remaining = dict(stored)
    if settings.get("quant_method") == "compressed-tensors":
        weights = _decode_compressed_tensors(remaining, settings)
    else:
        block_shape = settings.get("weight_block_size")
        weights = chain(_decode_fp8(remaining, block_shape), _decode_mxfp4(remaining))
    scratch = Scratch()
    decoded = {
        name: scratch.keep(weight.to(dtype)) for name, weight in progress(weights, "Dequantizing")
    }
    _check_no_codes(remaining)
    if not decoded:
        return remaining

    message = "Dequantized %d weights, which count as the float model from here on."
    logger.info(message, len(decoded))
    in_float = {
        name: tensor for name, tensor in remaining.items() if not name.endswith(_ACTIVATION_SCALES)
    }
    return in_float | decoded


def _check_no_codes(tensors: Mapping[str, Tensor]) -> None:
    """Refuse codes that no decoder has taken, which would otherwise pass for a weight's values."""
    for name, tensor in tensors.items():
        is_matrix = name.endswith(("weight", "weight_packed")) and tensor.ndim > 1
        if is_matrix and (tensor.dtype in _FP8_DTYPES or not tensor.is_floating_point()):
            raise OSError(
                f"{name} holds {tensor.dtype} codes that cannot be decoded; give the float model"
            )


def _decode_fp8(
    remaining: dict[str, Tensor], block_shape: Sequence[int] | None
) -> Iterator[tuple[str, Tensor]]:
    """Yield the FP8 matrices that have a scale for the tensor, for each row or for each block."""
    names = [name for name, tensor in remaining.items() if tensor.dtype in _FP8_DTYPES]
    for name in names:
        scale_name = _fp8_scale_name(name, remaining)
        if scale_name is None:
            continue
        weight = remaining.pop(name).float()
        scale = torch.atleast_1d(remaining.pop(scale_name).float())
        scale = scale.reshape(len(scale), -1)
        for axis, (length, count) in enumerate(zip(weight.shape, scale.shape, strict=True)):
            if not 1 < count < length:  # it broadcasts as it is
                continue
            if block_shape:
                scale = scale.repeat_interleave(block_shape[axis], axis)
            elif length % count == 0:
                scale = scale.repeat_interleave(length // count, axis)
            else:
                raise OSError(f"the config gives no size for the blocks of {name}")
        rows, columns = weight.shape
        yield name, weight.mul_(scale[:rows, :columns])  # the last blocks may be partial


def _fp8_scale_name(name: str, tensors: Mapping[str, Tensor]) -> str | None:
    """Return the name of the scale that alone turns these codes into a matrix, if there is one."""
    scales_its_inputs = f"{name.rpartition('.')[0]}.pre_quant_scale" in tensors
    if tensors[name].ndim != 2 or scales_its_inputs:
        return None
    for scale_name in (f"{name}_scale_inv", f"{name}_scale"):  # both names mean a factor
        if scale_name not in tensors:
            continue
        if tensors[scale_name].dtype == torch.uint8:  # it is coded too
            return None
        return scale_name
    return None


def _decode_mxfp4(remaining: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yield the MXFP4 experts of gpt-oss."""
    for name in _stems(remaining, "_blocks"):
        if f"{name}_scales" in remaining:
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors

            codes = remaining.pop(f"{name}_blocks")
            scales = remaining.pop(f"{name}_scales")
            yield name, convert_moe_packed_tensors(codes, scales)


def _decode_compressed_tensors(
    remaining: dict[str, Tensor], settings: Mapping[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    """Yield each weight that has a `weight_scale`, decoded by compressed-tensors itself."""
    try:
        from compressed_tensors.quantization import QuantizationConfig

        from qat.storage.compressed import decode
    except ImportError:
        raise OSError("it needs a library; run: pip install compressed-tensors") from None

    config = QuantizationConfig.model_validate(settings)
    schemes = [scheme for scheme in config.config_groups.values() if scheme.weights is not None]
    for layer in _stems(remaining, ".weight_scale"):
        scheme = _scheme_for(layer, schemes)
        names = [name for name in remaining if name.startswith(f"{layer}.weight")]
        parts = {name.removeprefix(f"{layer}."): remaining.pop(name) for name in names}
        yield f"{layer}.weight", decode(parts, scheme, scheme.format or config.format)


def _scheme_for(layer: str, schemes: Sequence[Any]) -> Any:
    """Return the first scheme that targets the layer by name, or else the first for a class."""
    from compressed_tensors.utils import match_name

    for scheme in schemes:
        if any(match_name(layer, target) for target in scheme.targets):
            return scheme
    for scheme in schemes:
        if any(target.isidentifier() for target in scheme.targets):
            return scheme
    raise OSError(f"its quantization_config says nothing of {layer}")


def _stems(tensors: Mapping[str, Tensor], suffix: str) -> list[str]:
    """Return the names that end in `suffix`, without it."""
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]
