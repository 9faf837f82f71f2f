"""Quantized two-dimensional convolution."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from qat.layers.base import QuantizedLayer
from qat.layers.products import Convolution
from qat.qtypes import QType


class QConv2d(QuantizedLayer, nn.Conv2d):
    """An `nn.Conv2d` whose blocks run along the input channels, within each group."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        nn.Conv2d.__init__(self, *args, **kwargs)
        self._attach()

    def product(self) -> Convolution:
        own = self.padding_mode == "zeros" and not isinstance(self.padding, str)
        padding: Any = self.padding if own else (0, 0)
        return Convolution(self.stride, padding, self.dilation, self.groups)

    def from_matrices(self, matrices: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        return self.product().from_matrices(matrices[0], shape, self.spec.weight or QType("none"))

    def padded(self, input: Tensor) -> Tensor:
        """As a batch, with any padding that the product does not add itself."""
        x = input[None] if input.ndim == 3 else input
        if self.padding_mode != "zeros" or isinstance(self.padding, str):
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            x = F.pad(x, self._reversed_padding_repeated_twice, mode)
        return x

    def forward(self, input: Tensor) -> Tensor:
        y: Tensor = self.quantizer(self.padded(input), self.weight, self.bias, self.product())
        return y[0] if input.ndim == 3 else y
