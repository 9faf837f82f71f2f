"""Chooses what trains: the weights, their scales, or low-rank updates beside the scales."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from qat.layers.adapter import Adapter
from qat.layers.linear import Projection
from qat.layers.quantizer import Quantizer
from qat.qtypes.hadamard import rotate_channels
from qat.utils.scratch import Scratch

MODES = ("all", "scales", "lora")
# The attribute in which a module lists those of its own parameters that `add_adapters` froze.
# Merging then finds them from any module around it.
_FROZEN = "_frozen_for_adapters"


def add_adapters(model: nn.Module, trainable: str = "all", rank: int = 16) -> None:
    """Make the scales of the quantized linear layers learnable, and choose what else trains.

    Finish with `merge_adapters`.

    Args:
        model: A prepared model, or a part of one. It is changed in place.
        trainable: "all" leaves every parameter as it is. "scales" freezes all but norms and biases,
            as EfficientQAT's second phase does. "lora" adds to those a low-rank update that is
            quantized together with each weight, as in LR-QAT.
        rank: The rank of that update.

    Raises:
        ValueError: `trainable` is unknown, `rank` is below 1, or the model has adapters already.
    """
    if trainable not in MODES:
        raise ValueError(f"trainable must be one of {', '.join(MODES)}, not {trainable!r}")
    if trainable != "lora":
        rank = 0
    elif rank < 1:
        raise ValueError(f"a LoRA rank is at least 1, not {rank}")
    layers = projections(model)
    if any(layer.quantizer.adapter is not None for layer in layers):
        raise ValueError("this model has adapters already; call merge_adapters first")
    # A shared weight gets no adapter, since merging it would change the weight's other readers.
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    layers = [layer for layer in layers if uses[id(layer.weight)] == 1]

    if trainable != "all":
        _freeze_matrices(model)
    for layer, amax in zip(layers, tensor_amaxes(layers), strict=True):
        quantizer = layer.quantizer
        if trainable != "all" or _scales_learn_beside_weights(quantizer):
            # A tensor scale that is shared must not move with one of its weights.
            quantizer.weight_range = amax
            quantizer.adapter = Adapter(layer.matrix(), quantizer.spec.weight, rank)


@torch.no_grad()
def merge_adapters(model: nn.Module) -> None:
    """Fold the adapters into the weights and scales, and unfreeze what they froze.

    No logit changes. A model without adapters stays as it is.

    Args:
        model: What `add_adapters` was given, a part of it, or a module around it.
    """
    scratch = Scratch()
    for module in model.modules():
        if isinstance(module, Projection) and module.quantizer.adapter is not None:
            _merge(module, scratch)
        for parameter in vars(module).pop(_FROZEN, ()):
            parameter.requires_grad_(True)


def projections(model: nn.Module) -> list[Projection]:
    """Return the model's converted linear layers."""
    return [module for module in model.modules() if isinstance(module, Projection)]


@torch.no_grad()
def tensor_amaxes(layers: Sequence[Projection]) -> list[Tensor | None]:
    """Return the amax behind each weight's tensor scale, or None where its format has none."""
    amaxes = []
    for layer in layers:
        latent, _ = layer.quantizer.latent(layer.matrix())
        amaxes.append(layer.quantizer.tensor_amax(latent))
    return amaxes


def _freeze_matrices(model: nn.Module) -> None:
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.ndim > 1 and parameter.requires_grad:
                parameter.requires_grad_(False)
                vars(module).setdefault(_FROZEN, []).append(parameter)


def _scales_learn_beside_weights(quantizer: Quantizer) -> bool:
    """Return whether the scales were searched, and are floats.

    A coded scale moves in steps too coarse to pay for itself while the weights train.
    """
    qtype = quantizer.spec.weight
    return quantizer.block_ranges is not None and qtype is not None and qtype.format.rule.is_float


def _merge(layer: Projection, scratch: Scratch) -> None:
    quantizer = layer.quantizer
    latent, block_ranges = quantizer.latent(layer.matrix())
    was_compact = hasattr(quantizer.adapter, "compact")
    quantizer.block_ranges = block_ranges
    quantizer.adapter = None
    if quantizer.spec.rotation:
        # Rotating there and back is not exact, so keep clear of the rounding boundaries.
        rounded = quantizer.round(latent)
        latent = rotate_channels(latent.lerp(rounded, 2**-10), quantizer.spec.rotation)
    if was_compact:  # In fp32 the weights may not fit the device on which they trained.
        layer.weight.data = scratch.keep(layer.from_matrices([latent], layer.weight.shape))
    else:
        layer.matrix().copy_(latent)
