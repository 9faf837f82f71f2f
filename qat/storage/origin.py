"""Records how a model's source stores its tensors, so exports can hand on unchanged ones alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Renamer = Callable[[str], tuple[str, bool]]
"""Takes a stored name. It returns the name that transformers loads that tensor under, and whether
the tensor is joined with others or split on the way."""


@dataclass(frozen=True)
class Origin:
    """The names and dtypes that a model's tensors have in its source, and what else is there."""

    names: dict[str, str] = field(default_factory=dict)
    """The source's name for each of the model's, unless transformers joins or splits the tensor."""
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    """The source's dtype for each of the model's names."""
    unused: dict[str, Tensor] = field(default_factory=dict)
    """What the model's class does not load, such as the layers that predict further tokens."""

    @classmethod
    def compare(cls, model: "PreTrainedModel", stored: Mapping[str, Tensor]) -> Self:
        """Match a checkpoint's tensors with the model's. The result is empty if few of them do."""
        model_names = {name.replace(".base_layer.", ".") for name in model.state_dict()}
        rename = renamer(model, dict.fromkeys(model_names, True))
        origin = cls()
        for stored_name, tensor in stored.items():
            name, is_converted = rename(stored_name)
            if name not in model_names:
                origin.unused[stored_name] = tensor
                continue
            origin.dtypes[name] = tensor.dtype
            if not is_converted:
                origin.names[name] = stored_name

        matrices = {name for name, parameter in model.named_parameters() if parameter.ndim > 1}
        matrices &= model_names
        matched = matrices & origin.dtypes.keys()
        if len(matched) < len(matrices) / 2:
            return cls()  # a model rebuilt beyond recognition would drag its whole source along
        return origin

    @classmethod
    def from_record(cls, record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        """Invert `record`. The unused tensors are taken from `tensors`."""
        dtypes = {name: getattr(torch, dtype) for name, dtype in record["dtypes"].items()}
        return cls(record["names"], dtypes, {name: tensors[name] for name in record["unused"]})

    def record(self) -> dict[str, Any]:
        """Return all but the values of the unused tensors, as plain data."""
        dtypes = {name: str(dtype).removeprefix("torch.") for name, dtype in self.dtypes.items()}
        return {"names": self.names, "dtypes": dtypes, "unused": list(self.unused)}


def renamer(model: "PreTrainedModel", model_keys: Mapping[str, object] | None = None) -> Renamer:
    """Return the model's `Renamer`. The keys of `model_keys` stand for those of its state dict."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    state = dict(model_keys or model.state_dict())

    def rename(stored_name: str) -> tuple[str, bool]:
        name, converter_pattern = rename_source_key(
            stored_name, renamings, converters, model.base_model_prefix, state
        )
        if name not in state and stored_name in state:
            return stored_name, False
        return name, bool(converter_pattern)

    return rename
