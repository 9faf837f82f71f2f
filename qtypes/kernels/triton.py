"""The CUDA backend: the Triton kernels behind the same functions as `reference.py`.

The kernels have run in Triton's interpreter and been compiled for sm_80, sm_90 and sm_100, but
have not run on a GPU. So each variant is compared with the reference on a small tensor before its
first use. The lean kernels are tried first, then the general ones, and the reference runs wherever
none applies or passes.
"""

import logging
import math
from collections.abc import Callable, Hashable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from qat.qtypes import hadamard, hardware, reference
from qat.qtypes.blocks import Adaptation, Layout, layout_of
from qat.qtypes.codes import Scaling, Stream
from qat.qtypes.elements import Element
from qat.qtypes.kernels import trials, triton_launch
from qat.qtypes.kernels import triton_lean_launch as lean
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
    """Compute `reference.quantize`, by the lean kernel where it applies."""
    arguments = (x, fmt, dim, tensor_amax, block_ranges, seed, rotate, dtype)
    trial_dim = _trial_dim(x.shape, dim)
    plan = _lean_plan(x, dtype, fmt, dim, rotate, lean.is_stack(tensor_amax))
    if plan is not None:
        has_ranges = block_ranges is not None

        def lean_trial() -> trials.Arguments:
            sample = trials.awkward_values(plan.sample_shape, x.dtype, fmt)
            return trials.for_quantize(sample, fmt, trial_dim, rotate, dtype, has_ranges)

        variant = (plan.tile, fmt, x.dtype, dtype, has_ranges)
        if _passes(lean, "quantize", x.device, variant, lean_trial):
            return lean.quantize(*arguments)
    if not _can_quantize(x, fmt, dim, dtype):
        return reference.quantize(*arguments)

    def trial() -> trials.Arguments:
        sample = trials.values(_TRIAL_SIZE, x.dtype)
        return trials.for_quantize(sample, fmt, trial_dim, rotate, dtype)

    run = _checked_kernel("quantize", x.device, (fmt, x.dtype, dtype, trial_dim, rotate), trial)
    return run(*arguments)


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
    if _lean_plan(x, dtype, fmt, dim, rotate, lean.is_stack(tensor_amax)) is not None:
        return lean.quantize(x, fmt, dim, tensor_amax, block_ranges, seed, rotate, dtype)
    if not _can_quantize(x, fmt, dim, dtype):
        raise ValueError("the Triton kernel does not cover this format, dtype or length of row")
    return triton_launch.quantize(x, fmt, dim, tensor_amax, block_ranges, seed, rotate, dtype)


def adapt(weight: Tensor, layout: Layout, adaptation: Adaptation, dtype: torch.dtype) -> Tensor:
    """Compute `reference.adapt`."""
    plan = lean.plan_of_layout(layout)
    if plan is not None and plan.takes(adaptation) and {weight.dtype, dtype} <= {*FLOATS}:

        def trial() -> trials.Arguments:
            return *_adapted_sample(plan, weight.dtype, layout, adaptation), dtype

        variant = (plan.tile, weight.dtype, dtype, _parts(adaptation))
        if _passes(lean, "adapt", weight.device, variant, trial):
            return lean.adapt(weight, layout, adaptation, dtype)
    return reference.adapt(weight, layout, adaptation, dtype)


def quantize_adapted(
    weight: Tensor,
    fmt: Format,
    tensor_amax: Tensor | None,
    block_ranges: Tensor | None,
    adaptation: Adaptation,
    dtype: torch.dtype,
) -> Tensor:
    """Compute `reference.quantize_adapted`, in one pass where a kernel applies."""
    arguments = (weight, fmt, tensor_amax, block_ranges, adaptation, dtype)
    has_ranges = block_ranges is not None
    parts = _parts(adaptation)
    variant = (fmt, weight.dtype, dtype, has_ranges, parts)

    def trial(shape: tuple[int, int] = (_TRIAL_SIZE, _TRIAL_SIZE)) -> trials.Arguments:
        sample = trials.whole_numbers(shape, weight.dtype)
        return trials.for_quantize_adapted(sample, fmt, dtype, has_ranges, *parts)

    plan = _lean_plan(weight, dtype, fmt, -1)
    if plan is not None and plan.takes(adaptation):
        lean_trial = partial(trial, plan.sample_shape)
        if _passes(lean, "quantize_adapted", weight.device, (plan.tile, variant), lean_trial):
            return lean.quantize_adapted(*arguments)
    is_general = (
        parts == (True, False) and fmt.inner is None and _can_quantize(weight, fmt, -1, dtype)
    )
    if is_general and _passes(triton_launch, "quantize_adapted", weight.device, variant, trial):
        return triton_launch.quantize_adapted(*arguments)
    adapted = adapt(weight, layout_of(weight.shape, fmt, -1), adaptation, torch.float32)
    block_ranges = reference.adapted_ranges(block_ranges, adaptation)
    return quantize(adapted, fmt, -1, tensor_amax, block_ranges, None, False, dtype)


def adapted_gradients(
    grad: Tensor, weight: Tensor, layout: Layout, adaptation: Adaptation, dtype: torch.dtype | None
) -> tuple[Tensor | None, Tensor]:
    """Compute `reference.adapted_gradients`."""
    plan = lean.plan_of_layout(layout)
    has_floats = {grad.dtype, weight.dtype, dtype} <= {*FLOATS, None}
    if plan is not None and plan.takes(adaptation) and has_floats:

        def trial() -> trials.Arguments:
            sample_grad = trials.whole_numbers(plan.sample_shape, grad.dtype, seed=1)
            return sample_grad, *_adapted_sample(plan, weight.dtype, layout, adaptation), dtype

        variant = (plan.tile, grad.dtype, weight.dtype, dtype, _parts(adaptation))
        if _passes(lean, "adapted_gradients", weight.device, variant, trial):
            return lean.adapted_gradients(grad, weight, layout, adaptation, dtype)
    return reference.adapted_gradients(grad, weight, layout, adaptation, dtype)


def pack(
    x: Tensor,
    fmt: Format,
    dim: int,
    tensor_amax: Tensor | None,
    block_ranges: Tensor | None,
    seed: Tensor | None,
) -> dict[str, Tensor]:
    """Compute `reference.pack`."""
    plan = _lean_plan(x, x.dtype, fmt, dim)
    if plan is not None and lean.has_byte_codes(fmt) and not fmt.elementwise:
        has_ranges = block_ranges is not None

        def trial() -> trials.Arguments:
            sample = trials.awkward_values(plan.sample_shape, x.dtype, fmt)
            return trials.for_pack(sample, fmt, _trial_dim(x.shape, dim), has_ranges)

        variant = (plan.tile, fmt, x.dtype, has_ranges, plan.cols % 2)
        if _passes(lean, "pack", x.device, variant, trial):
            return lean.pack(x, fmt, dim, tensor_amax, block_ranges, seed)
    return reference.pack(x, fmt, dim, tensor_amax, block_ranges, seed)


def encode_operand(
    x: Tensor,
    fmt: Format,
    dim: int,
    tensor_amax: Tensor | None,
    block_ranges: Tensor | None,
    seed: Tensor | None,
    rotate: bool,
    carrier: Element | None,
) -> hardware.Codes:
    """Compute `reference.encode_operand`."""
    if rotate and (carrier is not None or fmt.span != "block" or fmt.block[0] > 1):
        x = hadamard.rotate(x, dim)  # a tile would not hold all that a scale depends on
        rotate = False
    arguments = (x, fmt, dim, tensor_amax, block_ranges, seed, rotate, carrier)
    plan = lean.plan_for(x.shape, fmt, dim, rotate, transposed=dim == 0)
    if plan is not None and x.dtype in FLOATS:
        has_ranges = block_ranges is not None

        def trial() -> trials.Arguments:
            sample = trials.awkward_values(plan.sample_shape, x.dtype, fmt)
            return trials.for_encode_operand(sample, fmt, dim, rotate, carrier, has_ranges)

        variant = (plan.tile, fmt, dim, x.dtype, has_ranges, carrier)
        if _passes(lean, "encode_operand", x.device, variant, trial):
            return lean.encode_operand(*arguments)
    return reference.encode_operand(*arguments)


def scale_sums(
    sums: Tensor, row_scales: Tensor, column_scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """Compute `reference.scale_sums`."""
    plan = lean.plan_of_layout(Layout(1, len(row_scales), len(column_scales), 1, 1))
    if plan is not None and dtype in FLOATS:

        def trial() -> trials.Arguments:
            return trials.for_scale_sums(plan.sample_shape, dtype)

        if _passes(lean, "scale_sums", sums.device, (plan.tile, dtype), trial):
            return lean.scale_sums(sums, row_scales, column_scales, dtype)
    return reference.scale_sums(sums, row_scales, column_scales, dtype)


def tensor_range(x: Tensor, fmt: Format, dim: int = -1, rotate: bool = False) -> Tensor:
    """Compute `reference.tensor_range`."""
    if not _can_measure(x, fmt):
        return reference.tensor_range(x, fmt, dim, rotate)
    plan = lean.plan_for_amax(x.shape, dim, rotate)
    if plan is not None:

        def lean_trial() -> trials.Arguments:
            sample = trials.awkward_values(plan.sample_shape, x.dtype, FORMATS["nvfp4"])
            sample[1, 0] = torch.nan
            return sample, fmt, _trial_dim(x.shape, dim), rotate

        if _passes(lean, "tensor_range", x.device, (plan.tile, x.dtype), lean_trial):
            return lean.tensor_range(x, fmt, dim, rotate)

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
    columns = targets.shape[-2]
    has_zero = zero is not None

    def trial() -> trials.Arguments:
        batch = trials.values(128).view(2, 64, 128)
        return trials.for_round_panel(batch, FORMATS["int4"], columns, has_zero)

    run = _checked_kernel("round_panel", targets.device, (columns, has_zero), trial)
    run(targets, rounded, feedback, step, zero, levels)


def _can_quantize(x: Tensor, fmt: Format, dim: int, dtype: torch.dtype) -> bool:
    block_fits = layout_of(x.shape, fmt, dim).block_size <= _LARGEST_BLOCK
    return fmt.element is not None and block_fits and x.dtype in FLOATS and dtype in FLOATS


def _can_measure(x: Tensor, fmt: Format) -> bool:
    """Return whether a kernel can find the range of `x`. They cover the ranges that are an amax."""
    return fmt.rule.measure(fmt) is Measure.LARGEST and x.dtype in FLOATS and x.numel() > 0


def _lean_plan(
    x: Tensor, dtype: torch.dtype, fmt: Format, dim: int, rotate: bool = False, stack: bool = False
) -> lean.Plan | None:
    if x.dtype not in FLOATS or dtype not in FLOATS:
        return None
    return lean.plan_for(x.shape, fmt, dim, rotate, stack)


def _trial_dim(shape: torch.Size, dim: int) -> int:
    """Return -1 if blocks along `dim` run along the rows, and 0 if they run down the columns."""
    if dim == -1 or not shape or math.prod(shape[dim % len(shape) + 1 :]) == 1:
        return -1
    return 0


def _parts(adaptation: Adaptation) -> tuple[bool, bool]:
    """Return whether there are multipliers, and whether there is a low-rank update."""
    return adaptation.multipliers is not None, adaptation.up is not None


def _adapted_sample(
    plan: lean.Plan, dtype: torch.dtype, layout: Layout, like: Adaptation
) -> tuple[Tensor, Layout, Adaptation]:
    """Return a small weight with the blocks of `layout`, its own layout, and an adaptation."""
    rows, cols = plan.sample_shape
    layout = layout._replace(rows=rows, cols=cols)
    weight = trials.whole_numbers((rows, cols), dtype)
    return weight, layout, trials.exact_adaptation(layout, *_parts(like))


def _checked_kernel(
    name: str, device: torch.device, variant: Hashable, trial: Callable[[], trials.Arguments]
) -> Callable[..., Tensor]:
    """Return the general kernel `name` if it `_passes`, or else the reference's function."""
    if _passes(triton_launch, name, device, variant, trial):
        return getattr(triton_launch, name)
    return getattr(reference, name)


def _passes(
    launchers: ModuleType,
    name: str,
    device: torch.device,
    variant: Hashable,
    trial: Callable[[], trials.Arguments],
) -> bool:
    """Return whether this variant of the launcher `name` gives the reference's bits.

    The check runs once for each device and `variant`, on the arguments that `trial` builds.
    """
    key = (launchers, name, device, variant)
    passed = _passed_check.get(key)
    if passed is None:
        problem = trials.problem(getattr(launchers, name), name, trial(), device)
        passed = problem is None
        _passed_check[key] = passed
        if not passed:
            logger.warning(
                "Triton's %s failed its check, so a slower way is taken: %s", name, problem
            )
    return passed
