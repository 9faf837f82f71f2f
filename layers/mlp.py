"""A gated MLP that saves only two of its four wide tensors for backward."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.layers import core
from qat.layers.base import is_bare, shallow_copy
from qat.layers.products import MATMUL, flatten_tokens
from qat.layers.sources import source_of, with_source
from qat.layers.spec import LayerSpec


class Activation(NamedTuple):
    """An activation function, and its `backward(gradient, input)`."""

    function: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]


# The keys are transformers' names.
ACTIVATIONS = {
    "silu": Activation(F.silu, torch.ops.aten.silu_backward),
    "gelu": Activation(F.gelu, torch.ops.aten.gelu_backward),
    "gelu_pytorch_tanh": Activation(
        partial(F.gelu, approximate="tanh"),
        partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    ),
}
_FLOAT = LayerSpec()


class FusedGatedMlp(nn.Module):
    """Computes down(activation(gate(x)) * up(x)).

    Backward recomputes the activation and the product from the outputs of gate and up.
    """

    activation: str
    projections: tuple[str, ...]

    @classmethod
    def from_native_module(
        cls, mlp: nn.Module, projections: tuple[str, ...], activation: str
    ) -> Self:
        """Adopt `mlp`. `projections` names gate, up and down; or a joint gate and up, and down."""
        fused: Self = shallow_copy(mlp, cls)
        fused.projections = projections
        fused.activation = activation
        return fused

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self._gate_and_up(x)
        down: Callable[[Tensor], Tensor] = getattr(self, self.projections[-1])
        if not torch.is_grad_enabled() or torch.compiler.is_compiling():
            return down(_apply_gate(self.activation, gate, up))

        hidden = _Gate.apply(gate, up, self.activation)
        hidden = with_source(hidden, partial(_apply_gate, self.activation), gate, up)
        if type(down) is nn.Linear and is_bare(down):
            return _linear_from_source(hidden, down)
        return down(hidden)

    def _gate_and_up(self, x: Tensor) -> tuple[Tensor, Tensor]:
        outputs = [getattr(self, name)(x) for name in self.projections[:-1]]
        if len(outputs) == 1:
            outputs = outputs[0].chunk(2, -1)
        gate, up = outputs
        return gate, up


class _Gate(torch.autograd.Function):
    """Computes activation(gate) * up, without saving the activation's output."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return _apply_gate(activation, gate, up)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        activation = ACTIVATIONS[ctx.activation]
        d_gate = activation.backward(dy * up, gate)
        d_up = activation.function(gate).mul_(dy)
        return d_gate, d_up, None


def _apply_gate(activation: str, gate: Tensor, up: Tensor) -> Tensor:
    return ACTIVATIONS[activation].function(gate).mul_(up)


def _linear_from_source(x: Tensor, layer: nn.Linear) -> Tensor:
    """Run a float layer on the autograd core, which need not save an input that has a source."""
    tokens = flatten_tokens(x)
    inputs = core.Operand(tokens, tokens.detach())
    weight = core.Operand(layer.weight, layer.weight.detach().to(x.dtype))
    y = core.multiply(inputs, weight, layer.bias, _FLOAT, MATMUL, source=source_of(x))
    return y.reshape(*x.shape[:-1], y.shape[-1])
