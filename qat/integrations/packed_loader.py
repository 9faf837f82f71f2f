"""The quantizer through which `from_pretrained` opens a packed export."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers.quantizers.auto import (
    HfQuantizer,
    QuantizationConfigMixin,
    register_quantization_config,
    register_quantizer,
)

from qat.conversion.manifest import restore
from qat.storage import packed
from qat.storage.skeleton import outline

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
        self.path = Path(kwargs["checkpoint_files"][0])
        self.manifest = packed.read_manifest(self.path)
        for key in self.manifest["packed"]:
            owner, _, name = key.rpartition(".")
            empty = torch.nn.Parameter(torch.empty(0), requires_grad=False)
            setattr(model.get_submodule(owner), name, empty)
        ours = [r"quantizer\.", *(name for name, _ in model.named_buffers())]
        # Where transformers has a model list the keys that it need not warn of.
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *ours,
        }

    def _process_model_after_weight_loading(self, model: "PreTrainedModel", **__: object) -> None:
        devices, dtype = {p.device for p in model.parameters()}, model.dtype
        if len(devices) > 1:
            raise ValueError("a packed checkpoint loads onto one device; drop device_map")
        for key, entry in self.manifest["packed"].items():
            owner, _, name = key.rpartition(".")
            outline(model.get_submodule(owner), name, entry["shape"])
        restore(model, self.manifest)
        packed.fill(model, self.path, self.manifest)
        for parameter in model.parameters():
            wanted = dtype if parameter.is_floating_point() else None
            parameter.data = parameter.data.to(dtype=wanted)
        model.to(devices.pop())
