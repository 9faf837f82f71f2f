"""A model's tensors under the names and in the dtypes of its source, which runtimes expect."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qat.exporters.weights import float_state, rounded_layers
from qat.storage.origin import Origin, renamer
from qat.utils.scratch import Scratch
from qat.utils.tensors import untied

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def float_tensors(model: "PreTrainedModel", origin: Origin, scratch: Scratch) -> dict[str, Tensor]:
    """All that is not quantized, and what the model's class does not load."""
    from transformers.core_model_loading import revert_weight_conversion

    # Stacks of experts are taken apart again, unless a part of some stored tensor is quantized.
    whole = all(f"{name}.weight" in origin.names for name in rounded_layers(model))
    state, found, converted = untied(float_state(model))[0], dict(origin.unused), {}
    for name, tensor in state.items():
        tensor = scratch.keep(tensor.to(_dtype(tensor, origin.dtypes.get(name), model.dtype)))
        if whole and name not in origin.names:
            converted[name] = tensor
        else:
            found[origin.names.get(name, name)] = tensor
    return found | (revert_weight_conversion(model, converted) if converted else {})


def layer_names(model: "PreTrainedModel", origin: Origin) -> dict[str, str]:
    """The source's name for each quantized layer, if transformers finds codes under that too."""
    names = {f"{name}.weight_packed": name for name in rounded_layers(model)}
    rename, found = renamer(model, names), {}
    for key, name in names.items():
        stored = origin.names.get(f"{name}.weight", name).removesuffix(".weight")
        found[name] = stored if rename(f"{stored}.weight_packed") == (key, False) else name
    return found


def changed_dtype(source: torch.dtype) -> torch.dtype:
    """The runtime rounds to bf16, and rounding to fp16 first would give other values."""
    return torch.promote_types(source, torch.bfloat16)


def _dtype(tensor: Tensor, source: torch.dtype | None, usual: torch.dtype) -> torch.dtype:
    if not tensor.is_floating_point():
        return tensor.dtype
    if source is None:
        return torch.bfloat16 if tensor.dtype == usual else tensor.dtype
    unchanged = torch.equal(tensor.to(source).to(tensor.dtype), tensor)
    return source if unchanged else changed_dtype(source)
