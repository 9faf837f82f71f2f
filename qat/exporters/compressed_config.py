"""The `quantization_config` of a compressed-tensors checkpoint.

Its targets say which layers a scheme is for. Transformers matches its own names for the layers, and
vLLM those of the checkpoint, so a layer that has two is listed under both.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING, Any

import compressed_tensors
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.transform import TransformArgs, TransformConfig, TransformScheme
from torch import nn

from qat.exporters.as_source import USUAL_PROJECTIONS, SourceNames, carried_tensors
from qat.exporters.compressed_guards import guards
from qat.exporters.compressed_schemes import arguments, scheme_of
from qat.exporters.vllm import has_keys_as_values
from qat.exporters.weights import key_value_quantizers, rounded_layers
from qat.layers.experts import QExperts
from qat.qtypes import QType
from qat.structure.sites import survey

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def quantization_config(model: "PreTrainedModel", names: SourceNames) -> dict[str, Any]:
    """Describe a model's quantization, as plain data for its `config.json`."""
    targets = _targets_by_layer(model, names)
    schemes = _schemes(model, targets)
    settings: dict[str, Any] = QuantizationConfig(
        config_groups={f"group_{number}": scheme for number, scheme in enumerate(schemes)},
        format=_overall_format(schemes),
        quantization_status="compressed",
        kv_cache_scheme=_cache_scheme(model),
        ignore=_ignored(model, names),
    ).model_dump()
    rotations = _rotations(model, targets)
    if rotations:
        settings["transform_config"] = TransformConfig(config_groups=rotations).model_dump()
    return settings | guards(model) | {"version": compressed_tensors.__version__}


def rotation_name(size: int) -> str:
    """Name the transform of a rotation, which also names its matrix in each layer."""
    return f"rotation{size}"


def _targets_by_layer(model: "PreTrainedModel", names: SourceNames) -> dict[str, list[str]]:
    targets = {}
    for name, layer in rounded_layers(model).items():
        targets[name] = _targets(model, name, names)
        if layer is model.get_output_embeddings():  # In vLLM it may stand under a prefix.
            targets[name].append(rf"re:(.*\.)?{re.escape(name.rpartition('.')[2])}$")
        if isinstance(layer, nn.Embedding):  # In vLLM's Llama it has no name.
            targets[name].append("Embedding")
    return targets


def _schemes(model: "PreTrainedModel", targets: dict[str, list[str]]) -> list[QuantizationScheme]:
    """Make a scheme for each pair of formats. If there is only one, it targets every Linear."""
    schemes: dict[tuple[QType, QType | None], QuantizationScheme] = {}
    other_targets = []
    for name, layer in rounded_layers(model).items():
        assert layer.spec.weight is not None
        formats = layer.spec.weight, layer.spec.input
        if formats not in schemes:
            schemes[formats] = scheme_of(layer.spec.weight, layer.spec.input)
        schemes[formats].targets.extend(targets[name])
        if layer is model.get_output_embeddings() or isinstance(layer, nn.Embedding):
            other_targets += targets[name]
    if len(schemes) == 1:
        (scheme,) = schemes.values()
        scheme.targets = ["Linear", *other_targets]  # To vLLM, the head is no Linear either.
    return list(schemes.values())


def _overall_format(schemes: list[QuantizationScheme]) -> str:
    formats: set[str] = {scheme.format for scheme in schemes}
    if not formats:
        return "dense"
    if len(formats) > 1:
        return "mixed-precision"
    return formats.pop()


def _cache_scheme(model: nn.Module) -> QuantizationArgs | None:
    """Describe the quantized keys and values, which have one format in all layers."""
    quantizers = list(key_value_quantizers(model).values())
    if not quantizers:
        return None
    return arguments(quantizers[0].qtype, is_input=True)


def _ignored(model: "PreTrainedModel", names: SourceNames) -> list[str]:
    """List what stays in float and might be taken for a Linear.

    vLLM takes routers, experts and the layers that predict further tokens for Linears too.
    """
    quantized = rounded_layers(model)
    ignored = []
    for site in survey(model):
        if site.name not in quantized and not site.becomes(nn.Embedding):
            ignored += _targets(model, site.name, names)
    for key, tensor in carried_tensors(model, names.origin).items():
        module = key.rpartition(".")[0]
        if tensor.ndim == 3 and module.endswith(".experts"):
            ignored += _expert_targets(module, USUAL_PROJECTIONS)
        elif tensor.ndim > 1:
            ignored.append(module)
    return [target for target in dict.fromkeys(ignored) if target]


def _rotations(model: nn.Module, targets: dict[str, list[str]]) -> dict[str, TransformScheme]:
    """Make a transform for each size of rotation, by its name."""
    targets_by_size = defaultdict(list)
    for name, layer in rounded_layers(model).items():
        if layer.spec.rotation:
            targets_by_size[layer.spec.rotation].extend(targets[name])
    transforms = {}
    for size, rotated in targets_by_size.items():
        locations = [
            TransformArgs(targets=rotated, location="input"),
            TransformArgs(targets=rotated, location="weight_input", inverse=True),
        ]
        # This type has its matrix stored. For "hadamard", vLLM has only a CUDA kernel.
        transforms[rotation_name(size)] = TransformScheme(
            type="random-hadamard", apply=locations, head_dim=size
        )
    return transforms


def _targets(model: nn.Module, name: str, names: SourceNames) -> list[str]:
    """List the names and patterns by which the two runtimes find a module."""
    module = model.get_submodule(name)
    if isinstance(module, QExperts) or QExperts.accepts(module):
        experts = names.experts(name)
        targets = _expert_targets(experts.prefix, chain(*experts.projections.values()))
        if not module.has_gate:  # Under the model's own name, vLLM 0.32 asks for a third one too.
            targets += _expert_targets(name, ())
        return list(dict.fromkeys(targets))
    if not isinstance(module, nn.Linear):
        return list(dict.fromkeys([name, names.module(name)]))
    targets = list(dict.fromkeys([name, names.layer(name)]))
    parent, _, child = name.rpartition(".")
    if child == "k_proj" and has_keys_as_values(model.get_submodule(parent)):
        # vLLM loads it as `v_proj` too, and asks for the scheme of that.
        targets += [target.removesuffix("k_proj") + "v_proj" for target in targets]
    return targets


def _expert_targets(prefix: str, projections: Iterable[str]) -> list[str]:
    # vLLM asks for the first expert under its own prefix, and 0.32 moves only plain names there.
    first_expert = [f"{prefix}.0.{projection}" for projection in projections]
    return [rf"re:{re.escape(prefix)}\.\d+\.", *first_expert]
