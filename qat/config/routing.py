"""How much of a mixture of experts a token passes through, for the forecast of time."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from torch import nn

from qat.layers.experts import QExperts
from qat.structure.sizes import Sizes
from qat.structure.stacks import blocks_or_none

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_NAMES_OF_TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


@dataclass(frozen=True)
class Routing:
    """The routed experts of a model. For a dense one, all the counts are 0."""

    experts: int
    """Their number in a layer."""
    top_k: int
    """How many of those a token is routed to."""
    parameters: int
    """The number of weights in the experts of all blocks."""
    one_expert: Sizes
    """An expert's matrices alone. Its `block` is 0, since the model's sizes count its weights."""
    active: Sizes
    """The model's sizes, with only `top_k` experts in each layer."""

    @classmethod
    def of(cls, model: "PreTrainedModel") -> Self:
        """Measure a model by its shapes alone, so that a meta model will do."""
        sizes = Sizes.of(model)
        by_block = [_expert_stacks(block) for block in blocks_or_none(model) or [model]]
        stacks = max(by_block, key=_weights)
        if not stacks:
            return cls(0, 0, 0, replace(sizes, block=0, width=0, matrices=((1, 1),)), sizes)

        experts = stacks[0][0]
        config = model.config.get_text_config()
        stated = [getattr(config, name, None) for name in _NAMES_OF_TOP_K]
        top_k = next((count for count in stated if isinstance(count, int)), experts)
        idle_share = max(1 - top_k / experts, 0)
        parameters = sum(map(_weights, by_block))
        shapes = tuple((outputs, inputs) for _, outputs, inputs in stacks)
        return cls(
            experts=experts,
            top_k=top_k,
            parameters=parameters,
            one_expert=replace(sizes, block=0, width=0, matrices=shapes),
            active=replace(
                sizes,
                block=sizes.block - int(idle_share * _weights(stacks)),
                inside=sizes.inside - int(idle_share * parameters),
            ),
        )


def _expert_stacks(block: nn.Module) -> list[tuple[int, int, int]]:
    """Return the shape of each stack of experts in a block, as (experts, outputs, inputs)."""
    stacks = []
    for layer in block.modules():
        if not (QExperts.accepts(layer) or isinstance(layer, QExperts)):
            continue
        for parameter in layer.parameters(recurse=False):
            if parameter.ndim == 3:
                experts, outputs, inputs = parameter.shape
                if layer.is_transposed:
                    outputs, inputs = inputs, outputs
                stacks.append((experts, outputs, inputs))
    return stacks


def _weights(stacks: list[tuple[int, int, int]]) -> int:
    return sum(experts * outputs * inputs for experts, outputs, inputs in stacks)
