"""A gated MLP that saves two of its four wide tensors for backward."""

from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.layers import core
from qat.layers.base import is_bare, shallow_copy
from qat.layers.products import MATMUL
from qat.layers.sources import source_of, with_source
from qat.layers.spec import LayerSpec

# By transformers' names: the function, and its derivative times a gradient.
ACTIVATIONS: dict[str, tuple[Any, Any]] = {
    "silu": (F.silu, torch.ops.aten.silu_backward),
    "gelu": (F.gelu, torch.ops.aten.gelu_backward),
    "gelu_pytorch_tanh": (
        partial(F.gelu, approximate="tanh"),
        partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    ),
}
_FLOAT = LayerSpec()


class FusedGatedMlp(nn.Module):
    """down(activation(gate(x)) * up(x)). Backward recomputes the activation and the product."""

    activation: str
    projections: tuple[str, ...]

    @classmethod
    def from_native_module(
        cls, mlp: nn.Module, projections: tuple[str, ...], activation: str
    ) -> Self:
        """`projections` names gate, up and down; or a joint gate and up, and down."""
        new: Self = shallow_copy(mlp, cls)
        new.projections, new.activation = projections, activation
        return new

    def forward(self, x: Tensor) -> Tensor:
        *first, down = (getattr(self, name) for name in self.projections)
        gate, up = [p(x) for p in first] if len(first) == 2 else first[0](x).chunk(2, -1)
        if not torch.is_grad_enabled() or torch.compiler.is_compiling():
            result: Tensor = down(_gated(self.activation, gate, up))
            return result
        hidden = _Gate.apply(gate, up, self.activation)
        hidden = with_source(hidden, partial(_gated, self.activation), gate, up)
        return _linear(hidden, down) if type(down) is nn.Linear and is_bare(down) else down(hidden)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return _gated(activation, gate, up)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        (gate, up), (function, derivative) = ctx.saved_tensors, ACTIVATIONS[ctx.activation]
        return derivative(dy * up, gate), function(gate).mul_(dy), None


def _gated(activation: str, gate: Tensor, up: Tensor) -> Tensor:
    result: Tensor = ACTIVATIONS[activation][0](gate).mul_(up)
    return result


def _linear(x: Tensor, layer: nn.Linear) -> Tensor:
    """A float layer on the autograd core, which need not save an input that has a source."""
    tokens = x.flatten(0, -2) if x.ndim > 1 else x[None]
    inputs = core.Operand(tokens, tokens.detach())
    weight = core.Operand(layer.weight, layer.weight.detach().to(x.dtype))
    y = core.multiply(inputs, weight, layer.bias, _FLOAT, MATMUL, source=source_of(x))
    return y.reshape(*x.shape[:-1], y.shape[-1])
