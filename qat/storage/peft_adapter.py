"""A PEFT adapter's folder, merged onto the model that it was trained on."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from qat.utils.files import read_settings
from qat.utils.scratch import Scratch

if TYPE_CHECKING:
    from transformers import PreTrainedModel


logger = logging.getLogger(__name__)


def base_of_adapter(name: str) -> str | None:
    """The base model's name, if `name` is an adapter."""
    from transformers.utils import find_adapter_config_file

    if (Path(name) / "config.json").is_file() and not (
        Path(name) / "adapter_config.json"
    ).is_file():
        return None
    if (found := find_adapter_config_file(name)) is None:
        return None
    if not (base := read_settings(found).get("base_model_name_or_path")):
        raise OSError("its adapter_config.json names no base_model_name_or_path")
    return str(base)


def merge_adapter(model: "PreTrainedModel", adapter: str) -> "PreTrainedModel":
    """A layer at a time, and in fp32, so that no small update is lost to the base's dtype."""
    try:
        from peft import PeftModel
        from peft.tuners.tuners_utils import BaseTunerLayer
    except ImportError:
        raise OSError("it is a PEFT adapter; run: pip install peft") from None

    wrapped, scratch = PeftModel.from_pretrained(model, adapter, torch_device="cpu"), Scratch()
    layers = [module for module in wrapped.modules() if isinstance(module, BaseTunerLayer)]
    if not layers:
        raise OSError("its kind of adapter cannot be merged into weights")
    for layer in layers:
        base = layer.get_base_layer()
        # New parameters: the old are mapped, and a tied one must not change on its other side.
        for name, parameter in list(base.named_parameters(recurse=False)):
            setattr(base, name, nn.Parameter(parameter.detach().to(torch.float32, copy=True)))
        layer.merge()
        for parameter in base.parameters(recurse=False):
            parameter.data = scratch.keep(parameter.data)
    logger.info(
        "Merged the adapter %s into %d layers of %s.", adapter, len(layers), model.name_or_path
    )
    merged = wrapped.unload()
    head = merged.get_output_embeddings()
    if head is not None and head.weight is not merged.get_input_embeddings().weight:
        merged.config.tie_word_embeddings = False
    return merged
