"""The `qat::quantize` operator and `fake_quantize`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from qat.qtypes import noise
from qat.qtypes.backends import BACKENDS, backend_for
from qat.qtypes.descriptor import QType, parse
from qat.qtypes.scales import Measure
from qat.qtypes.sharding import is_sharded, largest_of_parts, locally

# The low-level registration costs a few microseconds a call; `custom_op` costs ten times that.
_library = torch.library.Library("qat", "DEF")
_library.define(
    "quantize(Tensor x, str desc, int dim, Tensor? whole_range, Tensor? block_ranges,"
    " Tensor? seed, bool rotate, ScalarType dtype, str? backend) -> Tensor"
)
_library.define("tensor_range(Tensor x, str desc) -> Tensor")
_library.define("matrix_ranges(Tensor stack, str desc) -> Tensor")
_library.define("keep_mask(Tensor x, int drop) -> Tensor")


def fake_quantize(
    x: Tensor, qtype: QType | str, dim: int | None = None, *, backend: str | None = None
) -> Tensor:
    """Round `x` to a format. Gradients pass straight through.

    Args:
        x: A floating-point tensor.
        qtype: A format, or its descriptor.
        dim: The axis along which blocks run; by default the last, or that of `QType.dim`.
        backend: By default chosen by the device.

    Returns:
        A tensor like `x`. Values past the format's range saturate; a block that holds a NaN or an
        infinity comes out as NaN.

    Raises:
        ValueError: The format is unknown, `x` or `dim` does not suit, or the given backend cannot
            run.
    """
    dim = getattr(qtype, "axis", -1) if dim is None else dim
    check_operand(x, dim)
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}")
    desc, stochastic = _describe(qtype.desc if isinstance(qtype, QType) else qtype)
    if desc == "none":
        return x
    seed = noise.new_seed(x.device) if stochastic else None
    rounded = torch.ops.qat.quantize(
        x.detach(), desc, dim, None, None, seed, False, x.dtype, backend
    )
    return straight_through(x, rounded)


def quantize(
    x: Tensor,
    qtype: QType,
    dim: int = -1,
    *,
    whole_range: Tensor | None = None,
    block_ranges: Tensor | None = None,
    rotate: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`fake_quantize` for the layers: no gradient, and control over the scales.

    `whole_range` and `block_ranges` replace the ranges that would be measured on `x`; for a stack
    of matrices, the first may have a row for each. `rotate` applies the Hadamard rotation along
    `dim` first, and leaves the result rotated.
    """
    if is_sharded(x):
        return _quantize_sharded(x.detach(), qtype, dim, whole_range, block_ranges, rotate, dtype)
    x, seed = detached(x), noise.new_seed(x.device) if qtype.format.stochastic else None
    run = torch.ops.qat.quantize if is_watched(x) else _quantize
    result: Tensor = run(
        x, qtype.desc, dim, whole_range, block_ranges, seed, rotate, dtype or x.dtype, None
    )
    return result


def tensor_range(x: Tensor, qtype: QType) -> Tensor:
    """The range of `x` that sets its tensor scale. Ranges of several tensors merge by maximum."""
    if is_sharded(x):
        if qtype.format.rule.measure(qtype.format) is Measure.MEAN:
            return tensor_range(x.detach().full_tensor(), qtype)  # type: ignore[attr-defined]
        return largest_of_parts(x.detach(), lambda part: tensor_range(part, qtype))
    run = torch.ops.qat.tensor_range if is_watched(x) else _tensor_range
    result: Tensor = run(detached(x), qtype.desc)
    return result


def matrix_ranges(stack: Tensor, qtype: QType) -> Tensor:
    """`tensor_range` of each matrix of a stack."""
    result: Tensor = torch.ops.qat.matrix_ranges(detached(stack), qtype.desc)
    return result


def keep_mask(x: Tensor, drop: int) -> Tensor:
    """False at the `drop` smallest magnitudes along the last axis; among equals, at the first."""
    run = torch.ops.qat.keep_mask if is_watched(x) else _keep_mask
    result: Tensor = run(detached(x), drop)
    return result


def straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    """The values of `rounded`, with the gradient going to `x` unchanged."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return rounded
    result: Tensor = _StraightThrough.apply(x, rounded)
    return result


def detached(x: Tensor) -> Tensor:
    return x.detach() if x.requires_grad else x


def check_operand(x: Tensor, dim: int) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"only floating-point tensors can be quantized, not {found}")
    if not -max(x.ndim, 1) <= dim < max(x.ndim, 1):
        raise ValueError(f"dim {dim} is out of range for a tensor of shape {tuple(x.shape)}")


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rounded: Tensor) -> Tensor:
        return rounded.detach()  # not a view to autograd, so in-place operations may follow

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def is_watched(x: Tensor) -> bool:
    """Whether a compiler, tracer or transform must see the operator. If none must, its dispatch
    is skipped, which for one token costs as much as the rounding. Torch has no public
    question for the last four."""
    return (
        torch.compiler.is_compiling()
        or type(x) not in (Tensor, Parameter)
        or x.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._len_torch_function_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _quantize_sharded(
    x: Tensor,
    qtype: QType,
    dim: int,
    whole: Tensor | None,
    blocks: Tensor | None,
    rotate: bool,
    dtype: torch.dtype | None,
) -> Tensor:
    fmt, dim = qtype.format, dim % x.ndim
    across, along = fmt.block
    spans = {dim: x.shape[dim] if fmt.span == "row" else along, 1 - dim: across}
    if fmt.stochastic or rotate:  # the noise follows a value's place in the whole tensor
        spans = dict(enumerate(x.shape))
    elif fmt.has_tensor_scale and whole is None:
        whole = tensor_range(x, qtype)

    def run(local: Tensor, part: Callable[[Tensor], Tensor]) -> Tensor:
        ranges = None if blocks is None else part(blocks[0])
        options: dict[str, Any] = {"rotate": rotate, "dtype": dtype}
        return quantize(local, qtype, dim, whole_range=whole, block_ranges=ranges, **options)

    return locally(x, spans, run)


def _describe(desc: str) -> tuple[str, bool]:
    qtype = QType(desc)
    return qtype.desc, qtype.format.stochastic


# What the public `torch.compiler.assume_constant_result` does, without importing the compiler.
_describe._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _quantize(
    x: Tensor,
    desc: str,
    dim: int,
    whole_range: Tensor | None,
    block_ranges: Tensor | None,
    seed: Tensor | None,
    rotate: bool,
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    fmt, kernels = parse(desc)[1], backend_for(_device(x), backend)
    if x.numel() == 0:
        return x.new_empty(x.shape, dtype=dtype)
    if not fmt.has_tensor_scale:
        whole_range = None
    elif whole_range is None:
        whole_range = kernels.tensor_range(x, fmt, dim, rotate)
    run = kernels.launch if backend == "triton" else kernels.quantize  # asked for: no fallback
    result: Tensor = run(x, fmt, dim, whole_range, block_ranges, seed, rotate, dtype)
    return result


def _tensor_range(x: Tensor, desc: str) -> Tensor:
    result: Tensor = backend_for(_device(x), None).tensor_range(x, parse(desc)[1])
    return result


def _matrix_ranges(stack: Tensor, desc: str) -> Tensor:
    result: Tensor = backend_for(_device(stack), None).matrix_ranges(stack, parse(desc)[1])
    return result


def _keep_mask(x: Tensor, drop: int) -> Tensor:
    result: Tensor = backend_for(_device(x), None).keep_mask(x, drop)
    return result


def _device(x: Tensor) -> str:
    return "cpu" if x.is_cpu else x.device.type  # the second takes several times as long


def _quantize_shape(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=args[6])


def _tensor_range_shape(x: Tensor, desc: str) -> Tensor:
    fmt = parse(desc)[1]
    return x.new_empty(fmt.rule.range_width(fmt), dtype=torch.float32)


_library.impl("quantize", _quantize, "CompositeExplicitAutograd")
_library.impl("tensor_range", _tensor_range, "CompositeExplicitAutograd")
_library.impl("quantize", _quantize_shape, "Meta")
_library.impl("tensor_range", _tensor_range_shape, "Meta")
_library.impl("matrix_ranges", _matrix_ranges, "CompositeExplicitAutograd")
_library.impl(
    "matrix_ranges", lambda x, desc: _tensor_range_shape(x, desc).repeat(len(x), 1), "Meta"
)
_library.impl("keep_mask", _keep_mask, "CompositeExplicitAutograd")
_library.impl("keep_mask", lambda x, drop: x.new_empty(x.shape, dtype=torch.bool), "Meta")
