"""The manifest: what a model's tensors do not say about its quantization, as plain data.

Each of our stored formats holds these entries, so their names are fixed.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, cast

from torch import nn

from qat.conversion.modes import quantized_layers, quantizers
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.qtypes.descriptor import definitions
from qat.structure.sites import attention_modules

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_LIBRARY_PACKAGE = "transformers."
_REMOTE_CODE_PACKAGE = "transformers_modules."

# "class" is a keyword, so these two cannot be written as class statements.
LayerRecord = TypedDict(
    "LayerRecord",
    {
        "class": str,  # the name of the quantized layer's class
        "spec": dict[str, Any],  # its `LayerSpec`
        "follows": list[str],  # the operands that take their format from another operand
        "history": NotRequired[Sequence[str]],  # the stages that have been applied to it
    },
)
Manifest = TypedDict(
    "Manifest",
    {
        "formats": dict[str, Any],  # the definitions of the user's own number formats
        "class": str | None,  # the name of the transformers class that builds the model
        "remote_code": str | None,  # "module.Class", if that class came with the checkpoint
        "attention": str | None,  # transformers' attention implementation
        "layers": dict[str, LayerRecord],
        "shared_scales": Sequence[Sequence[str]],  # groups of layers with one weight tensor scale
        "keys_and_values": dict[str, str],  # the format of each attention module's cache
        "kv_windows": NotRequired[dict[str, int]],  # the float window of those that have one
    },
)


def describe(model: nn.Module) -> Manifest:
    """Return the manifest from which `restore` converts a float model to be like this one."""
    layers = quantized_layers(model)
    kv_specs = key_value_specs(model)
    specs = [*(layer.spec for layer in layers.values()), *kv_specs.values()]
    manifest: Manifest = {
        "formats": definitions(qtype for spec in specs for qtype in spec.qtypes),
        "class": None,
        "remote_code": None,
        "attention": None,
        "layers": {name: _layer_record(layer) for name, layer in layers.items()},
        "shared_scales": _shared_scale_groups(model, layers),
        "keys_and_values": {name: str(spec.kv) for name, spec in kv_specs.items()},
        "kv_windows": {name: spec.kv_window for name, spec in kv_specs.items() if spec.kv_window},
    }
    model_class = _importable_class(model)
    if model_class is not None:
        pretrained = cast("PreTrainedModel", model)
        manifest["class"] = model_class.__name__
        manifest["attention"] = pretrained.config._attn_implementation
        if model_class.__module__.startswith(_REMOTE_CODE_PACKAGE):
            manifest["remote_code"] = _auto_map_reference(pretrained, model_class)
    return manifest


def key_value_specs(model: nn.Module) -> dict[str, LayerSpec]:
    """Return the format and the window of each attention module that quantizes its cache."""
    specs = {}
    for name, module in attention_modules(model).items():
        quantizer = getattr(module, "kv_quantizer", None)
        if quantizer is not None:
            specs[name] = LayerSpec(kv=quantizer.qtype, kv_window=quantizer.window)
    return specs


def _layer_record(layer: QuantizedLayer) -> LayerRecord:
    first_quantizer = next(iter(layer.quantizers().values()))
    return {
        "class": type(layer).__name__,
        "spec": layer.spec.to_dict(),
        "follows": sorted(layer.follows),
        "history": first_quantizer.history,
    }


def _shared_scale_groups(
    model: nn.Module, layers: dict[str, QuantizedLayer]
) -> list[tuple[str, ...]]:
    names = {layer: name for name, layer in layers.items()}
    groups = set()
    for quantizer in quantizers(model):
        if quantizer.peers:
            groups.add(tuple(names[peer] for peer in quantizer.peers))
    return sorted(groups)


def _importable_class(model: nn.Module) -> type | None:
    """Return the model's nearest class that is in transformers or came with a checkpoint.

    A user's own subclass is passed over, since another process could not find it again.
    """
    for cls in type(model).__mro__:
        if cls.__module__.startswith((_LIBRARY_PACKAGE, _REMOTE_CODE_PACKAGE)):
            return cls
    return None


def _auto_map_reference(model: "PreTrainedModel", cls: type) -> str:
    """Return the class's name in the config's `auto_map`, which may name another repository."""
    local_reference = f"{cls.__module__.rpartition('.')[2]}.{cls.__name__}"
    for reference in getattr(model.config, "auto_map", {}).values():
        if str(reference).rpartition("--")[2] == local_reference:
            return str(reference)
    return local_reference
