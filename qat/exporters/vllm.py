"""What vLLM computes for a compressed-tensors checkpoint, and so what it can be given."""

import re
from dataclasses import replace
from typing import cast

from torch import nn

from qat.exporters.weights import base_name, rounded_layers
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.layers.experts import QExperts
from qat.qtypes import QType
from qat.structure.families import fused_sets
from qat.structure.sites import tower_modules

# Weights without their scale's type or rule; the inputs that a kernel multiplies them with, the
# usual ones first; and those with which experts may have them. None stands for float inputs.
_Inputs = tuple[str | None, ...]
_INT8, _FP8, _STATIC_FP8 = ("int8sym", "int8:tensor"), "fp8e4m3", "fp8e4m3:tensor"
_SCHEMES: dict[str, tuple[_Inputs, _Inputs]] = {
    r"int8(sym)?": ((*_INT8, None), ("int8sym",)),
    r"int8(sym)?:tensor": (_INT8, ()),
    r"(u?int4|int8(sym)?)g(32|64|128)": ((None,), (None,)),
    r"u?int[2-8](g(32|64|128))?": ((None,), ()),
    _FP8: ((_FP8, _STATIC_FP8, None), (_FP8,)),
    _STATIC_FP8: ((_FP8, _STATIC_FP8, None), (_STATIC_FP8,)),
    "fp8e4m3:128x128": (("fp8e4m3g128:fp32", None), ("fp8e4m3g128:fp32",)),
    "mxfp4": (("mxfp4:rceil", None),) * 2,
    "mxfp8e4m3": (("mxfp8e4m3:rceil", None),) * 2,
    "nvfp4": (("nvfp4", None),) * 2,
}
# It chooses the scales of inputs itself, by these rules.
_SERVED_INPUTS = {
    r"int8(sym)?(:(bf16|fp16))?": "int8sym",
    r"int8(sym)?:tensor(:(bf16|fp16))?": "int8:tensor",
    r"fp8e4m3(:(bf16|fp16))?": _FP8,
    r"fp8e4m3:tensor(:(bf16|fp16))?": _STATIC_FP8,
    r"fp8e4m3g128(:fp16)?": "fp8e4m3g128:fp32",
    r"mxfp4(:(ceil|even))?": "mxfp4:rceil",
    r"mxfp8e4m3(:(ceil|even))?": "mxfp8e4m3:rceil",
}
# Besides q/k/v and gate/up: in latent attention, and in linear attention.
_ALSO_JOINED = (
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def served_inputs(inputs: QType | None) -> QType | None:
    found = (new for old, new in _SERVED_INPUTS.items() if re.fullmatch(old, str(inputs)))
    return inputs and QType(next(found, inputs))


def nearest(spec: LayerSpec) -> LayerSpec:
    """`spec` is one that compressed-tensors can describe."""
    weight, inputs = spec.weight, served_inputs(spec.input)
    if weight is None:
        return LayerSpec()
    if inputs is not None and weight.desc.startswith(("int8", "fp8")):
        # Such a layer keeps its inputs, and gives up its groups.
        weight = weight if any(_inputs_for(weight)) else _ungrouped(weight)
    if not _inputs_for(weight) or (inputs is None and None not in _inputs_for(weight)):
        grouped = weight.format.span == "block" and "int" in weight.desc
        weight = QType(f"{_ungrouped(weight)}g32") if grouped else _ungrouped(weight)
    if inputs is not None and inputs.desc not in (allowed := _inputs_for(weight)):
        inputs = QType(allowed[0]) if allowed[0] else None
    return replace(spec, weight=weight, input=inputs)


def obstacle(layer: QuantizedLayer) -> str | None:
    weight, inputs = layer.spec.weight, layer.spec.input
    if isinstance(layer, QExperts) and weight is not None:
        allowed = _inputs_for(weight, experts=True)
        if (inputs and inputs.desc) not in allowed:
            way_out = f"give them {allowed[0]} inputs" if allowed else "int4g32 would work"
            return (
                f"experts in {LayerSpec(weight, inputs)}, which vLLM has no kernel for; {way_out}"
            )
    elif layer.spec.rotation and layer.bias is not None:
        return "a rotation in a layer with a bias, which vLLM cannot run; leave it out there"
    elif fuses_rotation(layer.spec) and inputs is not None:
        # Blackwell ignores their trained tensor scale, and other GPUs do not round them at all.
        return "rotated nvfp4 inputs, which vLLM scales in its own way; leave the rotation out"
    return None


def fuses_rotation(spec: LayerSpec) -> bool:
    """Whether, on Blackwell, one kernel rotates the layer's inputs and quantizes them."""
    return base_name(spec.weight) == "nvfp4" and 16 <= spec.rotation <= 128


def joined_sets(model: nn.Module) -> list[tuple[str, ...]]:
    """The names of the layers that it runs as one matrix."""
    return fused_sets(model) + [
        tuple(f"{name}.{child}" for child in children)
        for name, module in model.named_modules()
        for children in _ALSO_JOINED
        if all(isinstance(getattr(module, child, None), nn.Module) for child in children)
    ]


def problem(model: nn.Module) -> str | None:
    """Why it cannot run the model as a whole."""
    layers = rounded_layers(model)
    for names in joined_sets(model):
        siblings, listed = [layers.get(name) for name in names], ", ".join(names)
        if len({s and (s.spec.weight, s.spec.input, s.spec.rotation) for s in siblings}) > 1:
            return f"vLLM joins {listed}, so it needs one format for them"
        joined = [layer for layer in siblings if layer is not None]
        if not joined or (weight := joined[0].spec.weight) is None:
            continue
        one_scale = base_name(weight) == "nvfp4" or (
            _plain(weight) == _STATIC_FP8 and joined[0].spec.input is not None
        )
        if one_scale and not all(m.quantizer.peers for m in joined):
            return (
                f"vLLM joins {listed} under one tensor scale, but these have their own; share it "
                "with --export vllm, or with share_scales=True in qat.prepare"
            )
        rows = weight.format.block[0]
        if any(cast(nn.Linear, m).out_features % rows for m in joined[:-1]):
            return f"vLLM joins {listed}, so their outputs must be multiples of {rows} wide"
    rotated = [name for name, layer in layers.items() if layer.spec.rotation]
    head = model.get_output_embeddings()  # type: ignore[operator]
    if on_head := [name for name in rotated if layers[name] is head]:
        return f"vLLM does not rotate the input of {on_head[0]}; leave the rotation out there"
    if rotated and tower_modules(model):
        return "vLLM renames the layers of a multimodal model, and then finds no rotation for them"
    return None


def _plain(weight: QType) -> str:
    """The codes and scales are stored, so what chose them does not matter."""
    return re.sub(":(bf16|fp16|fp32|rceil|ceil|even|4over6)", "", weight.desc)


def _ungrouped(weight: QType) -> QType:
    return QType(re.sub(r"g\d+$", "", base_name(weight)))


def _inputs_for(weight: QType, experts: bool = False) -> _Inputs:
    rows = (row for pattern, row in _SCHEMES.items() if re.fullmatch(pattern, _plain(weight)))
    return next(rows, ((), ()))[experts]
