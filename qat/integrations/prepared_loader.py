"""The quantizer through which `from_pretrained` opens what a prepared model has saved."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers.quantizers.auto import (
    HfQuantizer,
    QuantizationConfigMixin,
    register_quantization_config,
    register_quantizer,
)

from qat.conversion.manifest import restore
from qat.conversion.save_pretrained import FORMAT, VERSION
from qat.storage.adapter_base import base_id
from qat.storage.prepared import RANGES, fill_ranges
from qat.utils.files import check_version
from qat.utils.tensors import read_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@register_quantization_config(FORMAT)
class PreparedConfig(QuantizationConfigMixin):
    def __init__(self, **manifest: object) -> None:
        self.__dict__.update(manifest)


@register_quantizer(FORMAT)
class PreparedLoader(HfQuantizer):
    """It leaves no trace: the result is a model as `prepare` makes them, and trains like one."""

    requires_calibration = is_trainable = True

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: "PreTrainedModel", **kwargs: Any) -> None:
        self.files, self.manifest = kwargs["checkpoint_files"], self.quantization_config.to_dict()
        check_version(self.manifest, FORMAT, VERSION, Path(self.files[0]).with_name("config.json"))
        restore(model, self.manifest)
        # Where transformers has a model list the keys that it need not warn of.
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, RANGES.pattern}

    def _process_model_after_weight_loading(self, model: "PreTrainedModel", **_: object) -> None:
        stored = {k: tensor for file in self.files for k, tensor in read_tensors(file).items()}
        fill_ranges(model, stored, self.manifest)
        self.remove_quantization_config(model)
        for config in filter(None, (getattr(m, "config", None) for m in model.modules())):
            getattr(config, "__dict__", {}).pop("_is_quantized", None)
        if base_id(Path(self.files[0]).parent) is not None and find_spec("peft"):
            from qat.integrations.peft_lora import round_with_future_adapters

            round_with_future_adapters(model)
