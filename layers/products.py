"""The three products of each kind of layer, and the axes that their operands are blocked along."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from qat.qtypes import QType

Cast = Callable[[Tensor, int], Tensor]  # quantizes a tensor along an axis


@dataclass(frozen=True)
class Matmul:
    """X is [tokens, in] and W is [out, in]."""

    def along_channels(self, activation: Tensor, cast: Cast) -> Tensor:
        return cast(activation, -1)

    def to_matrices(self, weight: Tensor, qtype: QType) -> Tensor:
        """The weight as [..., out, in]."""
        return weight

    def from_matrices(self, matrices: Tensor, shape: Sequence[int], qtype: QType) -> Tensor:
        return matrices

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def input_grad(self, dy: Tensor, weight: Tensor, x_shape: torch.Size) -> Tensor:
        return dy @ weight

    def weight_grad(
        self, dy: Tensor, x: Tensor, w_shape: torch.Size, casts: tuple[Cast, Cast] | None
    ) -> Tensor:
        """`casts` quantize dY and X along the tokens."""
        if casts is not None:
            dy, x = casts[0](dy, -2), casts[1](x, -2)
        return dy.mT @ x

    def bias_grad(self, dy: Tensor) -> Tensor:
        return dy.sum(0)


@dataclass(frozen=True)
class Convolution(Matmul):
    """X is [images, channels, height, width]. A token is a pixel; no block crosses a group."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def along_channels(self, activation: Tensor, cast: Cast) -> Tensor:
        grouped = activation.flatten(2).unflatten(1, (self.groups, -1))
        return cast(grouped, -2).reshape(activation.shape)

    def to_matrices(self, weight: Tensor, qtype: QType) -> Tensor:
        grouped = weight.unflatten(0, (self.groups, -1))
        if qtype.format.span == "row":  # one scale for a whole output channel
            return grouped.flatten(2)
        return grouped.permute(3, 4, 0, 1, 2)

    def from_matrices(self, matrices: Tensor, shape: Sequence[int], qtype: QType) -> Tensor:
        if qtype.format.span != "row":
            matrices = matrices.permute(2, 3, 4, 0, 1)
        return matrices.reshape(shape).contiguous()

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def input_grad(self, dy: Tensor, weight: Tensor, x_shape: torch.Size) -> Tensor:
        return conv2d_input(
            x_shape, weight, dy, self.stride, self.padding, self.dilation, self.groups
        )

    def weight_grad(
        self, dy: Tensor, x: Tensor, w_shape: torch.Size, casts: tuple[Cast, Cast] | None
    ) -> Tensor:
        if casts is None:
            return conv2d_weight(
                x, w_shape, dy, self.stride, self.padding, self.dilation, self.groups
            )
        patches = F.unfold(x, tuple(w_shape[2:]), self.dilation, self.padding, self.stride)
        dy, patches = self._by_token(dy.flatten(2)), self._by_token(patches)
        return Matmul.weight_grad(self, dy, patches, w_shape, casts).reshape(w_shape)

    def bias_grad(self, dy: Tensor) -> Tensor:
        return dy.sum((0, 2, 3))

    def _by_token(self, x: Tensor) -> Tensor:
        """[images, features, pixels] as [groups, tokens, features of a group]."""
        return x.unflatten(1, (self.groups, -1)).permute(1, 0, 3, 2).flatten(1, 2)


MATMUL = Matmul()
