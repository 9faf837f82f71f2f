"""The three products of each kind of layer, and the axes that their operands are blocked along."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from qat.qtypes import QType

Cast = Callable[[Tensor, int], Tensor]  # quantizes a tensor in blocks along an axis


@dataclass(frozen=True)
class Matmul:
    """The products of a linear layer, where X is [tokens, in] and W is [out, in].

    It is also the base class of the other kinds of product.
    """

    def along_channels(self, activation: Tensor, cast: Cast) -> Tensor:
        """Quantize X, Y or dY in blocks along its channels."""
        return cast(activation, -1)

    def along_tokens(
        self, dy: Tensor, x: Tensor, casts: tuple[Cast, Cast] | None
    ) -> tuple[Tensor, Tensor]:
        """Quantize dY and X, each [..., tokens, channels], in blocks along the tokens."""
        if casts is None:
            return dy, x
        cast_dy, cast_x = casts
        return cast_dy(dy, -2), cast_x(x, -2)

    def to_matrices(self, weight: Tensor, qtype: QType) -> Tensor:
        """Return the weight as [..., out, in], the layout in which it is quantized."""
        return weight

    def from_matrices(self, matrices: Tensor, shape: Sequence[int], qtype: QType) -> Tensor:
        """Undo `to_matrices`, for a weight of this shape."""
        return matrices

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return Y = X Wᵀ + bias."""
        return F.linear(x, weight, bias)

    def input_grad(self, dy: Tensor, weight: Tensor, x_shape: torch.Size) -> Tensor:
        """Return dX = dY W."""
        return dy @ weight

    def weight_grad(
        self, dy: Tensor, x: Tensor, w_shape: torch.Size, casts: tuple[Cast, Cast] | None
    ) -> Tensor:
        """Return dW = dYᵀ X, after `casts` have quantized dY and X along the tokens."""
        dy, x = self.along_tokens(dy, x, casts)
        return dy.mT @ x

    def bias_grad(self, dy: Tensor) -> Tensor:
        return dy.sum(0)


@dataclass(frozen=True)
class Convolution(Matmul):
    """The products of a convolution, where X is [images, channels, height, width].

    Each pixel counts as a token. No block crosses from one group of channels to another.
    """

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def along_channels(self, activation: Tensor, cast: Cast) -> Tensor:
        grouped = activation.flatten(2).unflatten(1, (self.groups, -1))
        return cast(grouped, -2).reshape(activation.shape)

    def to_matrices(self, weight: Tensor, qtype: QType) -> Tensor:
        grouped = weight.unflatten(0, (self.groups, -1))
        if qtype.format.span == "row":  # one scale serves all of an output channel's kernel
            return grouped.flatten(2)
        return grouped.permute(3, 4, 0, 1, 2)  # [height, width, groups, out, in]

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
        # Blocks along the tokens exist only once the convolution is written as a matrix product.
        patches = F.unfold(x, tuple(w_shape[2:]), self.dilation, self.padding, self.stride)
        dy = self._by_token(dy.flatten(2))
        patches = self._by_token(patches)
        return Matmul.weight_grad(self, dy, patches, w_shape, casts).reshape(w_shape)

    def bias_grad(self, dy: Tensor) -> Tensor:
        return dy.sum((0, 2, 3))

    def _by_token(self, x: Tensor) -> Tensor:
        """Rearrange [images, features, pixels] as [groups, tokens, features of a group]."""
        return x.unflatten(1, (self.groups, -1)).permute(1, 0, 3, 2).flatten(1, 2)


MATMUL = Matmul()


def flatten_tokens(x: Tensor) -> Tensor:
    """Return [..., channels] as [tokens, channels], which is what `Matmul` takes."""
    if x.ndim == 1:
        return x[None]
    return x.flatten(0, -2)
