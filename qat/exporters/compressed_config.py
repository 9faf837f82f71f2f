"""The `quantization_config` of a compressed-tensors checkpoint.

Transformers matches its own names for the layers, and vLLM those of the checkpoint, so a layer
that has two is listed under both.
"""

import re
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import compressed_tensors
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from compressed_tensors.transform import TransformArgs, TransformConfig, TransformScheme
from torch import nn

from qat.exporters.as_source import Names
from qat.exporters.compressed_schemes import arguments, scheme_of
from qat.exporters.weights import key_value_quantizers, rounded_layers
from qat.layers.experts import QExperts
from qat.qtypes import QType
from qat.structure.sites import survey

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def quantization_config(model: "PreTrainedModel", names: Names) -> dict[str, Any]:
    layers, head = rounded_layers(model), model.get_output_embeddings()
    schemes: dict[tuple[QType, QType | None], QuantizationScheme] = {}
    rotations, heads = defaultdict[int, list[str]](list), []
    for name, layer in layers.items():
        weight, inputs = layer.spec.weight, layer.spec.input
        assert weight is not None
        targets = _targets(name, layer, names)
        if layer is head:  # to vLLM it is no Linear, and it may stand under a prefix
            heads = targets = [*targets, rf"re:(.*\.)?{re.escape(name.rpartition('.')[2])}$"]
        if (weight, inputs) not in schemes:
            schemes[weight, inputs] = scheme_of(weight, inputs)
        schemes[weight, inputs].targets.extend(targets)
        if layer.spec.rotation:
            rotations[layer.spec.rotation] += targets
    if len(schemes) == 1:
        next(iter(schemes.values())).targets = ["Linear", *heads]

    # vLLM takes routers, experts and the layers that predict further tokens for Linears too.
    sites = [s for s in survey(model) if s.name not in layers and not s.becomes(nn.Embedding)]
    ignored = [target for site in sites for target in _targets(site.name, site.module, names)]
    ignored += [k.rpartition(".")[0] for k, t in names.origin.unused.items() if t.ndim > 1]
    formats = {scheme.format for scheme in schemes.values()} or {"dense"}
    cached = next(iter(key_value_quantizers(model).values()), None)
    settings: dict[str, Any] = QuantizationConfig(
        config_groups={f"group_{i}": scheme for i, scheme in enumerate(schemes.values())},
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
        kv_cache_scheme=cached and arguments(cached.qtype, True),
        ignore=list(dict.fromkeys(filter(None, ignored))),
    ).model_dump()
    if rotations:
        groups = {rotation_name(size): _rotation(size, found) for size, found in rotations.items()}
        settings["transform_config"] = TransformConfig(config_groups=groups).model_dump()
    return settings | {"version": compressed_tensors.__version__}


def rotation_name(size: int) -> str:
    return f"rotation{size}"


def _rotation(size: int, targets: list[str]) -> TransformScheme:
    """Of the type whose matrix is stored: for "hadamard", vLLM has only a CUDA kernel."""
    places = [
        TransformArgs(targets=targets, location="input"),
        TransformArgs(targets=targets, location="weight_input", inverse=True),
    ]
    return TransformScheme(type="random-hadamard", apply=places, head_dim=size)


def _targets(name: str, module: nn.Module, names: Names) -> list[str]:
    if not (isinstance(module, QExperts) or QExperts.accepts(module)):
        stored = names.layer(name) if isinstance(module, nn.Linear) else names.module(name)
        return list(dict.fromkeys((name, stored)))
    place, parts = names.experts(name) or (
        names.module(name),
        ("gate_proj", "up_proj", "down_proj"),
    )
    # vLLM asks for the first expert under a prefix of its own, to which it moves plain names only.
    return [rf"re:{re.escape(place)}\.\d+\.", *(f"{place}.0.{part}" for part in parts)]
