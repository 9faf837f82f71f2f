"""The one autograd function behind linear, convolution and expert layers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.layers.grouped import Grouped
from qat.layers.products import MATMUL, Cast, Matmul
from qat.layers.sources import Source
from qat.layers.spec import LayerSpec
from qat.qtypes import QType, hadamard
from qat.qtypes.ops import detached, matrix_ranges, quantize

_UNCHANGED = QType("none")


class Remade:
    """An input that backward quantizes again, once for all the layers that read it."""

    def __init__(self) -> None:
        self.readers = self._waiting = 0
        self._value: Tensor | None = None

    def get(self, make: Callable[[], Tensor]) -> Tensor:
        value = self._value
        if value is None:
            value, self._waiting = make(), self.readers
        self._waiting -= 1
        self._value = value if self._waiting else None
        return value


class Operand(NamedTuple):
    """An operand of the forward product, with what it takes to quantize it again."""

    value: Tensor
    quantized: Tensor  # in the product's dtype; carries no gradient
    whole_range: Tensor | None = None
    block_ranges: Tensor | None = None
    remade: Remade | None = None  # of an input that layers share


def cast_activation(
    x: Tensor, qtype: QType | None, product: Matmul, dtype: torch.dtype, whole: Tensor | None = None
) -> Tensor:
    if qtype is None:
        return _unrounded(x, dtype)
    if product is MATMUL:
        return quantize(x, qtype, whole_range=whole, dtype=dtype)
    return product.along_channels(
        x, lambda t, dim: quantize(t, qtype, dim, whole_range=whole, dtype=dtype)
    )


def cast_weight(
    weight: Tensor,
    qtype: QType | None,
    product: Matmul,
    dtype: torch.dtype,
    whole: Tensor | None = None,
    blocks: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    if qtype is None:
        return _unrounded(weight, dtype)
    matrices = product.to_matrices(detached(weight), qtype)
    if whole is None and isinstance(product, Grouped) and qtype.format.has_tensor_scale:
        whole = matrix_ranges(matrices, qtype)
    rounded = quantize(matrices, qtype, dim, whole_range=whole, block_ranges=blocks, dtype=dtype)
    return product.from_matrices(rounded, weight.shape, qtype)


def multiply(
    x: Operand,
    weight: Operand,
    bias: Tensor | None,
    spec: LayerSpec,
    product: Matmul,
    keep: bool = False,
    source: Source | None = None,
    forward: Matmul | None = None,
) -> Tensor:
    """The product of the quantized operands, with the gradients that `spec` describes.

    Backward quantizes the operands again, which costs little and saves holding a second copy of
    each, unless `keep` is set. `forward` takes the place of `product` for the output alone.
    """
    if not torch.is_grad_enabled():
        return _output(x.quantized, weight.quantized, bias, forward or product)

    x_ready = spec.dw_input is None and (keep or _is_random(spec.input))
    w_ready = spec.dx_weight is None and (keep or _is_random(spec.weight))
    x_kept: tuple[Tensor, ...] = (x.value,)
    rebuild = None
    if not weight.value.requires_grad:
        x_kept = ()
    elif source is not None and not x_ready:
        rebuild, x_kept = source
    elif x_ready or (spec.input is None and spec.dw_input is None):
        x_kept, x_ready = (x.quantized,), True
    w_kept = weight.quantized if w_ready else weight.value

    remade = x.remade if x_kept and spec.dw_input is None and not x_ready else None
    if remade is not None:
        remade.readers += 1
    plan = _Backward(spec, product, x_ready, w_ready, rebuild, remade)
    apart = Tensor.detach if torch.compiler.is_compiling() else detached  # it takes no tensor twice
    result: Tensor = _Product.apply(
        x.value, weight.value, bias, plan, forward or product,
        apart(x.quantized), apart(weight.quantized),
        x.whole_range, weight.whole_range, weight.block_ranges, *map(apart, (w_kept, *x_kept)),
    )  # fmt: skip
    return result


class _Backward(NamedTuple):
    spec: LayerSpec
    product: Matmul
    x_ready: bool  # whether what is saved is quantized already
    w_ready: bool
    rebuild: Callable[..., Tensor] | None
    remade: Remade | None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        plan: _Backward,
        product: Matmul,
        xq: Tensor,
        wq: Tensor,
        *saved: Tensor | None,
    ) -> Tensor:
        ctx.plan, ctx.x_shape = plan, x.shape
        ctx.save_for_backward(*saved)
        return _output(xq, wq, bias, product)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        spec, product, x_ready, w_ready, rebuild, remade = ctx.plan
        x_range, w_range, block_ranges, w, *x_kept = ctx.saved_tensors
        dtype = dy.dtype
        dx = dw = db = None

        if ctx.needs_input_grad[0]:
            wq = w
            if spec.dx_weight is not None:
                wq = cast_weight(w, spec.dx_weight, product, dtype, dim=-2)
            elif not w_ready:
                wq = cast_weight(w, spec.weight, product, dtype, w_range, block_ranges)
            dyq = cast_activation(dy, _first(spec.dx_grad, spec.grad), product, dtype)
            dx = product.input_grad(dyq, wq, ctx.x_shape)

        def remake() -> Tensor:
            x: Tensor = x_kept[0] if rebuild is None else rebuild(*x_kept).reshape(ctx.x_shape)
            if spec.dw_input is None and not x_ready:
                x = cast_activation(x, spec.input, product, dtype, x_range)
            return x

        if ctx.needs_input_grad[1]:
            x = remake() if remade is None else remade.get(remake)
            formats = _first(spec.dw_grad, spec.grad), spec.dw_input
            casts = None
            if formats[0] is not None or formats[1] is not None:
                casts = tuple(_token_cast(qtype, spec.hadamard, dtype) for qtype in formats)
            dw = product.weight_grad(dy, x, w.shape, casts)

        if ctx.needs_input_grad[2]:
            db = product.bias_grad(dy)
        return dx, dw, db, *[None] * (8 + len(x_kept))


def _unrounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    x = detached(x)
    return x if x.dtype == dtype else x.to(dtype)


def _output(xq: Tensor, wq: Tensor, bias: Tensor | None, product: Matmul) -> Tensor:
    return product.output(xq, wq, None if bias is None else bias.to(wq.dtype))


def _token_cast(qtype: QType | None, rotate: bool, dtype: torch.dtype) -> Cast:
    def cast(matrix: Tensor, dim: int) -> Tensor:
        if qtype is None and not rotate:
            return matrix
        if rotate and matrix.shape[-2] % hadamard.SIZE:
            matrix = F.pad(matrix, (0, 0, 0, -matrix.shape[-2] % hadamard.SIZE))
        return quantize(
            matrix, _UNCHANGED if qtype is None else qtype, dim, rotate=rotate, dtype=dtype
        )

    return cast


def _first(special: QType | None, general: QType | None) -> QType | None:
    return general if special is None else special


def _is_random(qtype: QType | None) -> bool:
    return qtype is not None and qtype.format.stochastic
