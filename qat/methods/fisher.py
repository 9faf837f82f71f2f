"""The Fisher information of layers' outputs: which of their errors the model's answers feel."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from qat.conversion.modes import evaluating, in_float
from qat.storage.stores import WeightStore
from qat.tasks.choosing import task_of
from qat.utils.batches import Batch, as_dict
from qat.utils.devices import device_of, full_precision
from qat.utils.progress import progress
from qat.utils.scratch import Scratch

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
    model: nn.Module, store: WeightStore, batches: Mapping[int, Batch], layers: Iterable[nn.Module]
) -> dict[nn.Module, Tensor]:
    """For each layer that runs, the sum of g gᵀ over the tokens. g is the gradient of its output
    for an answer that the float model draws itself. `batches` go by the seeds of their draws."""
    task, scratch = task_of(model), Scratch(store.activation_bytes)
    sums: dict[nn.Module, Tensor] = {}

    def add(layer: nn.Module, grad: Tensor) -> None:
        rows = grad.reshape(-1, grad.shape[-1]).float()
        with full_precision(grad.device, grad.dtype == torch.bfloat16):
            found = rows.T @ rows
        if layer in sums:
            sums[layer] += found.to(sums[layer].device)
        else:
            sums[layer] = scratch.keep(found)

    listeners: dict[nn.Module, Listener] = {
        layer: partial(lambda layer, _: partial(add, layer), layer) for layer in layers
    }
    with store.running(model), output_gradients(model, listeners):
        for seed, batch in progress(batches.items(), "Fisher information"):
            found = task.predict(model, as_dict(batch, device_of(model)))
            task.drawn_loss(found, torch.Generator().manual_seed(seed)).backward()
    return sums
