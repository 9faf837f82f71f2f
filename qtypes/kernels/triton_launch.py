"""The launchers of the Triton kernels, which take the arguments of `reference.py`'s functions.

They choose each kernel's grid and compile-time constants. Whether a kernel applies, and whether it
gives the reference's bits, is for `triton.py` to check.
"""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from qat.qtypes import hadamard
from qat.qtypes.blocks import Adaptation, Layout, kernel_layout, layout_of
from qat.qtypes.codes import Scaling, Stream
from qat.qtypes.elements import levels
from qat.qtypes.kernels.operands import check_streams, checked_ranges, prepare_operands
from qat.qtypes.kernels.triton_kernel import quantize_kernel
from qat.qtypes.kernels.triton_others import panel_kernel, select_kernel, unpack_kernel
from qat.qtypes.reference import adapted_ranges
from qat.qtypes.rules import SCALE_TYPES, exponent_constants
from qat.qtypes.sums import next_power_of_two, spare_bits
from qat.qtypes.table import FORMATS, Format

# A fused multiply-add would round once where the reference rounds twice.
OPTIONS = {"enable_fp_fusion": False}
_TILE = 2048  # the values that one program aims to hold
_PANEL_ROWS = 32  # the weight's rows that one program of `round_panel` holds


def quantize(
    x: Tensor,
    fmt: Format,
    dim: int,
    tensor_amax: Tensor | None,
    block_ranges: Tensor | None,
    seed: Tensor | None,
    rotate: bool,
    dtype: torch.dtype,
    multipliers: Tensor | None = None,
) -> Tensor:
    """Compute `reference.quantize`, in one launch even for a stack of matrices.

    Each block of a format of one level is first multiplied by its number in `multipliers`.
    """
    matrices = 1
    if tensor_amax is not None and tensor_amax.ndim == 2:
        matrices = len(x)
    x, fmt, layout, tensor_amax, block_ranges, rotate = prepare_operands(
        x, fmt, dim, tensor_amax, block_ranges, rotate
    )
    out = x.new_empty(x.shape, dtype=dtype)
    _run_quantize_kernel(
        x,
        out,
        layout,
        _quantize_constants(fmt, layout, rotate, dtype),
        matrices=matrices,
        tensor_amax=tensor_amax,
        block_ranges=block_ranges,
        seed=seed,
        listed_levels=_listed_levels(fmt, x),
        multipliers=multipliers,
    )
    return out


def quantize_adapted(
    weight: Tensor,
    fmt: Format,
    tensor_amax: Tensor | None,
    block_ranges: Tensor | None,
    adaptation: Adaptation,
    dtype: torch.dtype,
) -> Tensor:
    """Compute `reference.quantize_adapted` for multipliers alone, in a format of one level."""
    assert adaptation.multipliers is not None and adaptation.up is None and fmt.inner is None
    blocks = math.prod(layout_of(weight.shape, fmt, -1).counts)
    multipliers = checked_ranges(adaptation.multipliers, blocks, weight)
    block_ranges = adapted_ranges(block_ranges, adaptation)
    return quantize(weight, fmt, -1, tensor_amax, block_ranges, None, False, dtype, multipliers)


def tensor_range(x: Tensor, fmt: Format, dim: int = -1, rotate: bool = False) -> Tensor:
    """Compute `reference.tensor_range` for a format whose range is the amax."""
    return _amax_of_each(x[None], dim, rotate)[0]


def matrix_ranges(stack: Tensor, fmt: Format) -> Tensor:
    """Compute `reference.matrix_ranges` for a format whose range is the amax."""
    return _amax_of_each(stack, -1, rotate=False)


def best_factors(
    blocks: Tensor,
    importance: Tensor,
    fmt: Format,
    tensor_amax: Tensor | None,
    ranges: Tensor,
    factors: Tensor,
) -> Tensor:
    """Compute `reference.best_factors`."""
    if tensor_amax is not None:
        tensor_amax = checked_ranges(tensor_amax, 1, blocks)
    count, block_size = blocks.shape
    layout = Layout(1, count, block_size, 1, block_size)
    constants = _quantize_constants(fmt, layout, False, blocks.dtype) | {"TRIALS": len(factors)}
    best = blocks.new_empty(count, 1)
    _run_quantize_kernel(
        blocks,
        best,
        layout,
        constants,
        tensor_amax=tensor_amax,
        block_ranges=ranges.contiguous(),
        listed_levels=_listed_levels(fmt, blocks),
        importance=importance,
        factors=factors,
    )
    return best


def unpack(codes: Stream, scaling: Scaling, layout: Layout, dtype: torch.dtype) -> Tensor:
    """Compute `reference.unpack`."""
    check_streams(codes, scaling, layout)
    data_and_tables: list[Tensor | None] = []
    bits = []
    per_block = []
    for stream in (codes, *scaling.slots()):
        if stream is None:
            data_and_tables += [None, None]
            bits.append(0)
            per_block.append(0)
        else:
            data_and_tables += [stream.data.contiguous(), stream.table]
            bits.append(stream.bits)
            per_block.append(stream.per_block)

    out = codes.data.new_empty(layout.shape, dtype=dtype)
    width = min(next_power_of_two(layout.cols), _TILE // 2)
    programs_per_row = (layout.cols + width - 1) // width
    run(
        unpack_kernel,
        (layout.batch * layout.rows * programs_per_row,),
        out,
        *data_and_tables,
        layout.rows,
        layout.cols,
        BITS=tuple(bits),
        PER_BLOCK=tuple(per_block),
        WIDTH=width,
        BLOCK_ROWS=layout.block_rows,
        BLOCK_COLS=layout.block_cols,
        DTYPE_MAX=torch.finfo(dtype).max,
    )
    return out


def keep_mask(x: Tensor, drop: int) -> Tensor:
    """Compute `reference.keep_mask`."""
    width = x.shape[-1]
    rows = x.numel() // width
    padded_width = next_power_of_two(width)
    lanes = max(_TILE // padded_width, 1)
    grid = ((rows + lanes - 1) // lanes,)
    keep = x.new_empty(x.shape, dtype=torch.uint8)
    run(select_kernel, grid, x.contiguous(), keep, rows, width, drop, N=lanes, S=padded_width)
    return keep.view(torch.bool)


def round_panel(
    targets: Tensor,
    rounded: Tensor,
    feedback: Tensor,
    step: Tensor,
    zero: Tensor | None,
    levels: Tensor,
) -> None:
    """Run `reference.round_panel`."""
    columns, rows = targets.shape[-2:]
    matrices = 1
    matrix_stride = 0
    if targets.ndim == 3:
        matrices = len(targets)
        matrix_stride = targets.stride(0)
    others = [other for other in (rounded, step, zero) if other is not None]
    if matrices > 1 and any(other.stride(0) != matrix_stride for other in others):
        raise ValueError("the panels of a batch must lie equally far apart in all its tensors")
    run(
        panel_kernel,
        ((rows + _PANEL_ROWS - 1) // _PANEL_ROWS, matrices),
        targets,
        rounded,
        feedback,
        step,
        zero,
        levels,
        rows,
        matrix_stride,
        COLUMNS=columns,
        PADDED_COLUMNS=next_power_of_two(columns),
        N=_PANEL_ROWS,
        LEVELS=len(levels),
        BITS=(len(levels) - 1).bit_length(),
    )


def run(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: object) -> None:
    """Launch `kernel` on the device of its first argument."""
    first = arguments[0]
    if not first.is_cuda:
        kernel[grid](*map(_for_interpreter, arguments), **constants, **OPTIONS)
    elif first.get_device() == torch.cuda.current_device():
        kernel[grid](*arguments, **constants, **OPTIONS)
    else:
        with torch.cuda.device(first.device):
            kernel[grid](*arguments, **constants, **OPTIONS)


def _for_interpreter(argument: Any) -> Any:
    """Pass a bf16 tensor as int16, because Triton's interpreter rounds to bf16 wrongly."""
    if getattr(argument, "dtype", None) is torch.bfloat16:
        return argument.view(torch.int16)
    return argument


def _amax_of_each(stack: Tensor, dim: int, rotate: bool) -> Tensor:
    """Return the largest finite magnitude of each tensor of `stack`, as [len(stack), 1]."""
    # Magnitudes are ordered as their bits are, so the kernel takes an atomic maximum of integers.
    amax_bits = stack.new_zeros(len(stack), 1, dtype=torch.int32)
    layout, _ = kernel_layout(stack.shape[1:], FORMATS["none"], dim, rotate)
    # The kernel returns before it rounds, so any format serves for the constants.
    constants = _quantize_constants(FORMATS["bf16"], layout, rotate, torch.float32)
    constants = constants | {"AMAX_ONLY": True}
    _run_quantize_kernel(stack.contiguous(), amax_bits, layout, constants, matrices=len(stack))
    return amax_bits.view(torch.float32)


def _run_quantize_kernel(
    source: Tensor,
    target: Tensor,
    layout: Layout,
    constants: dict[str, Any],
    *,
    matrices: int = 1,
    tensor_amax: Tensor | None = None,
    block_ranges: Tensor | None = None,
    seed: Tensor | None = None,
    listed_levels: Tensor | None = None,
    importance: Tensor | None = None,
    factors: Tensor | None = None,
    multipliers: Tensor | None = None,
) -> None:
    """Launch `quantize_kernel` over every block of `matrices` tensors, each of this `layout`."""
    batch, down, across = layout.counts
    blocks = batch * down * across
    lanes = constants["N"]
    if layout.block_cols == 1:  # a program's blocks stand side by side, in one band of rows
        programs = batch * down * ((across + lanes - 1) // lanes)
    else:
        programs = (blocks + lanes - 1) // lanes
    run(
        quantize_kernel,
        (programs, matrices),
        source,
        target,
        tensor_amax,
        block_ranges,
        seed,
        listed_levels,
        importance,
        factors,
        multipliers,
        blocks,
        layout.rows,
        layout.cols,
        **constants,
    )


def _listed_levels(fmt: Format, x: Tensor) -> Tensor | None:
    """Return the table of levels on the device of `x`, if the format's element needs one."""
    if fmt.element is None or not fmt.element.listed:
        return None
    return levels(fmt.element, x.device)


@lru_cache(maxsize=4096)
def _quantize_constants(
    fmt: Format, layout: Layout, rotate: bool, dtype: torch.dtype
) -> dict[str, Any]:
    """Return the compile-time arguments of `quantize_kernel`. They are cached: do not mutate."""
    element = fmt.element
    assert element is not None
    padded_size = next_power_of_two(layout.block_size)
    lanes = max(_TILE // padded_size, 1)
    if layout.block_cols == 1 and padded_size <= 256:
        # Blocks that run down the columns need enough of them side by side to fill a memory line.
        lanes = max(lanes, 32)
    exponents = exponent_constants(fmt)
    return {
        # The tile and the job.
        "N": lanes,
        "S": padded_size,
        "BLOCK_ROWS": layout.block_rows,
        "BLOCK_COLS": layout.block_cols,
        "SIGNS": hadamard.SIGNS if rotate else 0,
        "AMAX_ONLY": False,
        "TRIALS": 1,
        "DTYPE_MAX": torch.finfo(dtype).max,
        # The scale rule.
        "RULE": fmt.rule.kernel,
        "MEASURE": int(fmt.rule.measure(fmt)),
        "SPARE": spare_bits(layout.block_size),
        "HAS_OFFSET": fmt.rule.has_offset,
        "MULTIPLIES": fmt.rule.multiplies(fmt),
        "ELEMENTWISE": fmt.elementwise,
        "DIVISOR": float(fmt.divisor),
        "SCALE_TYPE": list(SCALE_TYPES).index(fmt.scale_type),
        # Minifloat scales.
        "TENSOR_TOP": float(fmt.tensor_top),
        "FOUR_OVER_SIX": fmt.four_over_six,
        "SCALE_MANTISSA": fmt.scale_element.mantissa,
        "SCALE_EMIN": fmt.scale_element.emin,
        "SCALE_MAX": fmt.scale_element.highest,
        # Power-of-two scales.
        "RCEIL": fmt.exponent_rule == "rceil",
        "CARRY": exponents.carry,
        "EXP_OFFSET": exponents.offset,
        "EXP_MIN": exponents.lowest,
        "EXP_MAX": exponents.highest,
        # The element.
        "GRID": int(element.grid),
        "SIGN_BIT": element.sign_bit,
        "MANTISSA": element.mantissa,
        "EMIN": element.emin,
        "LOWEST": element.lowest,
        "HIGHEST": element.highest,
        "LEVELS": len(element.listed),
        "BITS": element.bits,
    }
