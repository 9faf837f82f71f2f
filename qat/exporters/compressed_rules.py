"""What the compressed-tensors layout can describe, and what stock transformers computes from it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import nn

from qat.exporters import negative_scales
from qat.exporters.as_source import SourceNames
from qat.exporters.weights import base_name, key_value_quantizers, rounded_layers, weight_shape
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.layers.experts import QExperts
from qat.qtypes import QType
from qat.storage.origin import Origin
from qat.structure.families import fused_sets
from qat.structure.sites import attention_modules, tower_modules

if TYPE_CHECKING:
    from transformers import PreTrainedModel

KV_FORMATS = ("fp8e4m3:tensor", "fp8e4m3:tensor:bf16")
# A weight's codes and scales are stored, so the rule that chose them does not matter.
_WEIGHTS = re.compile(
    r"(u?int[2-8]|int8sym|fp8e4m3)(g\d+|:tensor)?(:(bf16|fp16|fp32))?(:pos)?"
    r"|fp8e4m3:128x128(:bf16)?|(mxfp4|mxfp8e4m3)(:(rceil|ceil|even))?|nvfp4(:4over6)?"
)
# transformers computes the scales of inputs, by these rules.
_SERVED_INPUTS = {"mxfp4": "mxfp4:even", "mxfp8e4m3": "mxfp8e4m3:rceil"}
_INPUTS = re.compile(r"(int[48]|fp8e4m3)(g\d+|:tensor)?(:bf16)?|mxfp4:even|mxfp8e4m3:rceil|nvfp4")
# It decodes experts as it loads them, from no more than codes and one level of scales.
_EXPERTS = re.compile(r"(int[2-8](sym)?(g\d+|:tensor)?|fp8e4m3(:tensor)?)(:..\d\d)?(:pos)?|mxfp4.*")


def served_weight(weight: QType | None) -> QType | None:
    """Return the format with its free scales in bf16, which is how both runtimes hold them."""
    if weight is None or not weight.format.rule.is_free:
        return weight
    return QType(re.sub(":(fp32|fp16|bf16)", "", weight.desc) + ":bf16")


def trained_weight(weight: QType | None) -> QType | None:
    """Return the format to train in: the served one, with positive scales where those matter."""
    served = served_weight(weight)
    if served is None or served.format.positive_scales:
        return served
    if negative_scales.AT_RISK.fullmatch(base_name(served)) and served.format.rule.is_free:
        return QType(f"{served}:pos")
    return served


def as_served(spec: LayerSpec) -> LayerSpec:
    """Return the same formats with transformers' scale rules and scale types."""
    inputs = spec.input
    if inputs is not None and inputs.desc in _SERVED_INPUTS:
        inputs = QType(_SERVED_INPUTS[inputs.desc])
    return replace(spec, weight=trained_weight(spec.weight), input=inputs)


def nearest(spec: LayerSpec) -> LayerSpec:
    """Return the closest spec that the layout describes, and that transformers multiplies."""
    weight = None
    if spec.weight is not None:
        weight = QType(next(filter(_WEIGHTS.fullmatch, _candidates(spec.weight))))
    if spec.input is None:
        if weight is None:
            return LayerSpec()
        return LayerSpec(weight, rotation=spec.rotation)

    inputs = _nearest_inputs(spec.input)
    if weight is not None and _are_of_one_kind(weight, inputs):
        return LayerSpec(weight, inputs, rotation=spec.rotation)
    if weight is None:  # The layout has no place for quantized inputs alone.
        weight = QType(base_name(inputs))
    inputs = _nearest_inputs(QType(base_name(weight)))
    if not _are_of_one_kind(weight, inputs):
        inputs = QType("int8")
    return LayerSpec(weight, inputs, rotation=spec.rotation)


def obstacle(layer: QuantizedLayer) -> str | None:
    """Say why transformers cannot run a layer, although the layout has its formats."""
    spec = layer.spec
    if spec.rotation:
        return "a rotation, which transformers would skip; export to 'vllm', which runs it"
    if isinstance(layer, QExperts) and spec.weight is not None:
        is_read = spec.input is None and _EXPERTS.fullmatch(spec.weight.desc)
        if not is_read:
            formats = LayerSpec(spec.weight, spec.input)
            way_out = "export to 'vllm', or give them int4g32 weights alone"
            return f"experts in {formats}, which transformers misreads; {way_out}"
    return layout_obstacle(layer)


def objection(model: "PreTrainedModel") -> str | None:
    """Say why transformers cannot run the model as a whole."""
    return (
        layout_objection(model)
        or _unknown_experts(model)
        or _mixed_experts(model)
        or _unshared_tensor_scales(model)
    )


def is_misread(model: "PreTrainedModel") -> bool:
    """Tell whether transformers would load the model's export with other weights than it has."""
    for layer in rounded_layers(model).values():
        spec = layer.spec
        if spec.rotation and not isinstance(layer, nn.Embedding):
            return True
        if not isinstance(layer, QExperts):
            continue
        # With int8 inputs, the codes are not packed, and it finds none.
        if not _EXPERTS.fullmatch(str(spec.weight)) or str(spec.input).startswith("int8"):
            return True
    return bool(_unknown_experts(model) or _mixed_experts(model))


def stacked_experts(model: "PreTrainedModel") -> list[str]:
    """Name the quantized experts that transformers reads only as stacks, and not one by one."""
    names = SourceNames(model, Origin())
    layers = rounded_layers(model)
    experts = [name for name, layer in layers.items() if isinstance(layer, QExperts)]
    return [name for name in experts if names.known_experts(name) is None]


def layout_obstacle(layer: QuantizedLayer) -> str | None:
    """Say why the layout has no place for a layer, whichever runtime reads it."""
    way_out = "leave it in float, or export to 'packed'"
    if isinstance(layer, QExperts):
        if layer.spec.weight is None:
            return None
        is_interleaved = not getattr(layer, "is_concatenated", True)
        if layer.has_bias or layer.is_transposed or is_interleaved:
            return f"a stack of experts that are not plain projections each; {way_out}"
        widths = weight_shape(layer, "down_proj")[1:]
    elif isinstance(layer, nn.Linear):
        widths = (layer.in_features,)
    else:
        return f"a {type(layer).__name__}; {way_out}"
    return width_obstacle(layer, widths)


def width_obstacle(layer: QuantizedLayer, widths: Sequence[int]) -> str | None:
    """Say which of the widths of a layer's matrices its blocks do not divide."""
    for qtype in filter(None, (layer.spec.weight, layer.spec.input)):
        block = qtype.format.block[1]
        for width in widths:
            if width % block:
                return (
                    f"a width of {width} in blocks of {block}; exclude it, or use a smaller group"
                )
    return None


def layout_objection(model: "PreTrainedModel") -> str | None:
    """Say why the layout cannot describe the model as a whole, whichever runtime reads it."""
    if not hasattr(type(model), "base_model_prefix"):
        return "compressed-tensors is for transformers models; export to 'packed'"
    cached = key_value_quantizers(model)
    if not cached:
        return None
    towers = tower_modules(model)
    for name, attention in attention_modules(model).items():
        if name not in cached and attention not in towers:
            return f"the cache has one format for all layers, but {name} has no `kv`"
        if hasattr(attention, "kv_b_proj"):  # This is latent attention.
            return f"servers cache other tensors than {name} does; leave out `kv`"
    return None


def _unknown_experts(model: "PreTrainedModel") -> str | None:
    stacked = stacked_experts(model)
    if stacked:
        return (
            f"transformers does not read the experts of {stacked[0]} one by one; exclude them, or "
            "export to 'vllm' or 'packed'"
        )
    return None


def _mixed_experts(model: nn.Module) -> str | None:
    layers = rounded_layers(model).values()
    if len({layer.spec.weight for layer in layers if isinstance(layer, QExperts)}) > 1:
        return "transformers reads all experts in one format; give them one, or export to 'vllm'"
    return None


def _unshared_tensor_scales(model: nn.Module) -> str | None:
    layers = rounded_layers(model)
    for names in fused_sets(model):
        siblings = [layers[name] for name in names if name in layers]
        scaled = [layer for layer in siblings if "nvfp4" in str(layer.spec.weight)]
        if len(scaled) > 1 and not all(layer.quantizer.peers for layer in scaled):
            return (
                f"servers join {', '.join(names)} under one tensor scale, but these have their "
                "own; convert the model with qat.prepare and share_scales=True"
            )
    return None


def _candidates(qtype: QType) -> list[str]:
    """List descriptors from the closest to the farthest. The layout always has the last one."""
    fallback = "nvfp4" if qtype.bits < 5 else "mxfp8e4m3"
    return [qtype.desc, qtype.desc.removesuffix(":sr"), base_name(qtype), fallback]


def _nearest_inputs(qtype: QType) -> QType:
    served = [_SERVED_INPUTS.get(desc, desc) for desc in _candidates(qtype)]
    return QType(next(filter(_INPUTS.fullmatch, served)))


def _are_of_one_kind(weight: QType, inputs: QType) -> bool:
    """Tell whether the library multiplies these two together: both integers, both FP8 and so on."""
    return _kind(weight) == _kind(inputs)


def _kind(qtype: QType) -> str:
    """Return a format's name without its group, and for integers without their sign and width."""
    return re.sub(r"^u|(?<=int)\d.*|g\d+$", "", base_name(qtype))
