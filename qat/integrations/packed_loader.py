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
from qat.integrations.loading import expect_keys
from qat.layers.packed import is_packed
from qat.qtypes import QType
from qat.storage import packed
from qat.storage.skeleton import outline
from qat.structure.stacks import blocks_or_none

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PLACEHOLDER_SUFFIX = "_room"


@register_quantization_config("qat")
class PackedConfig(QuantizationConfigMixin):
    """The `quantization_config` of a packed export. The manifest is in its weight files."""

    def __init__(self, version: int = 1, **_: object) -> None:
        self.quant_method = "qat"
        self.version = version


@register_quantizer("qat")
class PackedLoader(HfQuantizer):
    """Lets transformers load the float tensors, then converts the layers and gives them codes."""

    requires_calibration = True  # so that transformers never applies it to a float checkpoint
    is_trainable = False

    def is_serializable(self, *_: object, **__: object) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: "PreTrainedModel", **kwargs: Any) -> None:
        self.folder = Path(kwargs["checkpoint_files"][0]).parent
        self.manifest = packed.read_manifest(self.folder)
        # The export also holds codes and scales, buffers that are no state, and unused tensors.
        expect_keys(model, [r"quantizer\."])
        expect_keys(model, [name for name, _ in model.named_buffers()])
        expect_keys(model, map(re.escape, packed.unused_names(self.manifest)))
        self._add_placeholders(model)

    def _process_model_after_weight_loading(self, model: "PreTrainedModel", **__: object) -> None:
        device_map = getattr(model, "hf_device_map", None) or {"": model.device}
        dtype = model.dtype
        _remove_dispatch_hooks(model)
        self._remove_placeholders(model)
        restore(model, self.manifest)
        is_all_on_cpu = all(str(device) == "cpu" for device in device_map.values())
        packed.fill(model, self.folder, self.manifest, mapped=not is_all_on_cpu)
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)

        # What was meant for the disk stays mapped from the checkpoint's own files.
        on_disk = [name for name, device in device_map.items() if device == "disk"]
        dispatch(model, device_map | dict.fromkeys(on_disk, "cpu"))

    def _add_placeholders(self, model: nn.Module) -> None:
        """Make each packed weight empty, as it is in the file, and add a buffer of its codes' size.

        An automatic device map then leaves room for the codes, which are loaded afterwards.
        """
        for key, entry in self.manifest["packed"].items():
            layer_name, _, name = key.rpartition(".")
            layer = model.get_submodule(layer_name)
            setattr(layer, name, nn.Parameter(torch.empty(0), requires_grad=False))
            bits = QType(self.manifest["layers"][layer_name]["spec"]["weight"]).bits
            placeholder = torch.empty(int(math.prod(entry["shape"]) * bits / 8), dtype=torch.uint8)
            layer.register_buffer(name + _PLACEHOLDER_SUFFIX, placeholder, persistent=False)

    def _remove_placeholders(self, model: nn.Module) -> None:
        """Give each packed weight its shape back, on the meta device, for its layer to convert."""
        for key, entry in self.manifest["packed"].items():
            layer_name, _, name = key.rpartition(".")
            layer = model.get_submodule(layer_name)
            delattr(layer, name + _PLACEHOLDER_SUFFIX)
            outline(layer, name, entry["shape"])


def dispatch(model: "PreTrainedModel", device_map: dict[str, Any], **options: Any) -> None:
    """Place a packed model by `device_map`. `options` go to Accelerate's `dispatch_model`.

    Codes are buffers of modules that are never called, so Accelerate cannot fetch them layer by
    layer. An offloaded block therefore moves whole, and a packed layer outside one is refused.
    """
    devices = set(device_map.values())
    if len(devices) == 1 and "disk" not in devices:
        model.to(devices.pop())
        return
    blocks = blocks_or_none(model)
    in_blocks = {module for block in blocks for module in block.modules()}
    for name, layer in quantized_layers(model).items():
        is_offloaded = _device_for(name, device_map) in ("cpu", "disk")
        if is_offloaded and layer not in in_blocks and is_packed(layer):
            raise ValueError(f"{name} is packed, and cannot be offloaded; give it a device")
    dispatch_model(
        model,
        device_map,
        offload_buffers=True,
        preload_module_classes=list({type(block).__name__ for block in blocks}),
        skip_keys=model._skip_keys_device_placement,  # as `from_pretrained` passes them
        **options,
    )


def _device_for(name: str, device_map: dict[str, Any]) -> Any:
    """Return the device of the first entry that is this module or contains it, if there is one."""
    for prefix, device in device_map.items():
        if f"{name}.".startswith(f"{prefix}."):
            return device
    return None


def _remove_dispatch_hooks(model: nn.Module) -> None:
    """Remove Accelerate's hooks, which belong to the layers that are about to be replaced."""
    remove_hook_from_module(model, recurse=True)
    for module in model.modules():  # each hook leaves the original behind, bound to its layer
        vars(module).pop("forward", None)
