"""Compares the gradient of each quantized weight with the float model's, on the same data.

With f the float gradient and g the quantized one, which is random under stochastic rounding:

    cosine   = E[cos(g, f)]
    bias     = ‖E[g] - f‖ / ‖f‖
    variance = E[‖g - E[g]‖²] / ‖f‖²

The expectations are over the rounding's noise. The bias is corrected for the few draws, whose mean
still holds some of that noise.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.conversion.modes import eval_mode, in_float
from qat.numerics.monitoring import named_quantizers
from qat.numerics.sampling import spread_indices

SAMPLE_SIZE = 2**18
"""Of a larger gradient only so many entries are kept, so that no pass holds a whole model's."""

Losses = Callable[[], Iterable[Tensor]]
"""Runs the model on each batch in turn, and yields its loss."""


@dataclass(frozen=True)
class GradientError:
    """How one layer's gradient differs from the float one. The module's docstring defines it."""

    cosine: float
    bias: float
    variance: float


def float_gradients(model: nn.Module, losses: Losses) -> dict[str, Tensor]:
    """Return the sampled gradients that a prepared model has with its quantizers switched off."""
    with in_float(model):
        return _sampled_gradients(model, losses)


def gradient_errors(
    model: nn.Module, losses: Losses, expected: dict[str, Tensor], draws: int
) -> dict[str, GradientError]:
    """Return each layer's error, unless its float gradient is zero.

    Args:
        model: A prepared model, which is left as it was.
        losses: The same data and loss as `expected` came from.
        expected: The result of `float_gradients`.
        draws: The passes, at least 2, if any format rounds stochastically. Otherwise one is enough.
    """
    qtypes = [qtype for layer in named_quantizers(model).values() for qtype in layer.spec.qtypes]
    if not any(qtype.format.stochastic for qtype in qtypes):
        draws = 1
    moments = {name: _Moments(gradient) for name, gradient in expected.items() if gradient.any()}
    for _ in range(draws):
        gradients = _sampled_gradients(model, losses)
        for name, layer_moments in moments.items():
            layer_moments.add(gradients.get(name))
    return {name: layer_moments.error() for name, layer_moments in moments.items()}


class _Moments:
    """Welford's running mean and spread of one layer's gradient, in units of the float norm."""

    def __init__(self, expected: Tensor) -> None:
        self._expected = expected
        self._norm = expected.double().norm()
        self._mean = torch.zeros_like(expected)
        self._spread = 0.0
        self._cosines: list[float] = []

    def add(self, gradient: Tensor | None) -> None:
        if gradient is None:  # Rounding has changed the routing, and the layer did not run.
            gradient = torch.zeros_like(self._expected)
        gradient = gradient / self._norm
        self._cosines.append(float(F.cosine_similarity(gradient, self._expected / self._norm, 0)))
        change = gradient - self._mean
        self._mean += change / len(self._cosines)
        self._spread += float(change @ (gradient - self._mean))

    def error(self) -> GradientError:
        draws = len(self._cosines)
        variance = self._spread / max(draws - 1, 1)
        squared_bias = float((self._mean - self._expected / self._norm).square().sum())
        bias = math.sqrt(max(squared_bias - variance / draws, 0))
        return GradientError(sum(self._cosines) / draws, bias, variance)


def _sampled_gradients(model: nn.Module, losses: Losses) -> dict[str, Tensor]:
    """Return each quantized weight's gradient, summed over the losses and sampled, on the host.

    Each call gets an alias of its weight to differentiate, so no parameter's gradient is touched.
    """
    sums: dict[str, Tensor] = {}
    aliases: list[Tensor] = []

    def collect(name: str, alias: Tensor) -> None:
        assert alias.grad is not None
        chosen = spread_indices(alias.numel(), SAMPLE_SIZE, alias.device)
        sums[name] = sums.get(name, 0) + alias.grad.flatten()[chosen].float().cpu()
        alias.grad = None

    def with_alias(name: str, quantizer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        x, weight, *others = args
        alias = weight.detach().requires_grad_()
        alias.register_post_accumulate_grad_hook(partial(collect, name))
        aliases.append(alias)
        return x, alias, *others

    with ExitStack() as hooks, eval_mode(model), torch.enable_grad():
        for name, quantizer in named_quantizers(model).items():
            hooks.enter_context(quantizer.register_forward_pre_hook(partial(with_alias, name)))
        for loss in losses():
            loss.backward(inputs=aliases)
            aliases.clear()
    return {name: sums[name] for name in named_quantizers(model) if name in sums}
