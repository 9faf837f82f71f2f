"""Checks that a model's code really calls the layers that were swapped in."""

import logging
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from qat.conversion.modes import eval_mode, quantized_layers
from qat.utils.batches import Batch, Inputs, as_dict, call
from qat.utils.devices import device_of
from qat.utils.tables import generic_name
from qat.utils.tensors import map_tensors

logger = logging.getLogger(__name__)


@torch.no_grad()
def check_quantizers_run(
    model: nn.Module, batch: Batch, *, skip: Collection[nn.Module] = ()
) -> None:
    """Refuse a model that reads a quantized layer's `weight` and never calls the layer.

    Such a layer would train in float and ship rounded. One that the batch does not reach at all
    only gets a warning.

    Args:
        model: A prepared model.
        batch: The inputs to run it on.
        skip: Blocks whose layers are not expected to run, because something stands in for them.
    """
    inputs = as_dict(batch, device_of(model))
    with eval_mode(model):
        uncalled = _uncalled_layers(model, inputs, _expected_layers(model, skip))
        if not uncalled:
            return
        # A layer's kind is its name without indices, which is a pattern for --exclude.
        by_kind: dict[str, list[nn.Module]] = {}
        for name, layer in uncalled.items():
            by_kind.setdefault(generic_name(name), []).append(layer)
        if _reads_weights(model, uncalled.values(), inputs):
            read = [kind for kind in by_kind if _reads_weights(model, by_kind[kind], inputs)]
            raise ValueError(
                f"this model reads the weight of {read[0]} and never calls it, so it would stay "
                f"in float; pass --exclude '{','.join(read)}'"
            )
    message = "The data never reaches %d layers, such as %s. They are rounded without it."
    logger.warning(message, len(uncalled), next(iter(by_kind)))


def _expected_layers(model: nn.Module, skip: Collection[nn.Module]) -> dict[str, nn.Module]:
    """Return the quantized layers that a batch should reach. A routed expert may get no token."""
    skipped = {module for block in skip for module in block.modules()}
    return {
        name: layer
        for name, layer in quantized_layers(model).items()
        if layer not in skipped and "experts." not in name
    }


def _uncalled_layers(
    model: nn.Module, inputs: Inputs, layers: Mapping[str, nn.Module]
) -> dict[str, nn.Module]:
    """Run the model, and return those of `layers` that it did not call."""
    called: set[nn.Module] = set()

    def note_call(layer: nn.Module, args: object) -> None:
        called.add(layer)

    with ExitStack() as hooks:
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_pre_hook(note_call))
        call(model, inputs)
    return {name: layer for name, layer in layers.items() if layer not in called}


def _reads_weights(model: nn.Module, layers: Iterable[nn.Module], inputs: Inputs) -> bool:
    """Return whether NaN in the weights of `layers` shows in the model's output."""
    with ExitStack() as restore:
        for layer in layers:
            for name, weight in list(layer.named_parameters(recurse=False)):
                restore.callback(setattr, layer, name, weight)
                all_nan = weight.new_full((), torch.nan).expand(weight.shape)
                setattr(layer, name, nn.Parameter(all_nan))
        output = call(model, inputs)
    return _has_nan(output)


def _has_nan(output: object) -> bool:
    has_nan = False

    def inspect(tensor: Tensor) -> Tensor:
        nonlocal has_nan
        has_nan |= bool(tensor.isnan().any())
        return tensor

    if isinstance(output, dict):  # transformers' outputs are dicts that cannot be updated
        output = list(output.values())
    map_tensors(inspect, output)
    return has_nan
