"""Freezing the per-tensor scales of activations and weights."""

import logging
from collections.abc import Iterable
from functools import partial

import torch
from torch import nn

from qat.conversion.modes import evaluating, tensor_scaled
from qat.layers.linear import Projection
from qat.pipeline.forward import each_output
from qat.storage.stores import WeightStore
from qat.tasks.heads import has_plain_head, logits_of
from qat.utils.batches import Batch, call, each_batch, unpadded_rows
from qat.utils.progress import progress

logger = logging.getLogger(__name__)


def calibrate_inputs(model: nn.Module, batches: Iterable[Batch]) -> None:
    """Freeze each per-tensor activation scale, such as NVFP4's, at the largest range in `batches`.

    Until then these scales follow each batch, so a token's result depends on its neighbours.
    Calling this again starts afresh.

    Args:
        model: A prepared model. Nothing happens if it has no such scale.
        batches: `input_ids` tensors, or dicts of model inputs. Padding is ignored.

    Raises:
        ValueError: There are no batches, or they reach no quantized layer.
    """
    freeze_input_scales(model, WeightStore(), batches)


@torch.no_grad()
def freeze_input_scales(model: nn.Module, store: WeightStore, batches: Iterable[Batch]) -> None:
    keepers = tensor_scaled(model)
    if not keepers:
        return
    rows = [row for b in each_batch(batches, torch.device("cpu")) for row in unpadded_rows(b)]
    seen: dict[str, dict[str, torch.Tensor]] = {name: {} for name in keepers}
    try:
        for name, keeper in keepers.items():
            keeper.observed = seen[name]
        forward = partial(logits_of if has_plain_head(model) else call, model)
        with evaluating(model):
            outputs = each_output(model, store, rows, forward) if rows else ()
            for _ in progress(outputs, "Input scales", total=len(rows)):
                pass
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


@torch.no_grad()
def freeze_tensor_scales(model: nn.Module) -> None:
    """Those of the linear layers' weights, at the values that they have now."""
    layers = [module for module in model.modules() if isinstance(module, Projection)]
    wholes = [m.quantizer.tensor_amax(m.quantizer.latent(m.matrix())[0]) for m in layers]
    for layer, whole in zip(layers, wholes, strict=True):
        layer.quantizer.weight_range = whole
