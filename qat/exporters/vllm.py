"""What vLLM computes for a compressed-tensors checkpoint, and so what it can be given."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, cast

from torch import nn

from qat.exporters import compressed_rules
from qat.exporters.as_source import SourceNames
from qat.exporters.weights import base_name, forward_spec, rounded_layers, weight_shape
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.layers.experts import QExperts
from qat.qtypes import QType
from qat.storage.saved import origin_of
from qat.structure.families import fused_sets
from qat.structure.sites import tower_modules

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class _Kernels(NamedTuple):
    """The inputs that vLLM multiplies a weight's format with, the usual ones first."""

    linear: tuple[str | None, ...] = ()
    experts: tuple[str | None, ...] = ()


_FLOAT = None
_FP8 = "fp8e4m3"
_STATIC_FP8 = "fp8e4m3:tensor"
_GROUPED_FP8 = "fp8e4m3g128:fp32"
# By the weight's format, without its scale's type or rule. The first pattern that matches counts.
_KERNELS = {
    r"int8(sym)?": _Kernels(("int8sym", "int8:tensor", _FLOAT), ("int8sym", _FLOAT)),
    r"int8(sym)?:tensor": _Kernels(("int8sym", "int8:tensor")),
    "int4g128": _Kernels((_FLOAT, _FP8), (_FLOAT, _FP8)),
    r"(u?int[2-8]|int8sym)g(32|64|128)|u?int4": _Kernels((_FLOAT,), (_FLOAT,)),
    r"u?int[2-8]": _Kernels((_FLOAT,)),
    _FP8: _Kernels((_FP8, _STATIC_FP8, _FLOAT), (_FP8,)),
    _STATIC_FP8: _Kernels((_FP8, _STATIC_FP8, _FLOAT), (_STATIC_FP8,)),
    "fp8e4m3:128x128": _Kernels((_GROUPED_FP8, _FLOAT), (_GROUPED_FP8,)),
    "mxfp4": _Kernels(("mxfp4:rceil", _FLOAT), ("mxfp4:rceil", _FLOAT)),
    "mxfp8e4m3": _Kernels(("mxfp8e4m3:rceil", _FLOAT), ("mxfp8e4m3:rceil", _FLOAT)),
    "nvfp4": _Kernels(("nvfp4", _FLOAT), ("nvfp4", _FLOAT)),
}
# vLLM chooses the scales of inputs itself, by these rules.
_SERVED_INPUTS = {
    r"int8(sym)?(:(bf16|fp16))?": "int8sym",
    r"int8(sym)?:tensor(:(bf16|fp16))?": "int8:tensor",
    r"fp8e4m3(:(bf16|fp16))?": _FP8,
    r"fp8e4m3:tensor(:(bf16|fp16))?": _STATIC_FP8,
    r"fp8e4m3g128(:fp16)?": _GROUPED_FP8,
    r"mxfp4(:(ceil|even))?": "mxfp4:rceil",
    r"mxfp8e4m3(:(ceil|even))?": "mxfp8e4m3:rceil",
}
# Its kernel for embeddings knows no zero points, and no codes that straddle two words.
_EMBEDDINGS = re.compile(r"(int[248]|int8sym)(g\d+)?")
# Only some families give their embedding the checkpoint's scheme.
_WITH_QUANTIZED_EMBEDDING = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
# It reads their experts one by one, although their checkpoints hold stacks.
_WITH_UNSTACKED_EXPERTS = ("gemma4_text",)
# Besides q/k/v and gate/up, it joins these in latent attention and in linear attention.
_ALSO_JOINED = (
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def as_served(spec: LayerSpec) -> LayerSpec:
    """Return the same formats with vLLM's scale rules and scale types."""
    weight = compressed_rules.trained_weight(spec.weight)
    return replace(spec, weight=weight, input=_served_inputs(spec.input))


def nearest(spec: LayerSpec) -> LayerSpec:
    """Return the closest spec that vLLM has a kernel for."""
    described = compressed_rules.nearest(spec)
    if described.weight is None:
        return LayerSpec()
    inputs = _served_inputs(spec.input)
    weight = _nearest_weight(described.weight, has_inputs=inputs is not None)
    allowed = _kernels(weight).linear
    if inputs is not None and inputs.desc not in allowed:
        return LayerSpec(weight, allowed[0], rotation=described.rotation)
    return LayerSpec(weight, inputs, rotation=described.rotation)


def obstacle(model: nn.Module, layer: QuantizedLayer) -> str | None:
    """Say why vLLM cannot run a model's layer, although it has a kernel for a linear one's."""
    if isinstance(layer, nn.Embedding):
        return _embedding_obstacle(model, layer)
    misfit = compressed_rules.layout_obstacle(layer)
    if misfit is not None:
        return misfit
    if isinstance(layer, QExperts):
        return _experts_obstacle(layer)
    if layer.spec.rotation and layer.bias is not None:
        return "a rotation in a layer with a bias, which vLLM cannot run; leave it out there"
    if _is_w4a8(layer.spec) and cast(nn.Linear, layer).out_features % 128:
        return "int4 weights with fp8 inputs, whose outputs must be a multiple of 128 wide"
    return None


def objection(model: "PreTrainedModel") -> str | None:
    """Say why vLLM cannot run the model as a whole."""
    return (
        compressed_rules.layout_objection(model)
        or _unknown_experts(model)
        or _rebuilt_layer(model)
        or _unjoinable_layers(model)
        or _misplaced_rotation(model)
    )


def joined_sets(model: nn.Module) -> list[tuple[str, ...]]:
    """Name the sets of layers that vLLM runs as one matrix."""
    sets = list(fused_sets(model))
    for name, module in model.named_modules():
        for children in _ALSO_JOINED:
            if all(isinstance(getattr(module, child, None), nn.Module) for child in children):
                sets.append(tuple(f"{name}.{child}" for child in children))
        if has_keys_as_values(module):
            sets.append((f"{name}.q_proj", f"{name}.k_proj"))
    return sets


def has_keys_as_values(module: nn.Module) -> bool:
    """Tell whether this is an attention that uses `k_proj` for its values too, as in Gemma 4."""
    has_keys = isinstance(getattr(module, "k_proj", None), nn.Module)
    return has_keys and getattr(module, "v_proj", False) is None


def _served_inputs(inputs: QType | None) -> QType | None:
    for pattern, served in _SERVED_INPUTS.items():
        if re.fullmatch(pattern, str(inputs)):
            return QType(served)
    return inputs


def _nearest_weight(weight: QType, has_inputs: bool) -> QType:
    """Return the closest format that has a kernel, to one that the layout can describe."""
    is_8_bit = weight.desc.startswith(("int8", "fp8"))
    if has_inputs and is_8_bit and not any(_kernels(weight).linear):
        weight = _ungrouped(weight)  # Such a layer keeps its inputs, and gives up its groups.
    allowed = _kernels(weight).linear
    if _FLOAT in allowed or (has_inputs and allowed):
        return weight
    if weight.format.span == "block" and "int" in weight.desc:
        return QType(f"{_ungrouped(weight)}g32")
    return _ungrouped(weight)


def _embedding_obstacle(model: nn.Module, layer: QuantizedLayer) -> str | None:
    weight = layer.spec.weight
    if weight is None:
        return None
    family = getattr(getattr(model, "config", None), "model_type", None)
    if family not in _WITH_QUANTIZED_EMBEDDING:
        return (
            f"a quantized embedding, which it reads only for {', '.join(_WITH_QUANTIZED_EMBEDDING)}"
            "; leave it in float, or export to 'packed'"
        )
    spec = forward_spec(layer.spec)
    if spec != LayerSpec(weight) or not _EMBEDDINGS.fullmatch(_without_scale_options(weight)):
        return f"an embedding in {spec}; int2, int4 or int8 weights alone would work"
    return compressed_rules.width_obstacle(layer, weight_shape(layer, "weight")[1:])


def _experts_obstacle(layer: QExperts) -> str | None:
    weight, inputs = layer.spec.weight, layer.spec.input
    if weight is None:
        return None
    allowed = _kernels(weight).experts
    has_kernel = (inputs is None and _FLOAT in allowed) or str(inputs) in allowed
    if not has_kernel:
        way_out = "int4g32 would work"
        if allowed and allowed[0] is not None:
            way_out = f"give them {allowed[0]} inputs"
        return f"experts in {LayerSpec(weight, inputs)}, which vLLM has no kernel for; {way_out}"
    hidden, intermediate = weight_shape(layer, "down_proj")[1:]
    if _is_w4a8(layer.spec) and (hidden % 256 or intermediate % 256):
        return "int4 experts with fp8 inputs, whose widths must be multiples of 256"
    is_by_row = weight.format.span == "row" and inputs is None
    if is_by_row and hidden % 128:  # Only Marlin runs these.
        return "experts with a scale for each row, in a model whose width is no multiple of 128"
    return None


def _is_w4a8(spec: LayerSpec) -> bool:
    return base_name(spec.weight) == "int4g128" and spec.input is not None


def _unknown_experts(model: "PreTrainedModel") -> str | None:
    stacked = compressed_rules.stacked_experts(model)
    if stacked and model.config.get_text_config().model_type not in _WITH_UNSTACKED_EXPERTS:
        return (
            f"no checkpoint of this family holds the experts of {stacked[0]} one by one; exclude "
            "them, or export to 'packed'"
        )
    return None


def _rebuilt_layer(model: "PreTrainedModel") -> str | None:
    names = SourceNames(model, origin_of(model))
    for name, layer in rounded_layers(model).items():
        if not isinstance(layer, QExperts) and names.is_rebuilt(f"{name}.weight"):
            return f"vLLM expects {name} as the hub has it, which is another matrix; exclude it"
    return None


def _unjoinable_layers(model: nn.Module) -> str | None:
    layers = rounded_layers(model)
    for names in joined_sets(model):
        siblings = [layers[name] for name in names if name in layers]
        if not siblings:
            continue
        joins = f"vLLM joins {', '.join(names)}"
        formats = {(layer.spec.weight, layer.spec.input, layer.spec.rotation) for layer in siblings}
        if len(siblings) < len(names) or len(formats) > 1:
            return f"{joins}, so it needs one format for them"
        weight, inputs, _ = formats.pop()
        assert weight is not None
        is_shared = all(layer.quantizer.peers for layer in siblings)
        if _reads_one_tensor_scale(weight, inputs) and not is_shared:
            return (
                f"{joins} under one tensor scale, but these have their own; share it with "
                "--export vllm, or with share_scales=True in qat.prepare"
            )
        block_rows = weight.format.block[0]
        if any(cast(nn.Linear, layer).out_features % block_rows for layer in siblings[:-1]):
            return f"{joins}, so their outputs must be multiples of {block_rows} wide"
    return None


def _reads_one_tensor_scale(weight: QType, inputs: QType | None) -> bool:
    """Tell whether vLLM has only one tensor scale for a joined layer of these formats."""
    if base_name(weight) == "nvfp4":
        return True
    return _without_scale_options(weight) == _STATIC_FP8 and inputs is not None


def _misplaced_rotation(model: "PreTrainedModel") -> str | None:
    rotated = {name: m for name, m in rounded_layers(model).items() if m.spec.rotation}
    for name, layer in rotated.items():
        if layer is model.get_output_embeddings():
            return f"vLLM does not rotate the input of {name}; leave the rotation out there"
    if rotated and tower_modules(model):
        return "vLLM renames the layers of a multimodal model, and then finds no rotation for them"
    return None


def _kernels(weight: QType) -> _Kernels:
    for pattern, kernels in _KERNELS.items():
        if re.fullmatch(pattern, _without_scale_options(weight)):
            return kernels
    return _Kernels()


def _without_scale_options(weight: QType) -> str:
    """Drop the options that chose a weight's scales. Once those are stored, they do not matter."""
    return re.sub(":(bf16|fp16|fp32|rceil|ceil|even|4over6|pos)", "", weight.desc)


def _ungrouped(weight: QType) -> QType:
    return QType(re.sub(r"g\d+$", "", base_name(weight)))
