"""Checking that a model's code really calls the layers that were swapped in."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from qat.conversion.modes import quantized_layers
from qat.utils.batches import Batch, as_dict, call
from qat.utils.devices import device_of
from qat.utils.tables import generic_name
from qat.utils.tensors import map_tensors

logger = logging.getLogger(__name__)


@torch.no_grad()
def check_quantizers_run(model: nn.Module, batch: Batch) -> None:
    """Some models read a layer's `weight` and never call it, which would leave it in float."""
    # A routed expert may rightly get none of its tokens.
    idle = {
        layer: name for name, layer in quantized_layers(model).items() if "experts." not in name
    }
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        for layer in idle:
            stack.enter_context(
                layer.register_forward_pre_hook(lambda m, _: idle.pop(m, None) and None)
            )
        inputs = as_dict(batch, device_of(model))
        call(model.eval(), inputs)
        kinds: dict[str, list[nn.Module]] = {}
        for layer, name in idle.items():
            kinds.setdefault(generic_name(name), []).append(layer)
        if idle and _reads(model, list(idle), inputs):
            read = [kind for kind, layers in kinds.items() if _reads(model, layers, inputs)]
            raise ValueError(
                f"this model reads the weight of {read[0]} and never calls it, so it would stay "
                f"in float; pass --exclude '{','.join(read)}'"
            )
    if idle:
        message = "The data never reaches %d layers, such as %s. They are rounded without it."
        logger.warning(message, len(idle), next(iter(kinds)))


def _reads(model: nn.Module, layers: Iterable[nn.Module], inputs: dict[str, Tensor]) -> bool:
    """Whether NaN in their weights shows in the output."""
    found: list[bool] = []
    with ExitStack() as stack:
        for layer in layers:
            for name, weight in list(layer.named_parameters(recurse=False)):
                stack.callback(setattr, layer, name, weight)
                spoiled = weight.new_full((), torch.nan).expand(weight.shape)
                setattr(layer, name, nn.Parameter(spoiled))
        output = call(model, inputs)
    values = list(output.values()) if isinstance(output, dict) else output
    map_tensors(lambda tensor: found.append(bool(tensor.isnan().any())) or tensor, values)  # type: ignore[func-returns-value]
    return any(found)
