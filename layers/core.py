"""The one autograd function behind linear, convolution and expert layers.

A layer computes three products: Y = X Wᵀ in forward, and dX = dY W and dW = dYᵀ X in backward. A
`LayerSpec` gives the format of each of the six operands, and a `Matmul` the kind of product. The
gradients pass straight through the rounding, to the float X and W.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.layers.grouped import Grouped
from qat.layers.low_bit import LowBitProducts
from qat.layers.products import Cast, Matmul
from qat.layers.scaled_mm import Encoded
from qat.layers.sources import Source
from qat.layers.spec import LayerSpec
from qat.qtypes import QType, hadamard
from qat.qtypes.ops import detached, matrix_ranges, quantize

_FLOAT = QType("none")


class RequantizedInput:
    """Lets the layers that share an input quantize it only once in backward, too."""

    def __init__(self) -> None:
        self.readers = 0
        self._readers_left = 0
        self._value: Tensor | None = None

    def get(self, requantize: Callable[[], Tensor]) -> Tensor:
        """Return the input, which the first reader computes and the last one releases."""
        if self._value is None:
            self._value = requantize()
            self._readers_left = self.readers
        value = self._value
        self._readers_left -= 1
        if not self._readers_left:
            self._value = None
        return value


class Operand(NamedTuple):
    """An operand of the forward product, with what it takes to quantize it again."""

    value: Tensor
    """The float values, which receive the gradient."""
    quantized: Tensor
    """The rounded values, in the product's dtype and without a gradient."""
    amax: Tensor | None = None
    """The per-tensor amax, if the format has a tensor scale."""
    block_ranges: Tensor | None = None
    """The ranges behind the blocks' scales, if they are frozen or learned."""
    requantized: RequantizedInput | None = None
    """Only an input that several layers share has this."""
    source: Source | None = None
    """For a weight whose `value` is rounded already, this rounds it again, from one tensor."""
    encoded: Encoded | None = None
    """The codes and scales for a real low-bit product. `quantized` is then empty."""


def cast_activation(
    x: Tensor, qtype: QType | None, product: Matmul, dtype: torch.dtype, amax: Tensor | None = None
) -> Tensor:
    """Round an input, an output or a gradient to `qtype`, in blocks along its channels."""
    if qtype is None:
        return detached(x).to(dtype)

    def cast(tensor: Tensor, dim: int) -> Tensor:
        return quantize(tensor, qtype, dim, whole_range=amax, dtype=dtype)

    return product.along_channels(x, cast)


def cast_weight(
    weight: Tensor,
    qtype: QType | None,
    product: Matmul,
    dtype: torch.dtype,
    amax: Tensor | None = None,
    block_ranges: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """Round a weight to `qtype`, in blocks along its inputs (`dim` -1) or its outputs (-2)."""
    if qtype is None:
        return detached(weight).to(dtype)
    matrices = product.to_matrices(detached(weight), qtype)
    if amax is None and isinstance(product, Grouped) and qtype.format.has_tensor_scale:
        amax = matrix_ranges(matrices, qtype)  # each expert has a tensor scale of its own
    rounded = quantize(
        matrices, qtype, dim, whole_range=amax, block_ranges=block_ranges, dtype=dtype
    )
    return product.from_matrices(rounded, weight.shape, qtype)


def multiply(
    x: Operand,
    weight: Operand,
    bias: Tensor | None,
    spec: LayerSpec,
    product: Matmul,
    keep_quantized: bool = False,
    source: Source | None = None,
    forward_product: Matmul | None = None,
    low_bit: LowBitProducts | None = None,
) -> Tensor:
    """Return the product of the quantized operands, with the gradients that `spec` describes.

    Backward quantizes the float operands again, which costs little and saves holding a second copy
    of each. An operand that was rounded at random cannot be repeated, so it is saved as it is.

    Args:
        keep_quantized: Save the quantized operands even where they could be repeated.
        source: How backward can rebuild the float `x`, which then need not be saved.
        forward_product: Takes the place of `product` for the output alone.
        low_bit: The backward products that run on real low-bit operands.
    """
    if forward_product is None:
        forward_product = product
    if not torch.is_grad_enabled():
        return _output(x.quantized, weight.quantized, bias, forward_product)

    saves_quantized_w = spec.dx_weight is None and (keep_quantized or _is_stochastic(spec.weight))
    saved_w = weight.value
    round_w = None
    if saves_quantized_w:
        saved_w = weight.quantized
    elif weight.source is not None:
        round_w = weight.source.rebuild
        (saved_w,) = weight.source.parts

    saves_quantized_x = spec.dw_input is None and (keep_quantized or _is_stochastic(spec.input))
    saved_x: tuple[Tensor, ...] = (x.value,)
    rebuild_x = None
    if not weight.value.requires_grad:
        saved_x = ()  # only dW needs X
    elif source is not None and not saves_quantized_x:
        rebuild_x = source.rebuild
        saved_x = source.parts
    elif saves_quantized_x or (spec.input is None and spec.dw_input is None):
        saved_x = (x.quantized,)
        saves_quantized_x = True

    shared_x = None
    if x.requantized is not None and saved_x and spec.dw_input is None and not saves_quantized_x:
        shared_x = x.requantized
        shared_x.readers += 1

    plan = _BackwardPlan(
        spec, product, saves_quantized_x, saves_quantized_w, rebuild_x, shared_x, round_w, low_bit
    )
    y: Tensor = _Product.apply(
        x.value,
        weight.value,
        bias,
        plan,
        forward_product,
        _without_gradient(x.quantized),
        _without_gradient(weight.quantized),
        x.amax,
        weight.amax,
        weight.block_ranges,
        _without_gradient(saved_w),
        *[_without_gradient(part) for part in saved_x],
    )
    return y


class _BackwardPlan(NamedTuple):
    """Tells backward what was saved for it, and how to get its operands from that."""

    spec: LayerSpec
    product: Matmul
    x_is_quantized: bool
    w_is_quantized: bool
    rebuild_x: Callable[..., Tensor] | None
    shared_x: RequantizedInput | None
    round_w: Callable[[Tensor], Tensor] | None
    low_bit: LowBitProducts | None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        plan: _BackwardPlan,
        forward_product: Matmul,
        xq: Tensor,
        wq: Tensor,
        *saved: Tensor | None,
    ) -> Tensor:
        """Multiply `xq` by `wq`. The float `x` and `weight` are here to receive the gradients."""
        ctx.plan = plan
        ctx.x_shape = x.shape
        ctx.save_for_backward(*saved)
        return _output(xq, wq, bias, forward_product)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        plan: _BackwardPlan = ctx.plan
        spec = plan.spec
        product = plan.product
        x_amax, w_amax, block_ranges, saved_w, *saved_x = ctx.saved_tensors
        dtype = dy.dtype
        dx = dw = db = None

        def restore_w() -> Tensor:
            """Return W as dX multiplies it."""
            if spec.dx_weight is not None:
                return cast_weight(saved_w, spec.dx_weight, product, dtype, dim=-2)
            if plan.w_is_quantized:
                return saved_w
            if plan.round_w is not None:
                return plan.round_w(saved_w).to(dtype)
            return cast_weight(saved_w, spec.weight, product, dtype, w_amax, block_ranges)

        def saved_input() -> Tensor:
            if plan.rebuild_x is None:
                return saved_x[0]
            return plan.rebuild_x(*saved_x).reshape(ctx.x_shape)

        def restore_x() -> Tensor:
            """Return X as forward multiplied it, or in float if dW has its own format for it."""
            if spec.dw_input is None and not plan.x_is_quantized:
                return cast_activation(saved_input(), spec.input, product, dtype, x_amax)
            return saved_input()

        real = plan.low_bit
        if ctx.needs_input_grad[0] and real is not None and real.dx is not None:
            dx = real.input_grad(dy, saved_w, w_amax, block_ranges)
        elif ctx.needs_input_grad[0]:
            wq = restore_w()
            dyq = cast_activation(dy, _grad_format(spec.dx_grad, spec), product, dtype)
            dx = product.input_grad(dyq, wq, ctx.x_shape)

        if ctx.needs_input_grad[1] and real is not None and real.dw is not None:
            dw = real.weight_grad(dy, saved_input(), x_amax)
        elif ctx.needs_input_grad[1]:
            x = restore_x() if plan.shared_x is None else plan.shared_x.get(restore_x)
            dw = product.weight_grad(dy, x, saved_w.shape, _weight_grad_casts(spec, dtype))

        if ctx.needs_input_grad[2]:
            db = product.bias_grad(dy)

        # The eight arguments from `plan` to the saved weight have no gradient, nor has `saved_x`.
        no_gradients = [None] * (8 + len(saved_x))
        return dx, dw, db, *no_gradients


def _output(xq: Tensor, wq: Tensor, bias: Tensor | None, product: Matmul) -> Tensor:
    if bias is not None:
        bias = bias.to(wq.dtype)
    return product.output(xq, wq, bias)


def _without_gradient(tensor: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        # The compiler refuses an autograd function that is given one tensor twice.
        return tensor.detach()
    return detached(tensor)


def _weight_grad_casts(spec: LayerSpec, dtype: torch.dtype) -> tuple[Cast, Cast] | None:
    """Return the casts of dY and of X for dW, or None if neither has a format there."""
    dy_format = _grad_format(spec.dw_grad, spec)
    if dy_format is None and spec.dw_input is None:
        return None
    cast_dy = _cast_along_tokens(dy_format, spec.hadamard, dtype)
    cast_x = _cast_along_tokens(spec.dw_input, spec.hadamard, dtype)
    return cast_dy, cast_x


def _cast_along_tokens(qtype: QType | None, rotate: bool, dtype: torch.dtype) -> Cast:
    """Return a cast of [..., tokens, channels], after a Hadamard rotation if `rotate` is set."""

    def cast(matrix: Tensor, dim: int) -> Tensor:
        if rotate:
            missing_tokens = -matrix.shape[-2] % hadamard.SIZE
            if missing_tokens:
                matrix = F.pad(matrix, (0, 0, 0, missing_tokens))
        if qtype is not None:
            return quantize(matrix, qtype, dim, rotate=rotate, dtype=dtype)
        if rotate:  # both operands must be rotated for the product to stay the same
            return quantize(matrix, _FLOAT, dim, rotate=True, dtype=dtype)
        return matrix

    return cast


def _grad_format(override: QType | None, spec: LayerSpec) -> QType | None:
    """Return the format of dY in one backward product, whose own setting is `override`."""
    if override is None:
        return spec.grad
    return override


def _is_stochastic(qtype: QType | None) -> bool:
    return qtype is not None and qtype.format.stochastic
