"""A model's tensors under the names and in the dtypes of its source, which runtimes expect.

transformers renames some tensors as it loads them. Others it rebuilds: it stacks experts, for
example, that the checkpoint holds one by one.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from qat.exporters.weights import float_state
from qat.storage.origin import Origin, renamer
from qat.structure.sites import tower_modules
from qat.utils.scratch import Scratch
from qat.utils.tensors import untied

if TYPE_CHECKING:
    from transformers import PreTrainedModel

USUAL_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# The ways in which checkpoints name the projections of one expert, by the stack that holds them.
_USUAL = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_MIXTRAL = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
_UNGATED = {"up_proj": ("up_proj",), "down_proj": ("down_proj",)}
_TOWER = re.compile(r"(model\.)?(visual|(vision|audio)_tower|embed_(vision|audio))\.")


class StoredExperts(NamedTuple):
    """How a checkpoint names a block's experts: `PREFIX.NUMBER.PROJECTION`."""

    prefix: str
    projections: Mapping[str, tuple[str, ...]]
    """For each of the model's stacks, the projections that share the rows of its matrices."""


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

    def experts(self, name: str) -> StoredExperts:
        """Name these experts one by one: as transformers knows them, or else as is usual."""
        return self.known_experts(name) or StoredExperts(self.module(name), _USUAL)

    def known_experts(self, name: str) -> StoredExperts | None:
        """Find how a checkpoint holds these experts one by one, if transformers knows of any."""
        block, _, last = name.rpartition(".")
        in_source = f"{self.module(block)}.{last}"
        on_the_hub = self._on_the_hub(f"{name}.0").removesuffix(".0")
        for prefix in (in_source, on_the_hub):
            for projections in (_USUAL, _MIXTRAL, _UNGATED):
                stored = StoredExperts(prefix, projections)
                if self._loads_as_stacks(stored, name):
                    return stored
        return None

    def _loads_as_stacks(self, stored: StoredExperts, name: str) -> bool:
        """Tell whether transformers stacks experts of these names into the module `name`."""
        for stack, projections in stored.projections.items():
            for projection in projections:
                loaded = self._loaded_as(f"{stored.prefix}.0.{projection}.weight")
                if loaded != (f"{name}.{stack}", True):
                    return False
        return True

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
    tensors = carried_tensors(model, names.origin)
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


def carried_tensors(model: "PreTrainedModel", origin: Origin) -> dict[str, Tensor]:
    """Return the source's tensors that the model's class does not load, and an export hands on.

    A language model that was opened without its towers has a config without them too, and vLLM
    refuses tensors that the config has no place for.
    """
    if tower_modules(model):
        return dict(origin.unused)
    return {name: tensor for name, tensor in origin.unused.items() if not _TOWER.match(name)}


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
