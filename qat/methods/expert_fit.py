"""GPTQ for each expert of a mixture, on the tokens that are routed to it.

A token's weight D in the objective of `gptq.py` is its routing weight, over the layer's mean one.

Experts are fitted in batches, as many as memory allows, so that the number of operations and of
waits for the device does not grow with theirs. The host decides which tokens each one gets.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qat.layers.experts import QExperts
from qat.methods.layer_fit import HessianAccumulator
from qat.methods.rounding import peak_bytes
from qat.pipeline.block_step import BlockStep
from qat.pipeline.managed import Managed
from qat.qtypes.hadamard import rotate_channels
from qat.qtypes.ops import quantize
from qat.structure.matrices import ExpertBatch, Group
from qat.utils.devices import device_of, free_memory

# An expert with fewer tokens for each column borrows some that were routed to other experts.
_TOKENS_A_COLUMN = 2
# A borrowed token gets this share of the mean routing weight.
_BORROWED_WEIGHT = 0.5
# Each expert of a batch adds so many tokens to its sums at once.
_TOKENS_AT_ONCE = 1024
# A CPU gains nothing from batches, but for experts so small that Python takes most of the time.
_BATCH_BYTES_ON_CPU = 2**26
# Elsewhere a batch takes at most one part in so many of the device's memory.
_PARTS_OF_MEMORY = 4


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

    enough = _TOKENS_A_COLUMN * max(layer.stacked("down_proj").shape[1:])
    weights, counts = _token_weights(step, routes, enough)
    quantized_tokens = [route.tokens for route in routes]
    for slots in _batches(step, layer, counts.clamp(min=enough), weights.shape[1]):
        tokens = _BatchTokens(weights[slots], quantized_tokens, float_tokens, device_of(layer))
        _fit_batch(step, layer, slots.to(device_of(layer)), tokens)
        del tokens
    with_few_tokens = int((counts < enough).sum())
    return Counter({"experts": len(counts), "experts with few tokens": with_few_tokens})


def _token_weights(step: BlockStep, routes: Sequence[Route], enough: int) -> tuple[Tensor, Tensor]:
    """Return D for each expert, as [experts, tokens], and how many tokens were routed to each.

    Both are on the host. The counts cover all processes, and no weight depends on their number.
    """
    device = device_of(step.block)

    def summed(values: Tensor) -> Tensor:
        return step.sum(values.to(device)).cpu()

    routing = torch.cat([route.weights.cpu() for route in routes]).float().abs_().T
    is_unrouted = routing == 0
    counts, unrouted_counts = summed(torch.stack(((routing > 0).sum(1), is_unrouted.sum(1))))
    mean_weight = (summed(routing.sum()) / counts.sum()).nan_to_num(1)

    borrowed_shares = (enough - counts) / unrouted_counts.clamp(min=1)
    is_borrowed = is_unrouted & (_lots(step, routes) < borrowed_shares[:, None])
    return routing.div_(mean_weight).masked_fill_(is_borrowed, _BORROWED_WEIGHT), counts


def _lots(step: BlockStep, routes: Sequence[Route]) -> Tensor:
    """Return a number in [0, 1) for each token. Those below any bound are spread evenly."""
    lots = []
    for index, route in enumerate(routes):
        call = index * step.processes.size + step.processes.rank  # as one process would count it
        positions = torch.arange(len(route.tokens), dtype=torch.float64)
        lots.append(positions * (5**0.5 - 1) / 2 + call * 2**0.5)
    return torch.cat(lots).frac()


def _batches(step: BlockStep, layer: QExperts, counts: Tensor, own_tokens: int) -> Iterator[Tensor]:
    """Yield the slots of each batch, from the expert with the most tokens to that with the fewest.

    Every process gets the same batches, each with an expert for every process if enough are left.
    """
    processes = step.processes
    room = _room_for_batch(step, device_of(layer))
    all_tokens = int(step.sum(torch.tensor(own_tokens, device=device_of(layer))))
    counts, slots = counts.sort(descending=True, stable=True)
    start = 0
    while start < len(slots):
        tokens = int(counts[start]) // processes.size
        size = max(batch_size(layer, room, tokens, all_tokens // processes.size), processes.size)
        yield slots[start : start + size]
        start += size


def _room_for_batch(step: BlockStep, device: torch.device) -> int:
    """Return the bytes that a batch may take, in the process that has the least to spare."""
    if device.type == "cpu":
        return _BATCH_BYTES_ON_CPU
    memory = free_memory(device)
    if isinstance(step.placement, Managed):
        memory = step.placement.layout.memory
    spare = memory
    module = torch.get_device_module(device)
    if hasattr(module, "memory_allocated"):
        spare -= module.memory_allocated(device)
    room = max(min(memory // _PARTS_OF_MEMORY, spare // 2), 1)
    # The size of a batch can change a last bit, so it must not follow each change in free memory.
    room = 2 ** (room.bit_length() - 1)
    return -int(step.processes.max(torch.tensor(-room, device=device)))


def batch_size(layer: QExperts, room: int, tokens: int, all_tokens: int) -> int:
    """Return how many experts fit `room` bytes, if each has `tokens` of the layer's tokens."""
    up_shape, down_shape = (layer.stacked(name).shape[1:] for name in layer.weight_names())
    inner, width = up_shape
    sums = 8 * max(width, down_shape[1]) ** 2 + 8 * inner * width
    summing = sums + min(tokens, _TOKENS_AT_ONCE) * (28 * width + 20 * inner)
    float_up = 4 * inner * width
    working = float_up + max(summing, peak_bytes(*up_shape), peak_bytes(*down_shape))
    # A token is held in both flows, and only once however many of the experts have it.
    token_bytes = 8 * width
    with_own_tokens = room // (working + tokens * token_bytes)
    with_all_tokens = (room - all_tokens * token_bytes) // working
    return max(with_own_tokens, with_all_tokens)


class _BatchTokens:
    """The tokens of a batch of experts, in both flows, as tensors [experts, tokens, ...]."""

    def __init__(
        self,
        weights: Tensor,
        quantized_calls: Sequence[Tensor],
        float_calls: Sequence[Tensor],
        device: torch.device,
    ) -> None:
        """`weights` is D, as [experts, tokens]. Experts with more tokens should come first."""
        is_needed = (weights > 0).any(0)
        masks = is_needed.split([len(tokens) for tokens in quantized_calls])
        needed = [mask.nonzero()[:, 0] for mask in masks]
        self._quantized = _select_tokens(quantized_calls, needed, device)
        self._float = _select_tokens(float_calls, needed, device)

        weights = weights[:, is_needed]
        is_used = weights > 0
        counts = is_used.sum(1)
        # No expert is padded to less than a later one, so those with tokens left are the first.
        self._lengths = counts.flip(0).cummax(0).values.flip(0).tolist()
        positions = is_used.argsort(dim=1, descending=True, stable=True)[:, : self._lengths[0]]
        self._weights = weights.gather(1, positions)[..., None].to(device)
        self._positions = positions.to(device)

    def parts(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the quantized inputs, the float inputs and D, for some tokens of the first experts.

        A part ends once half of its experts have no tokens left, so at most half of it is padding.
        """
        start = 0
        while start < self._lengths[0]:
            experts = sum(length > start for length in self._lengths)
            most_tokens = _TOKENS_AT_ONCE * len(self._lengths) // experts
            end = min(start + most_tokens, self._lengths[experts // 2])
            positions = self._positions[:experts, start:end]
            weights = self._weights[:experts, start:end]
            # Padding is zeroed, so that it reaches no amax.
            x = self._quantized[positions].masked_fill_(weights == 0, 0)
            yield x, self._float[positions], weights
            start = end


def _select_tokens(calls: Sequence[Tensor], rows: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return the given rows of each call, joined on `device`."""
    selected = [tokens[own].to(device) for tokens, own in zip(calls, rows, strict=True)]
    return torch.cat(selected)


def _fit_batch(step: BlockStep, layer: QExperts, slots: Tensor, tokens: _BatchTokens) -> None:
    """Round the experts' up projections, and then their down projections on what those give."""
    up, down = (ExpertBatch(module=layer, name=name, slots=slots) for name in layer.weight_names())
    float_up = up.weight()
    accumulator = HessianAccumulator(Group((up,)))
    for x, float_x, weights in tokens.parts():
        accumulator.add(x, float_x, weights)
    accumulator.solve(step)
    del accumulator

    rounded_up = _rounded_weights(up)
    accumulator = HessianAccumulator(Group((down,)))
    for x, float_x, weights in tokens.parts():
        inner = _inner(layer, _quantized_outputs(up, x, rounded_up)).where(weights > 0, 0)
        accumulator.add(inner, _inner(layer, _outputs(float_x, float_up, up.bias)), weights)
    del float_up, rounded_up
    accumulator.solve(step)


def _rounded_weights(batch: ExpertBatch) -> Tensor:
    """Return the weights by which these experts multiply their rotated inputs."""
    spec = batch.quantizer.spec
    latent = rotate_channels(batch.weight(), spec.rotation)
    if spec.weight is None:
        return latent
    amax = batch.frozen("weight_range")
    ranges = batch.frozen("block_ranges")
    return quantize(latent, spec.weight, whole_range=amax, block_ranges=ranges)


def _quantized_outputs(batch: ExpertBatch, x: Tensor, rounded_weights: Tensor) -> Tensor:
    quantizer = batch.quantizer
    y = _outputs(batch.quantized_rows(x), rounded_weights, batch.bias)
    qtype = quantizer.spec.output
    if qtype is None:
        return y
    return quantize(y, qtype, whole_range=quantizer.activation_range("output_range", y, qtype))


def _outputs(x: Tensor, weights: Tensor, biases: Tensor | None) -> Tensor:
    """Return the products of the first experts, as many as `x` has inputs for."""
    weights = weights[: len(x)]
    if biases is None:
        return torch.bmm(x, weights.mT)
    return torch.baddbmm(biases[: len(x), None], x, weights.mT)


def _inner(layer: QExperts, y: Tensor) -> Tensor:
    """Apply the layer's activation, which may expect a matrix, to [experts, tokens, out]."""
    return layer.activate(y.flatten(0, 1)).unflatten(0, y.shape[:2])
