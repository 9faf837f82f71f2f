"""Chooses Adam's learning rate for each parameter of a quantized model.

Adam moves each value by about its rate, so most rates are a share of the size of what they train.
"""

import statistics
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qat.methods.adapters import projections


class _Rate(NamedTuple):
    """A rate, and its factors for narrow formats, which lose more and have wider cells."""

    base: float
    below_4_bits: int = 1
    below_3_bits: int = 1

    def at(self, bits: float) -> float:
        if bits < 3:
            return self.base * self.below_3_bits
        if bits < 4:
            return self.base * self.below_4_bits
        return self.base


_WEIGHT_RATE = _Rate(1e-3, 3, 8)
_SCALE_MULTIPLIER_RATE = _Rate(3e-4, 10, 10)
_VECTOR_RATE = _Rate(4e-4, 4, 4)
_OTHER_RATE = _Rate(1e-4)
_LORA_RATE = 1e-3
_FLOAT_BITS = 32


@torch.no_grad()
def learning_rates(model: nn.Module, lr: float | None = None) -> dict[str, float]:
    """Return the rate of each trainable parameter, by name.

    If `lr` is given, it is the rate of all but the learned scale multipliers.
    """
    chosen: dict[Tensor, float] = {}
    layer_bits: list[float] = []
    for layer in projections(model):
        bits: float = _FLOAT_BITS
        if layer.spec.weight is not None:
            bits = layer.spec.weight.bits
        layer_bits.append(bits)
        size = _typical_size(layer.weight)
        chosen[layer.weight] = lr or _WEIGHT_RATE.at(bits) * size
        if layer.quantizer.adapter is None:
            continue
        for name, parameter in layer.quantizer.adapter.named_parameters():
            if name == "log_gain":
                chosen[parameter] = _SCALE_MULTIPLIER_RATE.at(bits)
            elif name == "up":
                chosen[parameter] = lr or _LORA_RATE * size
            else:
                chosen[parameter] = lr or _LORA_RATE

    median_bits = statistics.median_high(layer_bits or [_FLOAT_BITS])
    rates = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if parameter in chosen:
            rates[name] = chosen[parameter]
        elif lr:
            rates[name] = lr
        elif parameter.ndim < 2:
            rates[name] = _VECTOR_RATE.at(median_bits) * _typical_size(parameter)
        else:
            rates[name] = _OTHER_RATE.at(median_bits) * _typical_size(parameter)
    return rates


def _typical_size(parameter: Tensor) -> float:
    return nearest_half_octave(parameter.float().abs().mean().clamp(min=0.01))


def nearest_half_octave(size: Tensor) -> float:
    """Round a size to a half power of two, so that few rates differ."""
    return float(2 ** (size.log2() * 2).round().div(2))
