"""Measures Fisher information: how much an error at a layer changes the model's predictions.

It is the second moment of the gradient of the loss, for labels that are sampled from the float
model's own predictions. GPTQ weights a layer's outputs by it, as G in `gptq.py`, and smoothing
weights a layer's input channels.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from qat.conversion.modes import evaluating, in_float
from qat.pipeline.backward import backpropagate
from qat.pipeline.placement import Placement
from qat.tasks.choosing import task_of
from qat.utils.batches import Batch, Inputs, even_batches
from qat.utils.devices import full_precision
from qat.utils.processes import Processes

BATCH_TOKENS = 512
"""The tokens of one batch, whose activations the backward pass holds."""

_BALANCING_ROUNDS = 3

GradientHook = Callable[[Tensor], None]
Listener = Callable[[nn.Module, Tensor], GradientHook]
"""It is given a layer and the input of a call, and returns a hook for the output's gradient."""


def check_fisher_tokens(tokens: int) -> None:
    """Refuse a negative `fisher_tokens`."""
    if tokens < 0:
        raise ValueError(f"fisher_tokens is at least 0, not {tokens}")


def measure_on_sample(
    measure: Callable[[Mapping[int, Batch]], dict[nn.Module, Tensor]],
    batches: Sequence[Batch],
    tokens: int,
    processes: Processes,
) -> dict[nn.Module, Tensor]:
    """Return this process's part of the sums over `tokens` tokens, spread evenly over `batches`.

    `measure` is `output_fisher` or `input_balance`, with all arguments bound but the batches.
    """
    small_batches = even_batches(batches, BATCH_TOKENS)
    available = len(small_batches)
    all_tokens = sum(_token_count(batch) for batch in small_batches)
    count = min(-(-tokens * available // all_tokens), available)
    sample = [n * available // count for n in range(count)]
    own_indices = sample[processes.rank :: processes.size]
    if own_indices:
        return measure({index: small_batches[index] for index in own_indices})
    # A process without a batch of its own must still add zeros of the right shapes.
    sums = measure({sample[0]: small_batches[sample[0]]})
    return {layer: total.zero_() for layer, total in sums.items()}


def output_fisher(
    model: nn.Module,
    placement: Placement,
    batches: Mapping[int, Batch],
    layers: Iterable[nn.Module],
) -> dict[nn.Module, Tensor]:
    """Return, for each of `layers` that runs, the sum of g gᵀ over the tokens, as [out, out].

    g is the gradient of the layer's output. Each batch's key is the seed of its sampled labels.
    """
    sums: dict[nn.Module, Tensor] = {}

    def add(layer: nn.Module, grad: Tensor) -> None:
        rows = _float_rows(grad)
        with full_precision(grad.device, grad.dtype == torch.bfloat16):
            product = rows.T @ rows
        if layer in sums:
            sums[layer] += product.to(sums[layer].device)
        else:
            sums[layer] = placement.activations.keep(product)

    def listen(layer: nn.Module, x: Tensor) -> GradientHook:
        return partial(add, layer)

    _backpropagate(model, placement, batches, dict.fromkeys(layers, listen))
    return sums


def input_balance(
    model: nn.Module,
    placement: Placement,
    batches: Mapping[int, Batch],
    layers: Iterable[nn.Module],
) -> dict[nn.Module, Tensor]:
    """Return, for each of `layers`, the two sums by channel that smoothing balances, as [2, in].

    With x the layer's input and g its gradient, rounding x / s adds noise in proportion to |x / s|,
    and the loss responds to it in proportion to |g s|. The sums are those of w x² and of g² / w
    over the tokens, where w = |g s| / |x / s|. The fourth root of their ratio is the s that
    minimises the sum of |x / s| |g s|. Each batch's key is the seed of its sampled labels.
    """
    layers = list(layers)
    sums: dict[nn.Module, Tensor] = {}

    def add(layer: nn.Module, x: Tensor, grad: Tensor) -> None:
        sums[layer] = sums.get(layer, 0) + _balanced_sums(x, grad)

    def watch_input(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        x = args[0]
        if torch.is_grad_enabled() and x.requires_grad:
            # The hook is on the tensor, since all the layers that read it get the same noise.
            x.register_hook(partial(add, layer, x.detach()))

    def ignore(layer: nn.Module, x: Tensor) -> GradientHook:
        return lambda grad: None

    # The output of a module with a listener needs a gradient, and so does all that follows it.
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(watch_input))
        _backpropagate(model, placement, batches, dict.fromkeys([*embeddings, *layers], ignore))
    return sums


def relative_to_median(energy: Tensor) -> Tensor:
    """Divide by the median channel, within bounds that give a dead channel no extreme factor."""
    return (energy / energy.median().clamp(min=1e-30)).clamp(1e-3, 1e8)


@contextmanager
def output_gradients(model: nn.Module, listeners: Mapping[nn.Module, Listener]) -> Iterator[None]:
    """Show each layer's listener its calls, and the gradients of their outputs.

    Meanwhile the model runs in float, and a backward pass computes no parameter's gradient.
    """

    def watch_output(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # The backward pass will run this block again.
            return output
        if not output.requires_grad:
            # The clone is no leaf, so the model may change it in place.
            output = output.detach().requires_grad_().clone()
        output.register_hook(listeners[layer](layer, args[0].detach()))
        return output

    with evaluating(model), in_float(model), torch.enable_grad(), ExitStack() as stack:
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        for layer in listeners:
            stack.enter_context(layer.register_forward_hook(watch_output))
        yield


def _backpropagate(
    model: nn.Module,
    placement: Placement,
    batches: Mapping[int, Batch],
    listeners: Mapping[nn.Module, Listener],
) -> None:
    task = task_of(model)
    seeds = list(batches)

    def sampled_loss(index: int, inputs: Inputs) -> Tensor:
        logits = task.predict(model, inputs)
        return task.drawn_loss(logits, torch.Generator().manual_seed(seeds[index]))

    with output_gradients(model, listeners):
        backpropagate(model, placement, list(batches.values()), sampled_loss, "Fisher information")


def _balanced_sums(x: Tensor, grad: Tensor) -> Tensor:
    """Return one batch's part of `input_balance`. Since w depends on s, the two are iterated."""
    energy = _float_rows(x).square()
    fisher = _float_rows(grad).square()
    squared_s = energy.new_ones(energy.shape[1])
    for _ in range(_BALANCING_ROUNDS):
        noise = (energy / squared_s).sum(1)
        response = (fisher * squared_s).sum(1)
        w = (response.sqrt() / noise.sqrt())[:, None]
        energy_sum = (energy * w).nan_to_num(0, 0, 0).sum(0)
        fisher_sum = (fisher / w).nan_to_num(0, 0, 0).sum(0)
        squared_s = (relative_to_median(energy_sum) / relative_to_median(fisher_sum)).sqrt()
    return torch.stack([energy_sum, fisher_sum])


def _float_rows(values: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1]).float()


def _token_count(batch: Mapping[str, Tensor]) -> int:
    """Return the tokens of a batch. One of images or sound counts as a full batch of text."""
    if "input_ids" in batch:
        return batch["input_ids"].numel()
    return BATCH_TOKENS
