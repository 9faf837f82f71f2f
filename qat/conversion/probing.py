"""Checking that a model's code really calls the layers that were swapped in."""

from contextlib import ExitStack

import torch
from torch import nn

from qat.conversion.modes import quantized_layers
from qat.utils.batches import Batch, as_dict, call
from qat.utils.devices import device_of


@torch.no_grad()
def check_quantizers_run(model: nn.Module, batch: Batch) -> None:
    """Some models read a layer's `weight` and never call it, which would leave it in float."""
    # A routed expert may rightly get none of its tokens.
    idle = {
        layer: name for name, layer in quantized_layers(model).items() if "experts." not in name
    }
    with ExitStack() as stack:
        for layer in idle:
            stack.enter_context(
                layer.register_forward_pre_hook(lambda m, _: idle.pop(m, None) and None)
            )
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        call(model.eval(), as_dict(batch, device_of(model)))
    if idle:
        name = next(iter(idle.values()))
        raise ValueError(
            f"this model never calls {name} ({len(idle)} layers in all), so it would stay in "
            f"float; pass --exclude {name.rpartition('.')[2]}"
        )
