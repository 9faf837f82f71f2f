"""Lets the stages change the base of a PEFT model, under the adapters that stay on it."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from qat.conversion.fused_head import running_version
from qat.storage.configs import set_tied
from qat.storage.peft_layers import (
    MERGEABLE,
    dora_factors,
    lora_layers,
    low_rank_factors,
    merged_weight,
    output_norms,
    unmergeable_part,
    unmerged_adapters,
    versions,
    weight_update,
)
from qat.storage.plain_model import unwrapped
from qat.structure.stacks import head_of, shared_parameters
from qat.utils.fsdp import assign, gathered

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)


def make_mergeable(model: nn.Module) -> None:
    """Refuse adapters that cannot be merged exactly, and ready the others before they train."""
    part = unmergeable_part(model)
    if part is not None:
        raise ValueError(f"{part} cannot be merged exactly. That takes {MERGEABLE}")
    _untie_adapted_head(model)
    with unwrapped(model) as (base, _adapters):
        shared = shared_parameters(base)
    layers = lora_layers(model)
    for name, layer in layers.items():
        if layer.base_layer.weight in shared:
            raise ValueError(f"{name} cannot be merged exactly, since its weight is shared")
        for key, parameter in layer.named_parameters():
            if key.startswith("lora_"):  # In 16 bits, they would drop small updates.
                parameter.data = parameter.data.float()
    dropouts = [dropout for layer in layers.values() for dropout in layer.lora_dropout.values()]
    if any(isinstance(dropout, nn.Dropout) for dropout in dropouts):
        logger.warning("lora_dropout ends when quantization starts: the sum has a single input.")


def has_learned(model: nn.Module) -> bool:
    """Return whether any LoRA changes its layer. One of its two matrices starts as zeros."""
    for layer in lora_layers(model).values():
        for adapter in layer.r:
            if all(factor.any() for factor in low_rank_factors(layer, adapter)):
                return True
    return False


@contextmanager
def updates_in_base(adapters: Mapping[str, Any]) -> Iterator[None]:
    """Let the base hold the weights as they have trained so far, for the stages to change.

    On leaving, what the adapters have learned is taken out again. Together with them, the base
    then gives the weights that the stages have made.
    """
    with torch.no_grad():
        undoing = []
        for layer in adapters.values():
            if hasattr(layer, "lora_A"):
                undoing.append(_merge_lora(layer))
            else:
                undoing.append(_follow_running_copy(layer))
    yield
    with torch.no_grad():
        for undo in undoing:
            undo()


def _merge_lora(layer: Any) -> Callable[[], None]:
    """Put the merged weight in the base layer, and return what takes the adapter out again."""
    parameter = layer.base_layer.weight
    factors = {}
    for adapter in layer.lora_variant:
        adapted = gathered(parameter) + weight_update(layer, adapter)
        factors[adapter] = dora_factors(layer, adapter, adapted)
    assign(parameter, merged_weight(layer))

    def unmerge() -> None:
        weight = gathered(parameter).float()
        for adapter in unmerged_adapters(layer):
            weight = weight / factors.get(adapter, 1) - weight_update(layer, adapter)
        weight = weight.to(parameter.dtype)
        assign(parameter, weight)
        # The norms have changed, so DoRA's magnitudes must too, for the same factors.
        for adapter, adapter_factors in factors.items():
            norms = output_norms(layer, weight + weight_update(layer, adapter))
            assign(layer.lora_magnitude_vector[adapter].weight, norms * adapter_factors.flatten())

    return unmerge


def _follow_running_copy(wrapper: Any) -> Callable[[], None]:
    """Return what moves the other versions of a saved module as its running copy has moved."""
    others = versions(wrapper)
    running = others.pop(running_version(wrapper))
    differences = []
    for other in others.values():
        for name, parameter in other.named_parameters():
            leader = running.get_parameter(name)
            difference = gathered(parameter).float() - gathered(leader).float()
            differences.append((parameter, leader, difference.cpu()))

    def follow() -> None:
        for parameter, leader, difference in differences:
            values = gathered(leader)
            assign(parameter, values + difference.to(values.device))

    return follow


def _untie_adapted_head(model: nn.Module) -> None:
    """Give a tied head a weight of its own, if the adapter makes it differ from the embedding."""
    with unwrapped(model) as (base, adapters):
        head = head_of(base)
        if head is None:
            return
        ends = (head, base.get_input_embeddings())
        with_lora = [layer for layer in adapters.values() if hasattr(layer, "lora_A")]
        stays_tied = _is_tied(base) and not any(layer.base_layer in ends for layer in with_lora)
    with unwrapped(model, originals=True) as (base, _adapters):
        if stays_tied or not _is_tied(base):
            return
        configs = model.peft_config.values()  # type: ignore[operator]
        if any(getattr(config, "ensure_weight_tying", False) for config in configs):
            raise ValueError(
                "a LoRA that the head shares with the embedding cannot be merged exactly; put "
                "both in modules_to_save, or leave out ensure_weight_tying"
            )
        logger.info("The adapter unties the head from the embedding, so the export holds both.")
        head = base.get_output_embeddings()
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        set_tied(base.config, False)


def _is_tied(base: "PreTrainedModel") -> bool:
    return base.get_output_embeddings().weight is base.get_input_embeddings().weight
