"""How a model's source stores its tensors, so that those we leave alone are handed on as such."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Renamer = Callable[[str], tuple[str, bool]]


@dataclass(frozen=True)
class Origin:
    """`names` and `dtypes` go by the model's names for its tensors."""

    names: dict[str, str] = field(default_factory=dict)
    """The source's, for those that transformers neither joins nor splits as it loads them."""
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    unused: dict[str, Tensor] = field(default_factory=dict)
    """What the model's class does not load, such as the layers that predict further tokens."""

    @classmethod
    def compare(cls, model: "PreTrainedModel", stored: Mapping[str, Tensor]) -> Self:
        own = {name.replace(".base_layer.", ".") for name in model.state_dict()}
        rename, origin = renamer(model, dict.fromkeys(own, True)), cls()
        for name, tensor in stored.items():
            target, converted = rename(name)
            if target not in own:
                origin.unused[name] = tensor
                continue
            origin.dtypes[target] = tensor.dtype
            if not converted:
                origin.names[target] = name
        # A model that was rebuilt beyond recognition would drag its whole source along.
        matrices = [name for name, p in model.named_parameters() if p.ndim > 1 and name in own]
        return origin if 2 * len(origin.dtypes.keys() & matrices) >= len(matrices) else cls()

    @classmethod
    def from_record(cls, record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        dtypes = {name: getattr(torch, kind) for name, kind in record["dtypes"].items()}
        return cls(record["names"], dtypes, {name: tensors[name] for name in record["unused"]})

    def record(self) -> dict[str, Any]:
        """All but the values of the unused tensors, as plain data."""
        dtypes = {name: str(kind).removeprefix("torch.") for name, kind in self.dtypes.items()}
        return {"names": self.names, "dtypes": dtypes, "unused": list(self.unused)}


def renamer(model: "PreTrainedModel", own: Mapping[str, object] | None = None) -> Renamer:
    """From a stored name to the one that transformers loads it under, and whether it joins or
    splits the tensor on the way. `own` holds the model's names."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    rules, state = get_model_conversion_mapping(model), dict(own or model.state_dict())
    kinds = [
        [r for r in rules if isinstance(r, kind)] for kind in (WeightRenaming, WeightConverter)
    ]

    def rename(name: str) -> tuple[str, bool]:
        target, pattern = rename_source_key(name, *kinds, model.base_model_prefix, state)
        return (name, False) if target not in state and name in state else (target, bool(pattern))

    return rename
