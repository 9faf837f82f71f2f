"""A two-dimensional convolution with quantized operands."""

from collections.abc import Sequence
from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor, nn

from qat.layers.base import QuantizedLayer
from qat.layers.products import Convolution
from qat.qtypes import QType


class QConv2d(QuantizedLayer, nn.Conv2d):
    """An `nn.Conv2d` whose blocks run along the input channels, within each group."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        nn.Conv2d.__init__(self, *args, **kwargs)
        self._add_quantizers()

    def product(self) -> Convolution:
        padding: tuple[int, ...] = (0, 0)
        if self._product_can_pad():
            padding = cast(tuple[int, ...], self.padding)
        return Convolution(self.stride, padding, self.dilation, self.groups)

    def from_matrices(self, matrices: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        return self.product().from_matrices(matrices[0], shape, self.spec.weight or QType("none"))

    def padded(self, input: Tensor) -> Tensor:
        """Return the input as a batch, with any padding that the product does not add itself."""
        images = input
        if input.ndim == 3:
            images = input[None]
        if self._product_can_pad():
            return images
        mode: str = self.padding_mode
        if mode == "zeros":
            mode = "constant"
        return F.pad(images, self._reversed_padding_repeated_twice, mode)

    def forward(self, input: Tensor) -> Tensor:
        y: Tensor = self.quantizer(self.padded(input), self.weight, self.bias, self.product())
        if input.ndim == 3:
            return y[0]
        return y

    def _product_can_pad(self) -> bool:
        """Torch's gradients of a convolution know only padding with a given number of zeros."""
        return self.padding_mode == "zeros" and not isinstance(self.padding, str)
