"""The quantizer through which `from_pretrained` opens what a prepared model has saved."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers.quantizers.auto import (
    HfQuantizer,
    QuantizationConfigMixin,
    register_quantization_config,
    register_quantizer,
)

from qat.conversion.manifest import restore
from qat.conversion.save_pretrained import FORMAT, VERSION
from qat.integrations.loading import expect_keys
from qat.storage.adapter_base import base_id
from qat.storage.prepared import RANGES, fill_ranges
from qat.utils.files import check_version
from qat.utils.tensors import read_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@register_quantization_config(FORMAT)
class PreparedConfig(QuantizationConfigMixin):
    """Holds the manifest, which is the `quantization_config` of such a checkpoint."""

    def __init__(self, **manifest: object) -> None:
        self.__dict__.update(manifest)


@register_quantizer(FORMAT)
class PreparedLoader(HfQuantizer):
    """Converts the layers before transformers loads the weights, and adds the scales afterwards.

    It leaves no trace: the result is a model as `prepare` makes them, and trains like one.
    """

    requires_calibration = True  # so that transformers never applies it to a float checkpoint
    is_trainable = True

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: "PreTrainedModel", **kwargs: Any) -> None:
        self.files = [Path(file) for file in kwargs["checkpoint_files"]]
        self.folder = self.files[0].parent
        self.manifest = self.quantization_config.to_dict()
        check_version(self.manifest, FORMAT, VERSION, self.folder / "config.json")
        restore(model, self.manifest)
        expect_keys(model, [RANGES.pattern])

    def _process_model_after_weight_loading(self, model: "PreTrainedModel", **_: object) -> None:
        stored: dict[str, Tensor] = {}
        for file in self.files:
            stored |= read_tensors(file)
        fill_ranges(model, stored, self.manifest)

        self.remove_quantization_config(model)
        for module in model.modules():
            config = getattr(module, "config", None)
            if hasattr(config, "__dict__"):
                vars(config).pop("_is_quantized", None)

        is_adapter_base = base_id(self.folder) is not None
        if is_adapter_base and find_spec("peft"):
            from qat.integrations.peft_lora import round_with_future_adapters

            round_with_future_adapters(model)
