"""Fisher information: which errors of a layer's outputs or inputs the model's answers feel."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from qat.conversion.modes import evaluating, in_float
from qat.pipeline.placement import Placement
from qat.tasks.choosing import task_of
from qat.utils.batches import Batch, as_dict, even_batches
from qat.utils.devices import device_of, full_precision
from qat.utils.processes import Processes
from qat.utils.progress import progress

BATCH_TOKENS = 512  # whose activations backward holds
_BALANCING_ROUNDS = 3

Listener = Callable[[Tensor], Callable[[Tensor], None]]
"""From the input of a layer's call to what takes the gradient of its output."""


@contextmanager
def output_gradients(model: nn.Module, listeners: Mapping[nn.Module, Listener]) -> Iterator[None]:
    """The model runs in float, and backward finds only the gradients of activations."""

    def watch(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # a block that backward will load and run again
            return output
        output = output if output.requires_grad else output.detach().requires_grad_().clone()
        output.register_hook(listeners[layer](args[0].detach()))
        return output

    with evaluating(model), in_float(model), torch.enable_grad(), ExitStack() as stack:
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        for layer in listeners:
            stack.enter_context(layer.register_forward_hook(watch))
        yield


def output_fisher(
    model: nn.Module,
    placement: Placement,
    batches: Mapping[int, Batch],
    layers: Iterable[nn.Module],
) -> dict[nn.Module, Tensor]:
    """For each layer that runs, the sum of g gᵀ over the tokens. g is the gradient of its output
    for an answer that the float model draws itself. `batches` go by the seeds of their draws."""
    sums: dict[nn.Module, Tensor] = {}

    def add(layer: nn.Module, grad: Tensor) -> None:
        rows = grad.reshape(-1, grad.shape[-1]).float()
        with full_precision(grad.device, grad.dtype == torch.bfloat16):
            found = rows.T @ rows
        if layer in sums:
            sums[layer] += found.to(sums[layer].device)
        else:
            sums[layer] = placement.activations.keep(found)

    listeners: dict[nn.Module, Listener] = {
        layer: partial(lambda layer, _: partial(add, layer), layer) for layer in layers
    }
    _backpropagate(model, placement, batches, listeners)
    return sums


def input_balance(
    model: nn.Module,
    placement: Placement,
    batches: Mapping[int, Batch],
    layers: Iterable[nn.Module],
) -> dict[nn.Module, Tensor]:
    """For each layer, two sums over the tokens of its input x, whose gradient is g: of w x² and of
    g² / w, by channel. Dividing x by s, the fourth root of their ratio, minimises the sum of
    |x / s| |g s|: how much noise rounding adds, times how much the answers feel it."""
    sums: dict[nn.Module, Tensor] = {}

    def add(layer: nn.Module, x: Tensor, grad: Tensor) -> None:
        energy, felt = (t.reshape(-1, t.shape[-1]).float().square() for t in (x, grad))
        squared_s = energy.new_ones(energy.shape[1])
        for _ in range(_BALANCING_ROUNDS):  # w is |g s| / |x / s|, with this batch's own s
            noise, harm = (energy / squared_s).sum(1), (felt * squared_s).sum(1)
            w = (harm.sqrt() / noise.sqrt())[:, None]
            found = torch.stack([t.nan_to_num(0, 0, 0).sum(0) for t in (energy * w, felt / w)])
            squared_s = (relative(found[0]) / relative(found[1])).sqrt()
        sums[layer] = sums.get(layer, 0) + found

    def watch(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args[0].requires_grad:  # on the tensor, since all its readers get the same noise
            args[0].register_hook(partial(add, layer, args[0].detach()))

    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    layers = list(layers)
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(watch))
        sources = dict.fromkeys([*tables, *layers], lambda _: lambda _: None)
        _backpropagate(model, placement, batches, sources)
    return sums


def relative(energy: Tensor) -> Tensor:
    """Against the typical channel, and bounded so that a dead channel gets no extreme factor."""
    return (energy / energy.median().clamp(min=1e-30)).clamp(1e-3, 1e8)


def measured(
    measure: Callable[[Mapping[int, Batch]], dict[nn.Module, Tensor]],
    batches: Sequence[Batch],
    tokens: int,
    processes: Processes,
) -> dict[nn.Module, Tensor]:
    """This process's part of the sums over so many tokens, evenly spread through `batches`."""
    small = even_batches(batches, BATCH_TOKENS)
    total = sum(b["input_ids"].numel() if "input_ids" in b else BATCH_TOKENS for b in small)
    count = min(-(-tokens * len(small) // total), len(small))
    chosen = [n * len(small) // count for n in range(count)]
    ours = chosen[processes.rank :: processes.size]
    found = measure({n: small[n] for n in ours or chosen[:1]})
    return {layer: sums if ours else sums.zero_() for layer, sums in found.items()}


def _backpropagate(
    model: nn.Module,
    placement: Placement,
    batches: Mapping[int, Batch],
    listeners: Mapping[nn.Module, Listener],
) -> None:
    task = task_of(model)
    with output_gradients(model, listeners), placement.whole(model):
        for seed, batch in progress(batches.items(), "Fisher information"):
            found = task.predict(model, as_dict(batch, device_of(model)))
            task.drawn_loss(found, torch.Generator().manual_seed(seed)).backward()
