"""Freezing the per-tensor scales of activations."""

import logging
from collections.abc import Iterable

import torch
from torch import nn

from qat.conversion.modes import evaluating, tensor_scaled
from qat.utils.batches import Batch, call, each_batch, unpadded_rows
from qat.utils.devices import device_of
from qat.utils.progress import progress

logger = logging.getLogger(__name__)


@torch.no_grad()
def calibrate_inputs(model: nn.Module, batches: Iterable[Batch]) -> None:
    """Freeze each per-tensor activation scale, such as NVFP4's, at the largest range in `batches`.

    Until then these scales follow each batch, so a token's result depends on its neighbours.
    Padding is ignored, and calling this again starts afresh.
    """
    keepers = tensor_scaled(model)
    if not keepers:
        return
    seen: dict[str, dict[str, torch.Tensor]] = {name: {} for name in keepers}
    try:
        for name, keeper in keepers.items():
            keeper.observed = seen[name]
        with evaluating(model):
            for batch in each_batch(progress(batches, "Input scales"), device_of(model)):
                for row in unpadded_rows(batch):
                    call(model, row)
    finally:
        for keeper in keepers.values():
            keeper.observed = None
    if not any(seen.values()):
        raise ValueError("the batches reached no quantized layer; are they all padding?")
    for name, keeper in keepers.items():
        for buffer, found in seen[name].items():
            with torch.inference_mode(False):  # training must be able to save it for backward
                setattr(keeper, buffer, found.clone())
    if idle := [name for name in keepers if not seen[name]]:
        logger.warning("These never ran, so their scales stay dynamic: %s", ", ".join(idle))
