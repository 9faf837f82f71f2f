"""Keeps subnormal gradients out of the matrix products of a CPU.

As attention sharpens, its backward pass gives ever more of them, and Intel's processors multiply
each in microcode. The processor's own switch would also change the quantizer's smallest scales,
and torch sets it for one thread only.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.fusion.replacer import Replacer
from qat.layers.linear import Projection

# Far below what Adam's epsilon lets through, and high enough that its products stay normal too.
_LEAST_GRADIENT = 2.0**-100


class SubnormalFlush(Replacer):
    """Zeroes the tiniest gradients that reach attention's projections, until `unfuse`."""

    def module_policy(self) -> None:
        attentions = [m for m in self.model.modules() if type(m).__name__.endswith("Attention")]
        for layer in dict.fromkeys(child for m in attentions for child in m.children()):
            if isinstance(layer, nn.Linear | Projection):
                forward = partial(_flushing_forward, layer.forward)
                self.append_or_create_method_replacement({"forward": forward}, layer)


def _flushing_forward(forward: Callable[[Tensor], Tensor], layer: nn.Module, x: Tensor) -> Tensor:
    output = forward(x)
    if output.requires_grad and not torch.compiler.is_compiling():
        output.register_hook(_flushed)
    return output


def _flushed(gradient: Tensor) -> Tensor:
    return F.hardshrink(gradient, _LEAST_GRADIENT)
