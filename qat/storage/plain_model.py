"""The plain transformers model inside a trainer's, which PEFT and FSDP2 may have wrapped."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from qat.conversion.manifest import describe, restore, restore_history
from qat.conversion.modes import check_merged, quantized_layers
from qat.layers.quantizer import Quantizer
from qat.qtypes.sharding import is_sharded
from qat.storage.peft_adapter import has_peft_modules, record_untied_head
from qat.storage.places import record_source, recorded_source
from qat.storage.saved import full_state
from qat.storage.skeleton import fill, skeleton
from qat.structure.stacks import outermost_pretrained
from qat.utils import fsdp
from qat.utils.scratch import Scratch, spare_host_memory

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def needs_plain_copy(model: nn.Module) -> bool:
    """Return whether `model` is wrapped, in ways that `merged_copy` takes off without a change."""
    if outermost_pretrained(model) is None:
        return False
    if has_peft_modules(model):
        from qat.storage.peft_layers import merges_exactly

        return merges_exactly(model)
    return fsdp.is_fsdp(model)


@contextmanager
def unwrapped(
    model: nn.Module, originals: bool = False
) -> Iterator[tuple["PreTrainedModel", dict[str, Any]]]:
    """Yield the transformers model without wrappers, and PEFT's layers by the names they had there.

    Its layers may be swapped meanwhile. `originals` is as for `without_adapters`.
    """
    base = outermost_pretrained(model) or model
    adapters = {}
    with ExitStack() as contexts:
        contexts.enter_context(fsdp.without_wrappers(model))
        if has_peft_modules(base):
            from qat.storage.peft_layers import without_adapters

            adapters = contexts.enter_context(without_adapters(base, originals))
        _renew_peers(base)
        yield base, adapters


def merged_copy(model: nn.Module) -> "PreTrainedModel":
    """Return a `plain_copy` that computes what `model` does with its adapters."""
    with unwrapped(model) as (base, adapters):
        lora = {name: layer for name, layer in adapters.items() if hasattr(layer, "lora_A")}
        return plain_copy(base, lora)


@torch.no_grad()
def plain_copy(base: "PreTrainedModel", lora: Mapping[str, Any] = {}) -> "PreTrainedModel":
    """Return a new model like `base` on the host, with these LoRA layers merged into it.

    `base` is `unwrapped`, and does not change. The two may share tensors. If it is sharded, every
    process must call this, and the copy of each but rank 0 is on the meta device.
    """
    check_merged(base)
    manifest = describe(base)
    twin = _skeleton_of(base)
    restore(twin, manifest)
    has_shards = any(is_sharded(parameter) for parameter in base.parameters())
    keeps_values = fsdp.is_rank_zero() or not has_shards

    scratch = Scratch(host_limit=spare_host_memory())
    adapted = {f"{name}.weight": layer for name, layer in lora.items()}
    first_names: dict[Tensor, str] = {}
    tensors = {}
    ties = {}
    for name, tensor in full_state(base).items():
        if name in adapted:
            from qat.storage.peft_layers import merged_weight

            values = merged_weight(adapted[name])
        elif first_names.setdefault(tensor, name) != name:
            ties[name] = first_names[tensor]
            continue
        else:
            values = fsdp.gathered(tensor).detach()
        if keeps_values:
            tensors[name] = scratch.keep(values)
        else:
            tensors[name] = values.to("meta")
    fill(twin, tensors, ties, mapped=True)
    restore_history(twin, manifest)
    record_untied_head(twin)
    return twin.eval()


def _renew_peers(base: nn.Module) -> None:
    """Have the quantizers that share a scale name the layers that hold them in `base` now.

    The versions of a saved module hold the same quantizer, as do FSDP2's layer and its successor.
    """
    holders: dict[Quantizer, nn.Module] = {}
    for layer in quantized_layers(base).values():
        holders |= dict.fromkeys(layer.quantizers().values(), layer)
    for quantizer in holders:
        quantizer.peers = tuple(holders.get(peer.quantizer, peer) for peer in quantizer.peers)


def _skeleton_of(base: "PreTrainedModel") -> "PreTrainedModel":
    """Return a float model without values that has the config and the source of `base`."""
    config = copy.deepcopy(base.config)
    if "flash" in (config._attn_implementation or ""):  # It does not run on the host.
        config._attn_implementation = None
    generation = copy.deepcopy(getattr(base, "generation_config", None))
    with torch.random.fork_rng(devices=[]):
        twin = skeleton(type(base), config, generation)
    places = recorded_source(base)
    if places:
        record_source(twin, places)
    return twin
