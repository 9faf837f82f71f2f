"""A model's tensors under the names and in the dtypes of its source, which runtimes expect.

transformers renames some tensors as it loads them. Others it rebuilds: it stacks experts, for
example, that the checkpoint holds one by one.
"""

import copy
import re
from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from qat.exporters.weights import float_state
from qat.storage.origin import Origin, renamer
from qat.utils.scratch import Scratch
from qat.utils.tensors import untied

if TYPE_CHECKING:
    from transformers import PreTrainedModel

USUAL_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_MIXTRAL_PROJECTIONS = ("w1", "w3", "w2")
_STACK_OF_EACH_PROJECTION = ("gate_up_proj", "gate_up_proj", "down_proj")


class StoredExperts(NamedTuple):
    """How a checkpoint names a block's experts: `PREFIX.NUMBER.PROJECTION`."""

    prefix: str
    projections: tuple[str, str, str]
    """The names of the gate, up and down projections."""


class SourceNames:
    """Gives the source's name for each part of a model, or without a source, the hub's."""

    def __init__(self, model: "PreTrainedModel", origin: Origin) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange, WeightRenaming

        self.origin = origin
        self._keys = list(model.state_dict())
        packed_keys = [f"{key}_packed" for key in self._keys if key.endswith(".weight")]
        # From a stored name to the model's, and whether the tensor is rebuilt on the way.
        self._loaded_as = renamer(model, dict.fromkeys(self._keys + packed_keys, True))
        rules = reversed(get_model_conversion_mapping(model, add_legacy=False))
        undoing = [rule.reverse_transform() for rule in rules if not isinstance(rule, PrefixChange)]
        self._renamings = [rule for rule in undoing if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in undoing if not isinstance(rule, WeightRenaming)]

    def is_rebuilt(self, name: str) -> bool:
        """Tell whether transformers joins, splits or reorders stored tensors to get this one."""
        from transformers.core_model_loading import rename_source_key

        _, matching_rule = rename_source_key(name, [], self._converters)
        return matching_rule is not None and name not in self.origin.names

    def tensor(self, name: str) -> str:
        """Return a tensor's stored name. The hub's is taken only if it loads as this tensor."""
        if name in self.origin.names:
            return self.origin.names[name]
        stored = self._on_the_hub(name)
        if self._loaded_as(stored) == (name, False):
            return stored
        return name

    def module(self, name: str) -> str:
        """Return a module's stored name, from that of its first tensor that is not rebuilt."""
        for key in self._keys:
            if not key.startswith(f"{name}.") or "quantizer." in key or self.is_rebuilt(key):
                continue
            stored = self.tensor(key)
            tail = key.removeprefix(name)
            if stored.endswith(tail):
                return stored.removesuffix(tail)
        return name

    def layer(self, name: str) -> str:
        """Return a linear layer's stored name, if transformers finds codes under that too."""
        stored = self.tensor(f"{name}.weight").removesuffix(".weight")
        if self._loaded_as(f"{stored}.weight_packed") == (f"{name}.weight_packed", False):
            return stored
        return name

    def experts(self, name: str) -> StoredExperts | None:
        """Find how a checkpoint holds these experts one by one, if transformers knows of any."""
        block, _, last = name.rpartition(".")
        stacks = [(f"{name}.{stack}", True) for stack in _STACK_OF_EACH_PROJECTION]
        in_source = f"{self.module(block)}.{last}"
        on_the_hub = self._on_the_hub(f"{name}.0").removesuffix(".0")
        for prefix in (in_source, on_the_hub):
            for projections in (USUAL_PROJECTIONS, _MIXTRAL_PROJECTIONS):
                loaded = [self._loaded_as(f"{prefix}.0.{part}.weight") for part in projections]
                if loaded == stacks:
                    return StoredExperts(prefix, projections)
        return None

    def _on_the_hub(self, name: str) -> str:
        from transformers.core_model_loading import rename_source_key

        renamed: str = rename_source_key(name, self._renamings, [])[0]
        return renamed


def float_tensors(
    model: "PreTrainedModel", names: SourceNames, scratch: Scratch, hub_layout: bool
) -> dict[str, Tensor]:
    """Return the tensors that are not quantized, and those that the model's class does not load.

    With `hub_layout`, what transformers rebuilds as it loads is taken apart again. vLLM needs that.
    Beside codes, transformers cannot stack float experts a second time.
    """
    tensors = dict(names.origin.unused)
    rebuilt_by_block: dict[str, dict[str, Tensor]] = defaultdict(dict)
    state, _ = untied(float_state(model))
    for name, tensor in state.items():
        dtype = _stored_dtype(tensor, names.origin.dtypes.get(name), model.dtype)
        converted = scratch.keep(tensor.to(dtype))
        if hub_layout and names.is_rebuilt(name):
            block = re.sub(r"(\.\d+\.).*", r"\1", name)
            rebuilt_by_block[block][name] = converted
        else:
            tensors[names.tensor(name)] = converted
    for rebuilt in rebuilt_by_block.values():  # One block at a time is in memory.
        for name, tensor in _taken_apart(model, rebuilt).items():
            tensors[name] = scratch.keep(tensor.clone())
    return tensors


def changed_dtype(source: torch.dtype) -> torch.dtype:
    """Return the dtype for a tensor that no longer fits that of its source.

    The runtime rounds it to bf16, and rounding to fp16 first would give other values.
    """
    return torch.promote_types(source, torch.bfloat16)


def _taken_apart(model: "PreTrainedModel", tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return rebuilt tensors in the layout of the hub's checkpoints."""
    from transformers.core_model_loading import revert_weight_conversion

    # A model that remembers how it was loaded would get its own source's layout.
    forgetful = copy.copy(model)
    forgetful._weight_conversions = None
    reverted = revert_weight_conversion(forgetful, tensors)
    return {name: tensor.contiguous() for name, tensor in reverted.items()}


def _stored_dtype(
    tensor: Tensor, source: torch.dtype | None, model_dtype: torch.dtype
) -> torch.dtype:
    """Choose a float tensor's dtype in the export. `source` is its dtype in the source, if any."""
    if not tensor.is_floating_point():
        return tensor.dtype
    if source is None:
        if tensor.dtype == model_dtype:
            return torch.bfloat16
        return tensor.dtype
    if torch.equal(tensor.to(source).to(tensor.dtype), tensor):
        return source
    return changed_dtype(source)
