"""The CUDA backend: the Triton kernels behind the same functions as `reference.py`.

The kernels have run in Triton's interpreter and been compiled for sm_80, sm_90 and sm_100, but
have not run on a GPU. So each variant is compared with the reference on a small tensor before its
first use. The reference runs in place of a variant that fails, and wherever no kernel applies.
"""

import logging
import math
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from qat.qtypes import reference
from qat.qtypes.blocks import Layout, layout_of
from qat.qtypes.codes import Scaling, Stream
from qat.qtypes.kernels import trials, triton_launch
from qat.qtypes.kernels.operands import FLOATS
from qat.qtypes.scales import Measure
from qat.qtypes.table import FORMATS, Format

logger = logging.getLogger(__name__)

_LARGEST_BLOCK = 2**15  # one program must hold an entire block
_TRIAL_SIZE = 80  # the side of the square on which a variant is checked
_passed_check: dict[Hashable, bool] = {}  # by function, device and variant


def quantize(
    x: Tensor,
    fmt: Format,
    dim: int,
    tensor_amax: Tensor | None,
    block_ranges: Tensor | None,
    seed: Tensor | None,
    rotate: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Compute `reference.quantize`."""
    if not _can_quantize(x, fmt, dim, dtype):
        return reference.quantize(x, fmt, dim, tensor_amax, block_ranges, seed, rotate, dtype)
    # Blocks along the rows and blocks down the columns are different variants.
    trial_dim = 0
    if x.ndim == 0 or math.prod(x.shape[dim % x.ndim + 1 :]) == 1:
        trial_dim = -1

    def trial() -> trials.Arguments:
        sample = trials.values(_TRIAL_SIZE, x.dtype)
        return trials.for_quantize(sample, fmt, trial_dim, rotate, dtype)

    run = _checked_kernel("quantize", x.device, (fmt, x.dtype, dtype, trial_dim, rotate), trial)
    return run(x, fmt, dim, tensor_amax, block_ranges, seed, rotate, dtype)


def quantize_without_fallback(
    x: Tensor,
    fmt: Format,
    dim: int,
    tensor_amax: Tensor | None,
    block_ranges: Tensor | None,
    seed: Tensor | None,
    rotate: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Run the kernel of `quantize` unchecked, or raise ValueError if it does not apply."""
    if not _can_quantize(x, fmt, dim, dtype):
        raise ValueError("the Triton kernel does not cover this format, dtype or length of row")
    return triton_launch.quantize(x, fmt, dim, tensor_amax, block_ranges, seed, rotate, dtype)


def tensor_range(x: Tensor, fmt: Format, dim: int = -1, rotate: bool = False) -> Tensor:
    """Compute `reference.tensor_range`."""
    if not _can_measure(x, fmt):
        return reference.tensor_range(x, fmt, dim, rotate)

    def trial() -> trials.Arguments:
        return trials.values(_TRIAL_SIZE, x.dtype), fmt, -1, rotate

    run = _checked_kernel("tensor_range", x.device, (x.dtype, rotate), trial)
    return run(x, fmt, dim, rotate)


def matrix_ranges(stack: Tensor, fmt: Format) -> Tensor:
    """Compute `reference.matrix_ranges`."""
    if not _can_measure(stack, fmt):
        return reference.matrix_ranges(stack, fmt)

    def trial() -> trials.Arguments:
        return trials.values(_TRIAL_SIZE, stack.dtype).view(4, -1, _TRIAL_SIZE), fmt

    run = _checked_kernel("matrix_ranges", stack.device, stack.dtype, trial)
    return run(stack, fmt)


def keep_mask(x: Tensor, drop: int) -> Tensor:
    """Compute `reference.keep_mask`."""
    if x.dtype not in FLOATS or x.numel() == 0 or not 0 < drop < x.shape[-1] <= _LARGEST_BLOCK:
        return reference.keep_mask(x, drop)

    def trial() -> trials.Arguments:
        return trials.values(_TRIAL_SIZE, x.dtype), 30

    run = _checked_kernel("keep_mask", x.device, x.dtype, trial)
    return run(x, drop)


def unpack(codes: Stream, scaling: Scaling, layout: Layout, dtype: torch.dtype) -> Tensor:
    """Compute `reference.unpack`."""
    if dtype not in FLOATS:
        return reference.unpack(codes, scaling, layout, dtype)

    def trial() -> trials.Arguments:
        # The format is not known here, so the check runs on this very tensor.
        return trials.moved((codes, scaling, layout, dtype), torch.device("cpu"))

    variant: list[Hashable] = [layout.block_rows, layout.block_cols, dtype]
    for stream in (codes, *scaling.slots()):
        if stream is None:
            variant.append(None)
        else:
            variant.append((stream.data.dtype, stream.bits, stream.per_block))
    run = _checked_kernel("unpack", codes.data.device, tuple(variant), trial)
    return run(codes, scaling, layout, dtype)


def best_factors(
    blocks: Tensor,
    importance: Tensor,
    fmt: Format,
    tensor_amax: Tensor | None,
    ranges: Tensor,
    factors: Tensor,
) -> Tensor:
    """Compute `reference.best_factors`."""
    if blocks.shape[1] > _LARGEST_BLOCK:
        return reference.best_factors(blocks, importance, fmt, tensor_amax, ranges, factors)

    def trial() -> trials.Arguments:
        return trials.for_best_factors(trials.values(_TRIAL_SIZE), fmt)

    run = _checked_kernel("best_factors", blocks.device, fmt, trial)
    return run(blocks, importance, fmt, tensor_amax, ranges, factors)


def round_panel(
    targets: Tensor,
    rounded: Tensor,
    feedback: Tensor,
    step: Tensor,
    zero: Tensor | None,
    levels: Tensor,
) -> None:
    """Run `reference.round_panel`."""
    columns = len(targets)
    has_zero = zero is not None

    def trial() -> trials.Arguments:
        return trials.for_round_panel(trials.values(128), FORMATS["int4"], columns, has_zero)

    run = _checked_kernel("round_panel", targets.device, (columns, has_zero), trial)
    run(targets, rounded, feedback, step, zero, levels)


def _can_quantize(x: Tensor, fmt: Format, dim: int, dtype: torch.dtype) -> bool:
    block_fits = layout_of(x.shape, fmt, dim).block_size <= _LARGEST_BLOCK
    return fmt.element is not None and block_fits and x.dtype in FLOATS and dtype in FLOATS


def _can_measure(x: Tensor, fmt: Format) -> bool:
    """Return whether a kernel can find the range of `x`. They cover the ranges that are an amax."""
    return fmt.rule.measure(fmt) is Measure.LARGEST and x.dtype in FLOATS and x.numel() > 0


def _checked_kernel(
    name: str, device: torch.device, variant: Hashable, trial: Callable[[], trials.Arguments]
) -> Callable[..., Tensor]:
    """Return the kernel `name` if this variant of it passes its check, or else the reference's.

    The check runs once for each device and `variant`, on the arguments that `trial` builds.
    """
    kernel = getattr(triton_launch, name)
    key = (name, device, variant)
    passed = _passed_check.get(key)
    if passed is None:
        problem = trials.problem(kernel, name, trial(), device)
        passed = problem is None
        _passed_check[key] = passed
        if not passed:
            logger.warning(
                "Triton's %s failed its check, so the reference runs instead: %s", name, problem
            )
    if passed:
        return kernel
    return getattr(reference, name)
