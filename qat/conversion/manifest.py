"""Converts a float model to match a manifest, which `describe` makes from a converted one."""

from torch import nn

from qat.conversion.description import Manifest, describe
from qat.conversion.modes import quantized_layers
from qat.conversion.swapping import share_weight_scale, swap
from qat.layers import LayerSpec, QLinear, QSLinear, SLinear
from qat.layers.keyvalue import quantize_keys_and_values
from qat.qtypes import QType
from qat.qtypes.custom import register_all
from qat.structure.sites import survey

__all__ = ["Manifest", "describe", "restore", "restore_history"]

_LINEAR_CLASSES = {cls.__name__: cls for cls in (QLinear, QSLinear, SLinear)}


def restore(model: nn.Module, manifest: Manifest) -> None:
    """Convert a float model as `describe` recorded. No weight is read or changed."""
    register_all(manifest.get("formats", {}))
    records = manifest["layers"]
    convertible = {site.name for site in survey(model) if site.target is not None}
    missing = records.keys() - convertible
    if missing:
        raise ValueError(f"the saved layer {min(missing)!r} is not in this model")

    specs_by_class: dict[str, dict[str, LayerSpec]] = {}
    for name, record in records.items():
        specs_by_class.setdefault(record["class"], {})[name] = LayerSpec.from_dict(record["spec"])
    for class_name, specs in specs_by_class.items():
        swap(model, specs, _LINEAR_CLASSES.get(class_name))

    for name, layer in quantized_layers(model).items():
        layer.follows = frozenset(records[name]["follows"])
    for names in manifest["shared_scales"]:
        share_weight_scale(model, names)
    for name, descriptor in manifest["keys_and_values"].items():
        window = manifest.get("kv_windows", {}).get(name, 0)
        quantize_keys_and_values(model.get_submodule(name), QType(descriptor), window)


def restore_history(model: nn.Module, manifest: Manifest) -> None:
    """Tell each layer which stages have been applied to it.

    Call this after the weights are loaded, since loading makes a layer forget its history.
    """
    for name, layer in quantized_layers(model).items():
        history = tuple(manifest["layers"][name].get("history", ()))
        for quantizer in layer.quantizers().values():
            quantizer.history = history
