"""The learning rates of distillation, in grid steps, for a run of a given length.

Near the float model a weight's gradient is mostly noise. Under Adam its latent value then walks at
random, by about rate x sqrt(steps). A code that such a walk flips does harm, so the walk must stay
short, and the rate falls with the root of the steps. More tokens for each weight make more of the
flips right ones, and so allow a longer walk, up to a limit.
"""

import math
from functools import cache

import torch
from torch import Tensor, nn

from qat.layers.linear import Projection, QConv1D
from qat.methods.adapters import projections
from qat.methods.rates import learning_rates, nearest_half_octave
from qat.qtypes import QType, fake_quantize

_WALK = 0.24
"""Rate x sqrt(steps), in grid steps, is this times a power of the tokens for each weight."""
_WALK_EXPONENT = 0.25
_MOST_TOKENS_A_WEIGHT = 0.125
"""More do not lengthen the walk. One that is too long costs far more than one that is too short."""
_MOST_TOKENS_WITH_COARSE_INPUTS = 1
"""Beside the noise of rounded inputs, a wrong flip does less harm."""
_FEWEST_STEPS = 64
"""A shorter run gets the rate of so many steps, since Adam's first steps all point one way."""
_LARGEST_RATE = 0.015
_USUAL_RATE = 0.004
"""The rate in grid steps beside which `learning_rates` suits the scales, norms and biases."""
_LORA_SHARE = 0.2
"""A low-rank update moves many weights at once, and so flips more codes at the same rate."""
_LARGEST_FACTOR = 16
_FINEST_BITS = 5
"""A finer grid is not what limits a model, so its weights keep the rate of `learning_rates`."""


def grid_rate(steps: int, tokens_a_weight: float, coarse_inputs: bool = False) -> float:
    """Return the peak rate of a latent weight, in grid steps."""
    most_tokens = _MOST_TOKENS_A_WEIGHT
    if coarse_inputs:
        most_tokens = _MOST_TOKENS_WITH_COARSE_INPUTS
    walk: float = _WALK * min(tokens_a_weight, most_tokens) ** _WALK_EXPONENT
    return min(walk / math.sqrt(max(steps, _FEWEST_STEPS)), _LARGEST_RATE)


@torch.no_grad()
def distillation_rates(model: nn.Module, steps: int, tokens: int) -> dict[str, float]:
    """Return the rate of each trainable parameter, by name, for `tokens` in so many `steps`."""
    usual = learning_rates(model)
    layers = [layer for layer in projections(model) if _is_coarse(layer.spec.weight)]
    if not layers:
        return usual
    weights = sum(layer.weight.numel() for layer in layers)
    coarse_inputs = 2 * sum(_is_coarse(layer.spec.input) for layer in layers) > len(layers)
    rate = grid_rate(steps, tokens / weights, coarse_inputs)

    of_latents: dict[Tensor, float] = {}
    for layer in layers:
        of_latents[layer.weight] = rate * _grid_step(layer)
        if layer.spec.weight is not None and layer.spec.weight.bits < 3:
            of_latents[layer.weight] *= 2  # So much is lost there that the gradient is less noisy.
        up = getattr(layer.quantizer.adapter, "up", None)
        if up is not None:
            of_latents[up] = _LORA_SHARE * of_latents[layer.weight]

    factor = math.sqrt(rate / _USUAL_RATE)
    parameters = dict(model.named_parameters())
    return {name: of_latents.get(parameters[name], factor * usual[name]) for name in usual}


@torch.no_grad()
def row_factors(model: nn.Module) -> dict[Tensor, Tensor]:
    """Return, for each weight that trains, the size of each of its rows relative to their mean.

    A row's grid step follows its size, and the rows of one matrix can differ many times over. The
    factors are powers of two, and broadcast over their weight, which may be sharded.
    """
    # A stage of a pipeline keeps the other stages' layers, but not their weights.
    trained = {parameter for parameter in model.parameters() if parameter.requires_grad}
    factors = {}
    for layer in projections(model):
        weight = layer.weight
        if not (weight in trained and _is_coarse(layer.spec.weight)):
            continue
        inputs_axis = 0 if isinstance(layer, QConv1D) else 1
        sums = weight.abs().sum(inputs_axis, keepdim=True)
        ratios = (sums * sums.numel() / sums.sum()).nan_to_num(1.0)
        factors[weight] = ratios.clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR).log2().round().exp2()
    return factors


def _is_coarse(qtype: QType | None) -> bool:
    return qtype is not None and qtype.bits <= _FINEST_BITS


def _grid_step(layer: Projection) -> float:
    """Return about the mean distance between two values that a weight of this layer can take."""
    assert layer.spec.weight is not None
    mean_magnitude = layer.weight.float().abs().mean().clamp(min=1e-6)
    return _step_over_magnitude(layer.spec.weight.desc) * nearest_half_octave(mean_magnitude)


@cache
def _step_over_magnitude(desc: str) -> float:
    """Return a format's mean grid step on normal values, over their mean magnitude."""
    values = torch.randn(128, 1024, generator=torch.Generator().manual_seed(0), device="cpu")
    with torch.random.fork_rng(devices=[]):  # The format may round at random.
        torch.default_generator.manual_seed(0)
        errors = fake_quantize(values, desc) - values
    # A value that lies anywhere in its cell is a quarter of a step from its grid point on average.
    return float(4 * errors.abs().mean() / values.abs().mean())
