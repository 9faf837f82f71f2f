"""Choosing what trains, and the learning rate of each kind of parameter."""

import statistics

import torch
from torch import Tensor, nn

from qat.layers.adapter import Adapter
from qat.layers.linear import Projection
from qat.qtypes import QType
from qat.qtypes.hadamard import rotate_channels
from qat.utils.scratch import Scratch

MODES = ("all", "scales", "lora")
# Adam moves each value by about its rate, so the rates follow the size of what they train.
RATES = {"weight": 1e-3, "gain": 3e-4, "vector": 4e-4, "lora": 1e-3, "other": 1e-4}
# Times those, below 4 bits and below 3: more is lost, in wider cells.
_COARSE = {"weight": (3, 8), "gain": (10, 10), "vector": (4, 4)}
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
    if trainable == "lora" and rank < 1:
        raise ValueError(f"a LoRA rank is at least 1, not {rank}")
    layers = [m for m in model.modules() if isinstance(m, Projection)]
    if any(layer.quantizer.adapter is not None for layer in layers):
        raise ValueError("this model has adapters already; call merge_adapters first")
    uses = [id(p) for _, p in model.named_parameters(remove_duplicate=False)]
    layers = [layer for layer in layers if uses.count(id(layer.weight)) == 1]  # merging would leak

    for owner in model.modules() if trainable != "all" else ():
        for parameter in owner.parameters(recurse=False):
            if parameter.ndim > 1 and parameter.requires_grad:
                # On its owner, so that merging any module around it finds it.
                vars(owner).setdefault(_FROZEN, []).append(parameter.requires_grad_(False))
    with torch.no_grad():  # a scale that is shared must not move with one of its weights
        wholes = [m.quantizer.tensor_amax(m.quantizer.latent(m.matrix())[0]) for m in layers]
    for layer, whole in zip(layers, wholes, strict=True):
        quantizer = layer.quantizer
        # A coded scale moves in steps too coarse to pay for itself while the weights train.
        free = quantizer.block_ranges is not None and _has_fine_scales(quantizer.spec.weight)
        if trainable != "all" or free:
            quantizer.weight_range = whole
            used_rank = rank if trainable == "lora" else 0
            quantizer.adapter = Adapter(layer.matrix(), quantizer.spec.weight, used_rank)


@torch.no_grad()
def merge_adapters(model: nn.Module) -> None:
    """Fold the adapters into the weights and scales, and unfreeze what they froze.

    No logit changes. A model without adapters stays as it is.

    Args:
        model: What `add_adapters` was given, a part of it, or a module around it.
    """
    scratch = Scratch()
    for layer in model.modules():
        if isinstance(layer, Projection) and layer.quantizer.adapter is not None:
            quantizer = layer.quantizer
            latent, quantizer.block_ranges = quantizer.latent(layer.matrix())
            was_compact, quantizer.adapter = hasattr(quantizer.adapter, "compact"), None
            if quantizer.spec.rotation:
                # Rotating there and back is not exact, so keep clear of the rounding boundaries.
                rounded = quantizer.round(latent)
                latent = rotate_channels(latent.lerp(rounded, 2**-10), quantizer.spec.rotation)
            if was_compact:  # in fp32 the weights may not fit where they trained
                layer.weight.data = scratch.keep(layer.from_matrices([latent], layer.weight.shape))
            else:
                layer.matrix().copy_(latent)
        for parameter in vars(layer).pop(_FROZEN, ()):
            parameter.requires_grad_(True)


@torch.no_grad()
def learning_rates(model: nn.Module, lr: float | None = None) -> dict[str, float]:
    """By parameter name. `lr` is the rate of all but the scales, or None to choose."""
    rates, bits = dict[Tensor, float](), list[float]()
    for layer in (module for module in model.modules() if isinstance(module, Projection)):
        bits.append(32 if layer.spec.weight is None else layer.spec.weight.bits)
        size = _size(layer.weight)
        rates[layer.weight] = lr or _rate("weight", bits[-1]) * size
        adapter = layer.quantizer.adapter
        for name, parameter in adapter.named_parameters() if adapter is not None else ():
            lora = lr or RATES["lora"] * (size if name == "up" else 1)
            rates[parameter] = _rate("gain", bits[-1]) if name == "log_gain" else lora
    mostly = statistics.median_high(bits or [32])
    return {
        name: rates.get(p) or lr or _rate("vector" if p.ndim < 2 else "other", mostly) * _size(p)
        for name, p in model.named_parameters()
        if p.requires_grad
    }


def _rate(kind: str, bits: float) -> float:
    return RATES[kind] * (_COARSE[kind][bits < 3] if bits < 4 and kind in _COARSE else 1)


def _has_fine_scales(qtype: QType | None) -> bool:
    return qtype is not None and qtype.format.rule.is_float


def _size(parameter: Tensor) -> float:
    """The mean magnitude, to the nearest half power of two so that there are few groups."""
    return float(2 ** (parameter.float().abs().mean().clamp(min=0.01).log2() * 2).round().div(2))
