"""A model's tensors under the names and in the dtypes of its source, which runtimes expect."""

import copy
import re
from collections import defaultdict
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qat.exporters.weights import float_state
from qat.storage.origin import Origin, renamer
from qat.utils.scratch import Scratch
from qat.utils.tensors import untied

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class Names:
    """What the source calls each part. Where there is no source: what the hub's checkpoints do."""

    def __init__(self, model: "PreTrainedModel", origin: Origin) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange, WeightRenaming

        self.origin, self.own = origin, list(model.state_dict())
        coded = [f"{name}_packed" for name in self.own if name.endswith(".weight")]
        self._loaded_as = renamer(model, dict.fromkeys(self.own + coded, True))
        rules = get_model_conversion_mapping(model, add_legacy=False)[::-1]
        back = [rule.reverse_transform() for rule in rules if not isinstance(rule, PrefixChange)]
        self._renamings = [rule for rule in back if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in back if not isinstance(rule, WeightRenaming)]

    def is_rebuilt(self, name: str) -> bool:
        """Whether transformers joins, splits or reorders stored tensors to get this one."""
        from transformers.core_model_loading import rename_source_key

        converted = rename_source_key(name, [], self._converters)[1] is not None
        return converted and name not in self.origin.names

    def tensor(self, name: str) -> str:
        if name in self.origin.names:
            return self.origin.names[name]
        stored = self._on_the_hub(name)
        return stored if self._loaded_as(stored) == (name, False) else name

    def module(self, name: str) -> str:
        """From the name of the first tensor in it that is stored as it is."""
        for own in self._within(name):
            tail = own.removeprefix(name)
            if not self.is_rebuilt(own) and (stored := self.tensor(own)).endswith(tail):
                return stored.removesuffix(tail)
        return name

    def layer(self, name: str) -> str:
        """The source's name, if transformers finds codes under that too."""
        stored = self.tensor(f"{name}.weight").removesuffix(".weight")
        found = self._loaded_as(f"{stored}.weight_packed") == (f"{name}.weight_packed", False)
        return stored if found else name

    def experts(self, name: str) -> tuple[str, tuple[str, ...]] | None:
        """Where a checkpoint keeps these experts one by one, and its names for their gate, up and
        down projections. None if transformers knows of no such checkpoint."""
        block, _, last = name.rpartition(".")
        stacks = [(f"{name}.{stack}", True) for stack in ("gate_up_proj",) * 2 + ("down_proj",)]
        on_the_hub = self._on_the_hub(f"{name}.0").removesuffix(".0")
        for place in (f"{self.module(block)}.{last}", on_the_hub):
            for parts in _PROJECTIONS:
                if [self._loaded_as(f"{place}.0.{part}.weight") for part in parts] == stacks:
                    return place, parts
        return None

    def _within(self, name: str) -> list[str]:
        return [own for own in self.own if own.startswith(f"{name}.") and "quantizer." not in own]

    def _on_the_hub(self, name: str) -> str:
        from transformers.core_model_loading import rename_source_key

        renamed: str = rename_source_key(name, self._renamings, [])[0]
        return renamed


def float_tensors(
    model: "PreTrainedModel", names: Names, scratch: Scratch, as_stored: bool
) -> dict[str, Tensor]:
    """All that is not quantized, and what the model's class does not load.

    What transformers rebuilds as it loads, such as a stack of experts, is taken apart again if
    `as_stored`. Beside codes, transformers cannot stack float experts a second time.
    """
    found, rebuilt = dict(names.origin.unused), defaultdict[str, dict[str, Tensor]](dict)
    for name, tensor in untied(float_state(model))[0].items():
        dtype = _dtype(tensor, names.origin.dtypes.get(name), model.dtype)
        kept = scratch.keep(tensor.to(dtype))
        if as_stored and names.is_rebuilt(name):
            rebuilt[re.sub(r"(\.\d+\.).*", r"\1", name)][name] = kept
        else:
            found[names.tensor(name)] = kept
    for block in rebuilt.values():
        found |= {name: scratch.keep(t.clone()) for name, t in _taken_apart(model, block).items()}
    return found


def changed_dtype(source: torch.dtype) -> torch.dtype:
    """The runtime rounds to bf16, and rounding to fp16 first would give other values."""
    return torch.promote_types(source, torch.bfloat16)


def _taken_apart(model: "PreTrainedModel", tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    unaware = copy.copy(model)  # of how it was loaded, so that the hub's layout is taken
    unaware._weight_conversions = None
    return {k: t.contiguous() for k, t in revert_weight_conversion(unaware, tensors).items()}


def _dtype(tensor: Tensor, source: torch.dtype | None, usual: torch.dtype) -> torch.dtype:
    if not tensor.is_floating_point():
        return tensor.dtype
    if source is None:
        return torch.bfloat16 if tensor.dtype == usual else tensor.dtype
    unchanged = torch.equal(tensor.to(source).to(tensor.dtype), tensor)
    return source if unchanged else changed_dtype(source)
