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
    """All that is not quantized, and what the model's class does not load.

    Experts that transformers has stacked stay so: beside codes, it cannot stack float ones again.
    """
    found = dict(origin.unused)
    for name, tensor in untied(float_state(model))[0].items():
        dtype = _dtype(tensor, origin.dtypes.get(name), model.dtype)
        found[origin.names.get(name, name)] = scratch.keep(tensor.to(dtype))
    return found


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
