"""Compares the gradient of each quantized weight with the float model's, on the same data.

With f the float gradient and g the quantized one, which is random under stochastic rounding:

    cosine   = E[cos(g, f)]
    bias     = ‖E[g] - f‖ / ‖f‖
    variance = E[‖g - E[g]‖²] / ‖f‖²

The expectations are over the rounding's noise. The bias is corrected for the few draws, whose mean
still holds some of that noise.

The forward pass's rounding often hides that of the backward pass. So `backward_cosine` compares g
with the gradient after the same forward pass, when backward rounds nothing anew.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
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
    backward_cosine: float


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
    with _float_backward(model):
        unrounded = _sampled_gradients(model, losses)
    moments = {}
    for name, gradient in expected.items():
        if gradient.any():
            moments[name] = _Moments(gradient, unrounded.get(name, gradient))
    for _ in range(draws):
        gradients = _sampled_gradients(model, losses)
        for name, layer_moments in moments.items():
            layer_moments.add(gradients.get(name))
    return {name: layer_moments.error() for name, layer_moments in moments.items()}


class _Moments:
    """Welford's running mean and spread of one layer's gradient, in units of the float norm."""

    def __init__(self, expected: Tensor, with_float_backward: Tensor) -> None:
        self._norm = expected.double().norm()
        self._expected = expected / self._norm
        self._with_float_backward = with_float_backward / self._norm
        self._mean = torch.zeros_like(expected)
        self._spread = 0.0
        self._cosines: list[float] = []
        self._backward_cosines: list[float] = []

    def add(self, gradient: Tensor | None) -> None:
        if gradient is None:  # Rounding has changed the routing, and the layer did not run.
            gradient = torch.zeros_like(self._expected)
        gradient = gradient / self._norm
        self._cosines.append(_cosine(gradient, self._expected))
        self._backward_cosines.append(_cosine(gradient, self._with_float_backward))
        change = gradient - self._mean
        self._mean += change / len(self._cosines)
        self._spread += float(change @ (gradient - self._mean))

    def error(self) -> GradientError:
        draws = len(self._cosines)
        variance = self._spread / max(draws - 1, 1)
        squared_bias = float((self._mean - self._expected).square().sum())
        bias = math.sqrt(max(squared_bias - variance / draws, 0))
        return GradientError(fmean(self._cosines), bias, variance, fmean(self._backward_cosines))


def _cosine(a: Tensor, b: Tensor) -> float:
    return float(F.cosine_similarity(a.double(), b.double(), 0))


@contextmanager
def _float_backward(model: nn.Module) -> Iterator[None]:
    """Until leaving, each operand that backward would round by itself stays in float."""
    with ExitStack() as stack:
        for quantizer in named_quantizers(model).values():
            spec = quantizer.spec
            stack.callback(setattr, quantizer, "spec", spec)
            formats: dict[str, Any] = dict.fromkeys(("grad", "dx_grad", "dw_grad"))
            for operand in ("dx_weight", "dw_input"):
                if getattr(spec, operand) is not None:
                    formats[operand] = "none"
            quantizer.spec = replace(spec, **formats)
        yield


def _sampled_gradients(model: nn.Module, losses: Losses) -> dict[str, Tensor]:
    """Return each quantized weight's gradient, summed over the losses and sampled, on the host.

    Each call gets an alias of its weight to differentiate, so no parameter's gradient is touched.
    """
    sums: dict[str, Tensor] = {}

    def collect(name: str, alias: Tensor) -> None:
        assert alias.grad is not None
        chosen = spread_indices(alias.numel(), SAMPLE_SIZE, alias.device)
        sums[name] = sums.get(name, 0) + alias.grad.flatten()[chosen].float().cpu()
        alias.grad = None

    def with_alias(name: str, quantizer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        x, weight, *others = args
        alias = weight.detach().requires_grad_()
        alias.register_post_accumulate_grad_hook(partial(collect, name))
        return x, alias, *others

    with ExitStack() as stack, eval_mode(model), torch.enable_grad():
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        for name, quantizer in named_quantizers(model).items():
            stack.enter_context(quantizer.register_forward_pre_hook(partial(with_alias, name)))
        for loss in losses():
            loss.backward()
    return {name: sums[name] for name in named_quantizers(model) if name in sums}
