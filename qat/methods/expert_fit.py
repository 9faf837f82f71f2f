"""GPTQ for each expert of a mixture, on the tokens that are routed to it.

A token's weight D in the objective of `gptq.py` is its routing weight, over the layer's mean one.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.data.splits import strided
from qat.layers.experts import QExperts
from qat.methods.layer_fit import HessianAccumulator
from qat.pipeline.block_step import BlockStep
from qat.structure.matrices import Expert, Group
from qat.utils.devices import device_of

# An expert with fewer tokens for each column borrows some that were routed to other experts.
_TOKENS_A_COLUMN = 2
# A borrowed token gets this share of the mean routing weight.
_BORROWED_WEIGHT = 0.5


class Route(NamedTuple):
    """One call of a layer of experts."""

    tokens: Tensor
    """Its input, as [tokens, in]."""
    weights: Tensor
    """The routing weights, as [tokens, experts]."""


@contextmanager
def recording_routes(
    step: BlockStep, layers: Sequence[QExperts]
) -> Iterator[dict[nn.Module, list[Route]]]:
    """Yield a list for each layer, to which each of its calls is added."""
    routes: dict[nn.Module, list[Route]] = {layer: [] for layer in layers}

    def record(layer: QExperts, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        tokens, weights = layer.routing(*args, *kwargs.values())
        routes[layer].append(Route(step.keep(tokens), step.keep(weights)))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        yield routes


def fit_experts(step: BlockStep, layer: QExperts, float_tokens: Sequence[Tensor]) -> Counter[str]:
    """Round every expert of `layer`, whose input in the float model was `float_tokens`, by call.

    Returns:
        The number of experts and of those that saw few tokens, for the run's report.
    """
    with recording_routes(step, [layer]) as routes_by_layer:
        for block_call in step.quantized_inputs:
            step.run(block_call)
    routes = routes_by_layer[layer]
    if not routes:
        return Counter()

    device = device_of(layer)
    quantized_tokens = [route.tokens for route in routes]
    call_lengths = [len(tokens) for tokens in quantized_tokens]
    routing = torch.cat([route.weights.float().abs() for route in routes]).cpu()
    mean_weight = routing[routing > 0].mean().nan_to_num(1)
    token_counts = step.sum((routing > 0).sum(0).to(device)).tolist()
    enough = _TOKENS_A_COLUMN * max(layer.matrices("down_proj")[0].shape)

    for slot, count in enumerate(token_counts):
        weights = routing[:, slot].clone()
        missing = max((enough - count) // step.processes.size, 0)
        unrouted = (weights == 0).nonzero()[:, 0]
        weights[unrouted[strided(len(unrouted), missing)]] = _BORROWED_WEIGHT * mean_weight
        is_used = weights > 0
        masks = is_used.split(call_lengths)
        _fit_expert(
            step,
            layer,
            slot,
            quantized_input=_select_tokens(quantized_tokens, masks, device),
            float_input=_select_tokens(float_tokens, masks, device),
            token_weights=(weights[is_used, None] / mean_weight).to(device),
        )
    with_few_tokens = sum(count < enough for count in token_counts)
    return Counter({"experts": len(token_counts), "experts with few tokens": with_few_tokens})


def _select_tokens(
    calls: Sequence[Tensor], masks: Sequence[Tensor], device: torch.device
) -> Tensor:
    """Return the rows of each call that its mask selects, joined on `device`."""
    selected = []
    for tokens, mask in zip(calls, masks, strict=True):
        selected.append(tokens[mask.to(tokens.device)].to(device))
    return torch.cat(selected)


def _fit_expert(
    step: BlockStep,
    layer: QExperts,
    slot: int,
    quantized_input: Tensor,
    float_input: Tensor,
    token_weights: Tensor,
) -> None:
    """Round an expert's up projection, and then its down projection on what the former gives."""

    def fit(matrix: Expert, x: Tensor, float_x: Tensor) -> None:
        accumulator = HessianAccumulator(Group((matrix,)))
        accumulator.add(x, float_x, token_weights)
        accumulator.solve(step)

    up, down = (Expert(module=layer, name=name, slot=slot) for name in layer.weight_names())
    float_inner = layer.activate(F.linear(float_input, up.weight(), up.bias))
    fit(up, quantized_input, float_input)
    quantized_inner = layer.activate(up.quantizer(quantized_input, up.weight(), up.bias, slot=slot))
    fit(down, quantized_inner, float_inner)
