"""The quantizer through which `from_pretrained` opens a packed export."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate import dispatch_model
from accelerate.hooks import remove_hook_from_module
from torch import nn
from transformers.quantizers.auto import (
    HfQuantizer,
    QuantizationConfigMixin,
    register_quantization_config,
    register_quantizer,
)

from qat.conversion.manifest import restore
from qat.conversion.modes import quantized_layers
from qat.layers.packed import is_packed
from qat.qtypes import QType
from qat.storage import packed
from qat.storage.skeleton import outline
from qat.structure.stacks import blocks_or_none

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@register_quantization_config("qat")
class PackedConfig(QuantizationConfigMixin):
    def __init__(self, version: int = 1, **_: object) -> None:
        self.quant_method, self.version = "qat", version


@register_quantizer("qat")
class PackedLoader(HfQuantizer):
    requires_calibration = True
    is_trainable = False

    def is_serializable(self, *_: object, **__: object) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: "PreTrainedModel", **kwargs: Any) -> None:
        self.folder = Path(kwargs["checkpoint_files"][0]).parent
        self.manifest = packed.read_manifest(self.folder)
        for key, entry in self.manifest["packed"].items():
            path, _, name = key.rpartition(".")
            owner = model.get_submodule(path)
            setattr(owner, name, nn.Parameter(torch.empty(0), requires_grad=False))
            # An automatic device map must leave room for the codes, which are loaded afterwards.
            bits = QType(self.manifest["layers"][path]["spec"]["weight"]).bits
            room = torch.empty(int(math.prod(entry["shape"]) * bits / 8), dtype=torch.uint8)
            owner.register_buffer(f"{name}_room", room, persistent=False)
        ours = [r"quantizer\.", *(n for n, _ in model.named_buffers() if not n.endswith("_room"))]
        ours += map(re.escape, self.manifest.get("origin", {}).get("unused", ()))
        # Where transformers has a model list the keys that it need not warn of.
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *ours,
        }

    def _process_model_after_weight_loading(self, model: "PreTrainedModel", **__: object) -> None:
        places = getattr(model, "hf_device_map", None) or {"": model.device}
        dtype = model.dtype
        remove_hook_from_module(model, recurse=True)  # they belong to the layers that are replaced
        for module in model.modules():  # each hook leaves the original behind, bound to its layer
            vars(module).pop("forward", None)
        for key, entry in self.manifest["packed"].items():
            path, _, name = key.rpartition(".")
            delattr(model.get_submodule(path), f"{name}_room")
            outline(model.get_submodule(path), name, entry["shape"])
        restore(model, self.manifest)
        packed.fill(
            model, self.folder, self.manifest, mapped=set(map(str, places.values())) != {"cpu"}
        )
        for parameter in model.parameters():
            wanted = dtype if parameter.is_floating_point() else None
            parameter.data = parameter.data.to(dtype=wanted)
        # What was meant for the disk stays mapped from the checkpoint's own files.
        dispatch(model, {k: "cpu" if place == "disk" else place for k, place in places.items()})


def dispatch(model: "PreTrainedModel", places: dict[str, Any], **options: Any) -> None:
    """Codes are buffers of modules that are never called, so an offloaded block moves whole."""
    if len(set(places.values())) == 1 and "disk" not in places.values():
        model.to(next(iter(places.values())))
        return
    inside = {module for block in blocks_or_none(model) for module in block.modules()}
    for name, layer in quantized_layers(model).items():
        place = next((p for k, p in places.items() if f"{name}.".startswith(f"{k}.")), None)
        if layer not in inside and place in ("cpu", "disk") and is_packed(layer):
            raise ValueError(f"{name} is packed, and cannot be offloaded; give it a device")
    dispatch_model(
        model,
        places,
        offload_buffers=True,
        preload_module_classes=list({type(block).__name__ for block in blocks_or_none(model)}),
        skip_keys=model._skip_keys_device_placement,  # as `from_pretrained` passes them
        **options,
    )
