"""`fake_quantize`, and the torch operators in front of the backends.

Each operator appears three times here: as the function that layers call, as its implementation,
which picks a backend, and as its meta function, which gives a compiler the result's shape.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from qat.qtypes import noise, reference
from qat.qtypes.backends import BACKENDS, backend_for
from qat.qtypes.descriptor import QType, parse
from qat.qtypes.scales import Measure
from qat.qtypes.sharding import is_sharded, locally, max_over_shards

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
    if dim is None:
        dim = getattr(qtype, "axis", -1)
    check_operand(x, dim)
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}")
    if isinstance(qtype, QType):
        qtype = qtype.desc
    desc, stochastic = _describe(qtype)
    if desc == "none":
        return x
    seed = None
    if stochastic:
        seed = noise.new_seed(x.device)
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
    """Round `x` as `fake_quantize` does, but with no gradient and with control over the scales.

    Args:
        x: A floating-point tensor, or a DTensor.
        qtype: The format.
        dim: The axis along which blocks run.
        whole_range: Replaces the measured range (usually the amax) behind a tensor scale. For a
            stack of matrices, it may have a row for each.
        block_ranges: Replace the measured ranges of the blocks.
        rotate: Whether to apply the Hadamard rotation along `dim` first. The result stays rotated.
        dtype: The result's dtype; by default that of `x`.
    """
    if is_sharded(x):
        return _quantize_sharded(x.detach(), qtype, dim, whole_range, block_ranges, rotate, dtype)
    x = detached(x)
    seed = None
    if qtype.format.stochastic:
        seed = noise.new_seed(x.device)
    operator = _quantize
    if is_watched(x):
        operator = torch.ops.qat.quantize
    return operator(
        x, qtype.desc, dim, whole_range, block_ranges, seed, rotate, dtype or x.dtype, None
    )


def tensor_range(x: Tensor, qtype: QType) -> Tensor:
    """Return the range of `x` that sets its tensor scale: for most formats, its amax.

    The ranges of several tensors merge by maximum.
    """
    if is_sharded(x):
        if qtype.format.rule.measure(qtype.format) is Measure.MEAN:
            # The largest of the shards' means is not the tensor's mean.
            return tensor_range(x.detach().full_tensor(), qtype)  # type: ignore[attr-defined]
        return max_over_shards(x.detach(), lambda shard: tensor_range(shard, qtype))
    if is_watched(x):
        return torch.ops.qat.tensor_range(detached(x), qtype.desc)
    return _tensor_range(detached(x), qtype.desc)


def matrix_ranges(stack: Tensor, qtype: QType) -> Tensor:
    """Return the `tensor_range` of each matrix of a stack, one in each row."""
    return torch.ops.qat.matrix_ranges(detached(stack), qtype.desc)


def keep_mask(x: Tensor, drop: int) -> Tensor:
    """Return a mask that is False at the `drop` smallest magnitudes along the last axis.

    Among equal magnitudes, the first are dropped.
    """
    if is_watched(x):
        return torch.ops.qat.keep_mask(detached(x), drop)
    return _keep_mask(detached(x), drop)


def straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    """Return the values of `rounded`, with the gradient going to `x` unchanged."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return rounded
    return _StraightThrough.apply(x, rounded)


class _StraightThrough(torch.autograd.Function):
    """The straight-through estimator, which takes rounding for the identity in backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rounded: Tensor) -> Tensor:
        return rounded.detach()  # not a view to autograd, so in-place operations may follow

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def detached(x: Tensor) -> Tensor:
    """Return `x` without a gradient, and skip the cost of `detach` if it has none."""
    if x.requires_grad:
        return x.detach()
    return x


def check_operand(x: Tensor, dim: int) -> None:
    """Raise ValueError unless `x` is a floating-point tensor that has the axis `dim`."""
    if not isinstance(x, Tensor):
        raise ValueError(f"only floating-point tensors can be quantized, not {type(x).__name__}")
    if not x.is_floating_point():
        raise ValueError(f"only floating-point tensors can be quantized, not {x.dtype}")
    ndim = max(x.ndim, 1)  # a scalar counts as a vector of one value
    if not -ndim <= dim < ndim:
        raise ValueError(f"dim {dim} is out of range for a tensor of shape {tuple(x.shape)}")


def is_watched(x: Tensor) -> bool:
    """Return whether a compiler, tracer or transform must see the operators that run on `x`.

    If none must, callers skip torch's dispatcher, which for one token costs as much as the
    rounding does.
    """
    return (
        torch.compiler.is_compiling()
        or type(x) not in (Tensor, Parameter)
        or x.is_meta
        # Torch has no public way to ask for these four.
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._len_torch_function_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def kernel_for(x: Tensor, name: str) -> Callable[..., Any]:
    """Return the function `name` of the backend for `x`, where no operator stands in front of it.

    The reference's function serves if the backend has none, or if a tracer must follow it.
    """
    plain: Callable[..., Any] = getattr(reference, name)
    if is_watched(x):
        return plain
    return getattr(backend_for(_device_type(x), None), name, plain)


def _quantize_sharded(
    x: Tensor,
    qtype: QType,
    dim: int,
    tensor_amax: Tensor | None,
    block_ranges: Tensor | None,
    rotate: bool,
    dtype: torch.dtype | None,
) -> Tensor:
    """Quantize a DTensor matrix shard by shard, gathering it only if a block crosses shards."""
    fmt = qtype.format
    dim %= x.ndim
    across, along = fmt.block
    if fmt.span == "row":
        along = x.shape[dim]
    spans = {dim: along, 1 - dim: across}
    if fmt.stochastic or rotate:
        # The noise follows a value's position in the unsharded tensor, so gather all of it.
        spans = dict(enumerate(x.shape))
    elif fmt.has_tensor_scale and tensor_amax is None:
        tensor_amax = tensor_range(x, qtype)

    def quantize_shard(shard: Tensor, shard_blocks: Callable[[Tensor], Tensor]) -> Tensor:
        shard_ranges = None
        if block_ranges is not None:
            shard_ranges = shard_blocks(block_ranges[0])  # without the layout's batch axis
        return quantize(
            shard,
            qtype,
            dim,
            whole_range=tensor_amax,
            block_ranges=shard_ranges,
            rotate=rotate,
            dtype=dtype,
        )

    return locally(x, spans, quantize_shard)


def _describe(desc: str) -> tuple[str, bool]:
    """Return the canonical spelling of a descriptor, and whether it rounds stochastically."""
    qtype = QType(desc)
    return qtype.desc, qtype.format.stochastic


# The compiler must not trace the parser. This mark is what the public
# `torch.compiler.assume_constant_result` sets, but setting it here does not import the compiler.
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
    """Implement `qat::quantize`: measure the tensor's range if need be, and call the backend."""
    _, fmt = parse(desc)
    kernels = backend_for(_device_type(x), backend)
    if x.numel() == 0:
        return x.new_empty(x.shape, dtype=dtype)
    if not fmt.has_tensor_scale:
        whole_range = None
    elif whole_range is None:
        whole_range = kernels.tensor_range(x, fmt, dim, rotate)
    run = kernels.quantize
    if backend == "triton":  # a backend that was asked for must not hand over to another
        run = kernels.quantize_without_fallback
    return run(x, fmt, dim, whole_range, block_ranges, seed, rotate, dtype)


def _tensor_range(x: Tensor, desc: str) -> Tensor:
    _, fmt = parse(desc)
    return backend_for(_device_type(x), None).tensor_range(x, fmt)


def _matrix_ranges(stack: Tensor, desc: str) -> Tensor:
    _, fmt = parse(desc)
    return backend_for(_device_type(stack), None).matrix_ranges(stack, fmt)


def _keep_mask(x: Tensor, drop: int) -> Tensor:
    return backend_for(_device_type(x), None).keep_mask(x, drop)


def _device_type(x: Tensor) -> str:
    if x.is_cpu:  # this is several times as fast as reading `x.device.type`
        return "cpu"
    return x.device.type


def _quantize_meta(x: Tensor, *other_arguments: Any) -> Tensor:
    *_, dtype, _backend = other_arguments
    return x.new_empty(x.shape, dtype=dtype)


def _tensor_range_meta(x: Tensor, desc: str) -> Tensor:
    _, fmt = parse(desc)
    return x.new_empty(fmt.rule.range_width(fmt), dtype=torch.float32)


def _matrix_ranges_meta(stack: Tensor, desc: str) -> Tensor:
    return _tensor_range_meta(stack, desc).repeat(len(stack), 1)


def _keep_mask_meta(x: Tensor, drop: int) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.bool)


_library.impl("quantize", _quantize, "CompositeExplicitAutograd")
_library.impl("quantize", _quantize_meta, "Meta")
_library.impl("tensor_range", _tensor_range, "CompositeExplicitAutograd")
_library.impl("tensor_range", _tensor_range_meta, "Meta")
_library.impl("matrix_ranges", _matrix_ranges, "CompositeExplicitAutograd")
_library.impl("matrix_ranges", _matrix_ranges_meta, "Meta")
_library.impl("keep_mask", _keep_mask, "CompositeExplicitAutograd")
_library.impl("keep_mask", _keep_mask_meta, "Meta")
