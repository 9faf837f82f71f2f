"""A model's quantization as plain data, and converting a float model to match it."""

from typing import TYPE_CHECKING, Any, cast

from torch import nn

from qat.conversion.modes import quantized_layers, quantizers
from qat.conversion.prepare import share_weight_scale, swap
from qat.layers import LayerSpec, QLinear, QSLinear, SLinear
from qat.layers.keyvalue import quantize_keys_and_values
from qat.qtypes import QType
from qat.qtypes.custom import register_all
from qat.qtypes.descriptor import definitions
from qat.structure.sites import attention_modules, survey

if TYPE_CHECKING:
    from transformers import PreTrainedModel


_LINEAR_CLASSES = {cls.__name__: cls for cls in (QLinear, QSLinear, SLinear)}


def describe(model: nn.Module) -> dict[str, Any]:
    """Everything about a model's quantization that its tensors do not say."""
    layers = quantized_layers(model)
    names = {layer: name for name, layer in layers.items()}
    groups = {tuple(names[peer] for peer in q.peers) for q in quantizers(model) if q.peers}
    # A user's own subclass cannot be found again, but code that came with a model can.
    homes = ("transformers.", "transformers_modules.")
    library = next((c for c in type(model).__mro__ if c.__module__.startswith(homes)), None)
    remote = library and library.__module__.startswith(homes[1])
    attending = {n: getattr(m, "kv_quantizer", None) for n, m in attention_modules(model).items()}
    kv = {name: quantizer.qtype for name, quantizer in attending.items() if quantizer}
    used = [qtype for layer in layers.values() for qtype in layer.spec.qtypes]
    return {
        "formats": definitions([*used, *kv.values()]),
        "class": library and library.__name__,
        "remote_code": _reference(model, library) if library and remote else None,
        "attention": library and cast("PreTrainedModel", model).config._attn_implementation,
        "layers": {
            name: {
                "class": type(layer).__name__,
                "spec": layer.spec.to_dict(),
                "follows": sorted(layer.follows),
                "history": next(iter(layer.quantizers().values())).history,
            }
            for name, layer in layers.items()
        },
        "shared_scales": sorted(groups),
        "keys_and_values": {name: qtype.desc for name, qtype in kv.items()},
    }


def _reference(model: "PreTrainedModel", cls: type) -> str:
    """As the config's `auto_map` names it, which may be in another repository."""
    own = f"{cls.__module__.rpartition('.')[2]}.{cls.__name__}"
    known = getattr(model.config, "auto_map", {}).values()
    return next((name for name in known if str(name).rpartition("--")[2] == own), own)


def restore(model: nn.Module, description: dict[str, Any]) -> None:
    """Convert a float model as `describe` recorded."""
    register_all(description.get("formats", {}))
    sites, layers = survey(model), description["layers"]
    if missing := layers.keys() - {site.name for site in sites if site.target is not None}:
        raise ValueError(f"the saved layer {min(missing)!r} is not in this model")
    for kind in {layer["class"] for layer in layers.values()}:
        specs = {n: LayerSpec.from_dict(v["spec"]) for n, v in layers.items() if v["class"] == kind}
        swap(model, survey(model), specs, _LINEAR_CLASSES.get(kind))
    for name, layer in quantized_layers(model).items():
        layer.follows = frozenset(layers[name]["follows"])
    for names in description["shared_scales"]:
        share_weight_scale(model, names)
    for name, desc in description["keys_and_values"].items():
        quantize_keys_and_values(model.get_submodule(name), QType(desc))


def restore_history(model: nn.Module, description: dict[str, Any]) -> None:
    """Call this once the weights are loaded, which makes a layer forget its history."""
    for name, layer in quantized_layers(model).items():
        for quantizer in layer.quantizers().values():
            quantizer.history = tuple(description["layers"][name].get("history", ()))
