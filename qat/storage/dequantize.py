"""The float weights of a checkpoint that another tool has quantized."""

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
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_ACTIVATION_SCALES = ("input_scale", "activation_scale", "input_global_scale", "k_scale", "v_scale")


def check_decodable(settings: Mapping[str, Any]) -> None:
    """`settings` are the config's `quantization_config`."""
    method = settings.get("quant_method", _METHODS[0])
    if method not in _METHODS:
        raise OSError(
            f"it is quantized already, with {method}; give the float model, or a checkpoint in "
            "FP8, MXFP4 or compressed-tensors"
        )
    if settings.get("transform_config") or settings.get("sparsity_config"):
        raise OSError("it has rotations or compressed sparsity; give the float model")


def dequantized(
    stored: dict[str, Tensor], settings: Mapping[str, Any], dtype: torch.dtype
) -> dict[str, Tensor]:
    """The tensors themselves say what is coded, since not every tool marks it in the config. Each
    result goes to disk as soon as it is made."""
    rest, scratch = dict(stored), Scratch()
    is_compressed = settings.get("quant_method") == "compressed-tensors"
    parts = (
        _compressed(rest, settings)
        if is_compressed
        else chain(_fp8(rest, settings.get("weight_block_size")), _mxfp4(rest))
    )
    found = {
        name: scratch.keep(weight.to(dtype)) for name, weight in progress(parts, "Dequantizing")
    }
    for name, tensor in rest.items():
        if (
            name.endswith(("weight", "weight_packed"))
            and tensor.ndim > 1
            and (tensor.dtype in _FP8 or not tensor.is_floating_point())
        ):
            raise OSError(
                f"{name} holds {tensor.dtype} codes that cannot be decoded; give the float model"
            )
    if not found:
        return rest
    logger.info("Dequantized %d weights, which count as the float model from here on.", len(found))
    return {k: t for k, t in rest.items() if not k.endswith(_ACTIVATION_SCALES)} | found


def _fp8(rest: dict[str, Tensor], block: Sequence[int] | None) -> Iterator[tuple[str, Tensor]]:
    """Under one scale for the tensor, for each row or for each block. Both names mean a factor."""
    for name in [name for name, tensor in rest.items() if tensor.dtype in _FP8]:
        key = next((k for k in (f"{name}_scale_inv", f"{name}_scale") if k in rest), None)
        if key is None or rest[name].ndim != 2:
            continue
        if f"{name.rpartition('.')[0]}.pre_quant_scale" in rest or rest[key].dtype == torch.uint8:
            continue
        weight, scale = rest.pop(name).float(), rest.pop(key).float()
        scale = scale.reshape(len(scale) if scale.ndim else 1, -1)
        for axis, (size, count) in enumerate(zip(weight.shape, scale.shape, strict=True)):
            if 1 < count < size:
                if not block and size % count:
                    raise OSError(f"the config gives no size for the blocks of {name}")
                scale = scale.repeat_interleave(block[axis] if block else size // count, axis)
        yield name, weight.mul_(scale[: len(weight), : weight.shape[1]])


def _mxfp4(rest: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """gpt-oss's experts."""
    for name in [n.removesuffix("_blocks") for n in rest if n.endswith("_blocks")]:
        if f"{name}_scales" in rest:
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors as decode

            yield name, decode(rest.pop(f"{name}_blocks"), rest.pop(f"{name}_scales"))


def _compressed(
    rest: dict[str, Tensor], settings: Mapping[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    try:
        from compressed_tensors.quantization import QuantizationConfig
        from compressed_tensors.utils import match_name

        from qat.storage.compressed import decode
    except ImportError:
        raise OSError("it needs a library; run: pip install compressed-tensors") from None

    config = QuantizationConfig.model_validate(settings)
    schemes = [scheme for scheme in config.config_groups.values() if scheme.weights is not None]
    for layer in [n.removesuffix(".weight_scale") for n in rest if n.endswith(".weight_scale")]:
        named = [s for s in schemes if any(match_name(layer, target) for target in s.targets)]
        by_class = [s for s in schemes if any(target.isidentifier() for target in s.targets)]
        if not (matching := named or by_class):
            raise OSError(f"its quantization_config says nothing of {layer}")
        keys = [key for key in rest if key.startswith(f"{layer}.weight")]
        own = {key.removeprefix(f"{layer}."): rest.pop(key) for key in keys}
        yield f"{layer}.weight", decode(own, matching[0], matching[0].format or config.format)
