"""Describes, from outside a `Quantizer`, how the six operands of one of its calls are rounded.

Nothing here rounds, draws random numbers or changes a quantizer, so training cannot notice it.
"""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from qat.layers.grouped import Grouped
from qat.layers.products import MATMUL, Convolution, Matmul, flatten_tokens
from qat.layers.quantizer import Quantizer
from qat.layers.sparsity import sparsify
from qat.layers.spec import LayerSpec
from qat.qtypes import QType
from qat.qtypes.hadamard import rotate_channels
from qat.qtypes.ops import matrix_ranges
from qat.qtypes.sharding import is_sharded


class Cast(NamedTuple):
    """How one product rounds one operand."""

    matrices: Tensor
    """The float values, laid out as they are quantized."""
    qtype: QType
    dim: int = -1
    """The axis along which the blocks run: -1 or -2."""
    amax: Tensor | None = None
    """Replaces the measured range behind a tensor scale. A stack may have a row for each matrix."""
    block_ranges: Tensor | None = None
    rotate: bool = False


class Uses(NamedTuple):
    """X, W or dY, and the operands that are made from it."""

    values: Tensor
    casts: dict[str, Cast | None]
    """By the operand's name; None is float. An operand that reuses another has the same object."""


class Call(NamedTuple):
    """What it takes to describe the operands of a call, without keeping its tensors alive."""

    spec: LayerSpec
    product: Matmul = MATMUL
    slot: int | None = 0
    computes_dx: bool = False
    computes_dw: bool = False


def weight_uses(quantizer: Quantizer, weight: Tensor, call: Call) -> Uses:
    """Return W as the forward product and dX round it."""
    spec = call.spec
    latent, block_ranges = quantizer.latent(weight, call.slot)
    amax = quantizer.tensor_amax(latent, call.slot)
    latent = gathered(latent)

    casts: dict[str, Cast | None] = {"weight": None}
    if spec.weight is not None:
        matrices = call.product.to_matrices(latent, spec.weight)
        casts["weight"] = Cast(matrices, spec.weight, -1, amax, block_ranges)
    if call.computes_dx:
        casts["dx_weight"] = casts["weight"]
        if spec.dx_weight is not None:
            casts["dx_weight"] = _along_outputs(latent, spec.dx_weight, call.product)
    return Uses(latent, casts)


def input_uses(quantizer: Quantizer, x: Tensor, weight: Tensor, call: Call) -> Uses:
    """Return X as the forward product and dW round it."""
    spec = call.spec
    x = gathered(x)
    if not isinstance(call.product, Convolution):
        x = flatten_tokens(x)
        if spec.changes_input:
            x = rotate_channels(sparsify(x, spec), spec.rotation)

    casts = {"input": _along_channels(x, spec.input, call.product, quantizer.input_range)}
    if not call.computes_dw:
        return Uses(x, casts)
    casts["dw_input"] = casts["input"]
    if spec.dw_input is not None:
        features = x
        product = call.product
        if isinstance(product, Convolution):
            kernel = tuple(weight.shape[2:])
            features = F.unfold(x, kernel, product.dilation, product.padding, product.stride)
        casts["dw_input"] = _along_tokens(features, spec.dw_input, call)
    return Uses(x, casts)


def gradient_uses(dy: Tensor, call: Call) -> Uses:
    """Return dY as dX and dW round it."""
    spec = call.spec
    dy = gathered(dy)
    if not isinstance(call.product, Convolution):
        dy = flatten_tokens(dy)
    casts = {}
    if call.computes_dx:
        casts["dx_grad"] = _along_channels(dy, spec.dx_grad or spec.grad, call.product)
    if call.computes_dw:
        casts["dw_grad"] = _along_tokens(dy, spec.dw_grad or spec.grad, call)
    return Uses(dy, casts)


def gathered(tensor: Any) -> Tensor:
    """Return all of a tensor, without a gradient. Every process that has a shard must call this."""
    tensor = tensor.detach()
    if is_sharded(tensor):
        return tensor.full_tensor()
    return tensor


def _is_float(qtype: QType) -> bool:
    return qtype.format.element is None


def _along_outputs(weight: Tensor, qtype: QType, product: Matmul) -> Cast | None:
    if _is_float(qtype):
        return None
    matrices = product.to_matrices(weight, qtype)
    amax = None
    if isinstance(product, Grouped) and qtype.format.has_tensor_scale:
        amax = matrix_ranges(matrices, qtype)
    return Cast(matrices, qtype, -2, amax)


def _along_channels(
    activation: Tensor, qtype: QType | None, product: Matmul, amax: Tensor | None = None
) -> Cast | None:
    if qtype is None or _is_float(qtype):
        return None
    casts = []

    def record(matrices: Tensor, dim: int) -> Tensor:
        casts.append(Cast(matrices, qtype, dim, amax))
        return matrices

    product.along_channels(activation, record)
    return casts[0]


def _along_tokens(activation: Tensor, qtype: QType | None, call: Call) -> Cast | None:
    if qtype is None or _is_float(qtype):
        return None
    if isinstance(call.product, Convolution):  # each pixel of each image is a token
        by_group = activation.flatten(2).unflatten(1, (call.product.groups, -1))
        activation = by_group.permute(1, 0, 3, 2).flatten(1, 2)
    return Cast(activation, qtype, -2, rotate=call.spec.hadamard)
