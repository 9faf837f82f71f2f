"""The launchers of the lean Triton kernels, which take the arguments of `reference.py`'s functions.

Each needs a `Plan` to exist for its tensor, which is for `triton.py` to check. Plans are cached,
so a call costs the host little more than an allocation and Triton's own launch.
"""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from qat.qtypes import hadamard, hardware
from qat.qtypes.blocks import Adaptation, Layout, layout_of, layout_of_runs
from qat.qtypes.codes import pack_bits
from qat.qtypes.elements import E4M3, Element, Grid
from qat.qtypes.kernels.operands import checked_ranges
from qat.qtypes.kernels.triton_launch import run
from qat.qtypes.kernels.triton_lean import (
    amax_kernel,
    encode_kernel,
    gradient_kernel,
    round_kernel,
    scale_kernel,
)
from qat.qtypes.reference import matrix_axis
from qat.qtypes.rules import SCALE_TYPES, AbsMax, Nvfp4, PowerOfTwo, exponent_constants
from qat.qtypes.sums import next_power_of_two
from qat.qtypes.table import Format

_TILE = 8192  # the values that one program aims to hold
_LONGEST_ROW = 2**15  # one program must hold an entire row that shares a scale
_LONGEST_SIDE = 256  # of any other block
_MOST_COLUMNS = 2**22  # so that the offsets within a tile fit in 32 bits
_LONGEST_GRID = 2**16 - 1  # CUDA's limit on a grid's second and third axes
_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # in the order of `SCALE_TYPES`
_UNADAPTED = Adaptation()
_DTYPE_MAX = {dtype: torch.finfo(dtype).max for dtype in _SCALE_DTYPES}


class Tile(NamedTuple):
    """The part of a matrix that one program holds. All its sizes are powers of two."""

    rows: int
    cols: int
    block_rows: int
    block_cols: int
    span: str = "block"
    """What shares a scale: a "block" within the tile, an entire "column", or the "tensor"."""
    vector: int = 0
    """The most neighbouring values that a thread should hold, or 0 to let Triton choose."""
    signs: int = 0
    """`hadamard.SIGNS` if the values are rotated, and otherwise 0."""


class Rounding(NamedTuple):
    """The numbers of a `Format`, which a kernel takes as one compile-time argument."""

    rule: int
    divisor: float
    scale_type: int
    tensor_top: float
    scale_mantissa: int
    scale_emin: int
    scale_max: float
    rceil: bool
    carry: int
    exp_offset: int
    exp_min: int
    exp_max: int
    sign_bit: bool
    mantissa: int
    emin: int
    lowest: float
    highest: float


class Coding(NamedTuple):
    """How `encode_kernel` writes codes and scales."""

    bits: int
    mantissa: int
    emin: int
    zero: int
    """The code of the integer 0. With 0, the codes are in two's complement."""
    broken: int
    """The code of each value whose result is NaN."""
    per_byte: int
    transposed: bool = False
    swizzled: bool = False
    headroom: int = 0
    """This and `spread` are those of `hardware.Folding`."""
    spread: int = 0


class Plan(NamedTuple):
    """How the programs of a launch divide a stack of `matrices`, each of `rows` by `cols`."""

    tile: Tile
    matrices: int
    rows: int
    cols: int
    blocks: int
    grid: tuple[int, int, int]

    def takes(self, adaptation: Adaptation) -> bool:
        """Return whether the tile suits `adaptation`. For a long row, `down` would not fit."""
        return adaptation.up is None or self.tile.cols <= _LONGEST_SIDE

    @property
    def sample_shape(self) -> tuple[int, int]:
        """The shape of a small matrix that takes the same tile, and more than one of them."""
        rows = max(self.tile.rows, 32) + max(self.tile.block_rows, 32)
        return rows, min(self.cols, 2 * self.tile.cols)


def covers(fmt: Format) -> bool:
    """Return whether the kernels round to `fmt`.

    They cover integers and minifloats that break ties to even, under a scale that follows from
    the amax: a float, a power of two, or a minifloat as in NVFP4.
    """
    if fmt.element is None or fmt.element.grid is not Grid.EVEN or fmt.four_over_six:
        return False
    return type(fmt.rule) in (AbsMax, Nvfp4, PowerOfTwo)


def has_byte_codes(fmt: Format) -> bool:
    """Return whether `encode_kernel` can write the codes and the scales of a covered format."""
    assert fmt.element is not None
    if fmt.element.bits > 8:
        return False
    if isinstance(fmt.rule, PowerOfTwo):
        return fmt.scale_bits == 8 and fmt.lowest_exponent is None
    return not isinstance(fmt.rule, Nvfp4) or fmt.scale_element == E4M3


@lru_cache(maxsize=4096)
def plan_for(
    shape: tuple[int, ...],
    fmt: Format,
    dim: int,
    rotate: bool = False,
    stacked: bool = False,
    transposed: bool = False,
) -> Plan | None:
    """Return how to quantize a tensor of `shape`, or None if the kernels cannot.

    With `stacked`, each matrix has a tensor scale of its own. With `transposed`, the codes are
    written column by column.
    """
    if not covers(fmt) or math.prod(shape) == 0:
        return None
    if rotate and (fmt.span != "block" or fmt.block[0] > 1 or fmt.block[1] % hadamard.SIZE):
        return None
    matrices = 1
    if stacked:
        matrices, shape, dim = shape[0], shape[1:], matrix_axis(dim)
    layout = layout_of(shape, fmt, dim)
    span = "block"
    if fmt.span == "tensor":
        layout = layout_of(shape, fmt, -1)
        span = "tensor"
    elif fmt.span == "row" and layout.block_rows > 1:
        span = "column"
    return plan_of_layout(layout, span, matrices, rotate, transposed)


@lru_cache(maxsize=4096)
def plan_of_layout(
    layout: Layout,
    span: str = "block",
    matrices: int = 1,
    rotate: bool = False,
    transposed: bool = False,
) -> Plan | None:
    """Return how to walk `matrices` tensors of this layout, or None if its blocks fit no tile."""
    batch, rows, cols, block_rows, _ = layout
    if batch > 1 and (rows % block_rows or span == "column"):
        return None  # the batch cannot be taken for one tall matrix
    tile = _tile(layout, span, transposed)
    if tile is None or cols > _MOST_COLUMNS:
        return None
    if rotate:
        tile = tile._replace(signs=hadamard.SIGNS)
    rows *= batch
    grid = (math.ceil(cols / tile.cols), math.ceil(rows / tile.rows), matrices)
    if max(grid) > _LONGEST_GRID:
        return None
    blocks = matrices * math.prod(layout.counts)
    return Plan(tile, matrices, rows, cols, blocks, grid)


@lru_cache(maxsize=4096)
def plan_for_amax(shape: tuple[int, ...], dim: int, rotate: bool) -> Plan | None:
    """Return how to measure a tensor of `shape`, or None if the kernel cannot."""
    if rotate:
        return plan_of_layout(layout_of_runs(shape, dim, hadamard.SIZE), rotate=True)
    return plan_of_layout(layout_of_runs(shape, -1, 1))


def tensor_range(x: Tensor, fmt: Format, dim: int = -1, rotate: bool = False) -> Tensor:
    """Compute `reference.tensor_range` for a format whose range is the amax."""
    plan = plan_for_amax(x.shape, dim, rotate)
    assert plan is not None
    # Magnitudes are ordered as their bits are, so the kernel takes an atomic maximum of integers.
    amax_bits = x.new_zeros(1, dtype=torch.int32)
    options = _options(plan, 1)
    run(
        amax_kernel,
        plan.grid,
        x.contiguous(),
        amax_bits,
        plan.rows,
        plan.cols,
        plan.tile,
        **options,
    )
    return amax_bits.view(torch.float32)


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
    plan = plan_for(x.shape, fmt, dim, rotate, is_stack(tensor_amax))
    assert plan is not None
    ranges = _range_arguments(plan, x, tensor_amax, block_ranges)
    return _run_round_kernel(plan, x, ranges, seed, _UNADAPTED, _rounding(fmt), dtype)


def is_stack(tensor_amax: Tensor | None) -> bool:
    """Return whether `tensor_amax` has a row for each matrix of a stack."""
    return tensor_amax is not None and tensor_amax.ndim == 2


def quantize_adapted(
    weight: Tensor,
    fmt: Format,
    tensor_amax: Tensor | None,
    block_ranges: Tensor | None,
    adaptation: Adaptation,
    dtype: torch.dtype,
) -> Tensor:
    """Compute `reference.quantize_adapted`."""
    plan = plan_for(weight.shape, fmt, -1)
    assert plan is not None
    ranges = _range_arguments(plan, weight, tensor_amax, block_ranges)
    return _run_round_kernel(plan, weight, ranges, None, adaptation, _rounding(fmt), dtype)


def adapt(weight: Tensor, layout: Layout, adaptation: Adaptation, dtype: torch.dtype) -> Tensor:
    """Compute `reference.adapt`."""
    plan = plan_of_layout(layout)
    assert plan is not None
    return _run_round_kernel(plan, weight, (None, None, None), None, adaptation, None, dtype)


def adapted_gradients(
    grad: Tensor, weight: Tensor, layout: Layout, adaptation: Adaptation, dtype: torch.dtype | None
) -> tuple[Tensor | None, Tensor]:
    """Compute `reference.adapted_gradients`."""
    plan = plan_of_layout(layout)
    assert plan is not None and grad.shape == weight.shape
    assert adaptation.multipliers is not None
    scaled_grad = None
    if dtype is not None:
        scaled_grad = grad.new_empty(grad.shape, dtype=dtype)
    log_grad = grad.new_empty(adaptation.multipliers.shape, dtype=torch.float32)
    run(
        gradient_kernel,
        plan.grid,
        grad.contiguous(),
        weight.contiguous(),
        scaled_grad,
        log_grad,
        *_adaptation_arguments(plan, weight, adaptation),
        plan.rows,
        plan.cols,
        plan.tile,
        **_options(plan, 2),
    )
    return scaled_grad, log_grad


def pack(
    x: Tensor,
    fmt: Format,
    dim: int,
    tensor_amax: Tensor | None,
    block_ranges: Tensor | None,
    seed: Tensor | None,
) -> dict[str, Tensor]:
    """Compute `reference.pack` for a format with a scale for each block or row."""
    plan = plan_for(x.shape, fmt, dim)
    element = fmt.element
    assert plan is not None and element is not None
    zero = 0
    if not element.sign_bit:
        zero = round(-element.lowest * 2.0 ** (element.mantissa - element.emin))
    per_byte = 1
    if element.bits == 4 and plan.cols % 2 == 0:
        per_byte = 2
    coding = Coding(element.bits, element.mantissa, element.emin, zero, zero, per_byte)
    scale_dtype = torch.uint8
    if fmt.rule.is_float:
        scale_dtype = _SCALE_DTYPES[_rounding(fmt).scale_type]

    codes = x.new_empty(x.numel() // per_byte, dtype=torch.uint8)
    scales = x.new_empty(plan.blocks, dtype=scale_dtype)
    ranges = _range_arguments(plan, x, tensor_amax, block_ranges)
    _run_encode_kernel(plan, x, (codes, scales, None), ranges, seed, fmt, coding)
    if element.bits * per_byte != 8:
        codes = pack_bits(codes, element.bits)
    parts = {"codes": codes, "scales": scales}
    if tensor_amax is not None:
        parts["gain"] = Nvfp4.gain(tensor_amax, fmt)
    return parts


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
    plan = plan_for(x.shape, fmt, dim, rotate, transposed=dim == 0)
    assert plan is not None and not (rotate and carrier)
    coding = _operand_coding(fmt, dim == 0, carrier)
    lines, length = x.shape[1 - dim], x.shape[dim]
    codes = x.new_empty((lines, length // coding.per_byte), dtype=torch.uint8)
    tensor_amax, block_ranges, line_ranges = _range_arguments(plan, x, tensor_amax, block_ranges)
    misfit = None
    if carrier is not None:
        misfit = x.new_zeros(1, dtype=torch.int32)
        line_ranges = _line_amax(x, dim)
        if block_ranges is not None:  # the product with 0 keeps a line that is broken so
            line_ranges = block_ranges.view(lines, -1).amax(1) + 0 * line_ranges

    if coding.swizzled:
        blocks = length // fmt.block[1]
        allocate = x.new_empty
        if lines % 128 or blocks % 4:
            allocate = x.new_zeros
        scales = allocate(hardware.swizzled_size(lines, blocks), dtype=torch.uint8)
    elif fmt.span == "tensor":
        scales = x.new_empty(1, dtype=torch.float32)
    else:
        scales = x.new_empty((lines, 1), dtype=torch.float32)
    ranges = (tensor_amax, block_ranges, line_ranges)
    _run_encode_kernel(plan, x, (codes, scales, misfit), ranges, seed, fmt, coding)
    return hardware.Codes(codes, scales, misfit)


def scale_sums(
    sums: Tensor, row_scales: Tensor, column_scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """Compute `reference.scale_sums`."""
    rows, cols = sums.shape
    plan = plan_of_layout(Layout(1, rows, cols, 1, 1))
    assert plan is not None
    out = sums.new_empty(sums.shape, dtype=dtype)
    scales = checked_ranges(row_scales, rows, sums), checked_ranges(column_scales, cols, sums)
    run(
        scale_kernel,
        plan.grid,
        sums.contiguous(),
        out,
        *scales,
        rows,
        cols,
        plan.tile,
        **_options(plan, 2),
    )
    return out


def _tile(layout: Layout, span: str, transposed: bool) -> Tile | None:
    """Return a tile that holds whole blocks of `layout`, if there is one."""
    block_rows, block_cols = layout.block_rows, layout.block_cols
    if span != "block":
        block_rows = block_cols = 1
    elif block_rows == 1 and layout.cols <= block_cols <= _LONGEST_ROW:
        block_cols = next_power_of_two(block_cols)  # the padding is masked
    elif any(side > _LONGEST_SIDE or side & (side - 1) for side in (block_rows, block_cols)):
        return None
    if block_rows * block_cols > _LONGEST_ROW:
        return None

    vector = 0
    if transposed:  # both the loads and the stores should fill memory lines
        rows, cols = max(block_rows, 64), max(block_cols, 128)
        if block_cols == 1 and span == "block":
            vector = 1
    elif block_cols == 1 and block_rows > 1:
        # A thread that holds whole columns of the tile shares no amax, and repeats no scale.
        rows = max(block_rows, 16)
        cols = max(_TILE // rows, 64)
        vector = max(cols // 128, 1)
    else:
        cols = max(block_cols, min(next_power_of_two(layout.cols), 256), 2)
        rows = max(block_rows, _TILE // cols)
    if span == "tensor":
        block_cols = cols
    if span != "block":
        block_rows = rows
    return Tile(rows, cols, block_rows, block_cols, span, vector)


@cache
def _rounding(fmt: Format) -> Rounding:
    element = fmt.element
    assert element is not None
    return Rounding(
        fmt.rule.kernel,
        float(fmt.divisor),
        list(SCALE_TYPES).index(fmt.scale_type),
        float(fmt.tensor_top),
        fmt.scale_element.mantissa,
        fmt.scale_element.emin,
        fmt.scale_element.highest,
        fmt.exponent_rule == "rceil",
        *exponent_constants(fmt),
        element.sign_bit,
        element.mantissa,
        element.emin,
        element.lowest,
        element.highest,
    )


@cache
def _operand_coding(fmt: Format, transposed: bool, carrier: Element | None) -> Coding:
    element = carrier or fmt.element
    assert element is not None
    broken = 0
    if fmt.span == "tensor":
        broken = hardware.FP8_NAN
    coding = Coding(
        element.bits, element.mantissa, element.emin, 0, broken, 8 // element.bits, transposed
    )
    if carrier is None:
        return coding._replace(swizzled=fmt.span == "block")
    headroom, spread = hardware.folding(fmt, carrier)
    return coding._replace(headroom=headroom, spread=spread)


def _line_amax(x: Tensor, dim: int) -> Tensor:
    """Return the largest magnitudes along `dim`, in one pass. A NaN or an infinity is kept."""
    return torch.linalg.vector_norm(x, torch.inf, dim).float()


_Tensors = tuple[Tensor | None, Tensor | None, Tensor | None]


def _range_arguments(
    plan: Plan, x: Tensor, tensor_amax: Tensor | None, block_ranges: Tensor | None
) -> _Tensors:
    """Return the kernels' `tensor_amax`, `block_ranges` and `line_ranges`, of checked sizes."""
    if tensor_amax is not None:
        tensor_amax = checked_ranges(tensor_amax, plan.matrices, x)
    if plan.tile.span == "tensor":
        return tensor_amax, None, None
    if block_ranges is not None:
        block_ranges = checked_ranges(block_ranges, plan.blocks, x)
    if plan.tile.span == "block":
        return tensor_amax, block_ranges, None
    line_ranges = _line_amax(x.reshape(plan.rows, plan.cols), 0)
    if block_ranges is not None:
        line_ranges = torch.where(line_ranges.isfinite(), block_ranges.flatten(), line_ranges)
    return tensor_amax, None, line_ranges


def _adaptation_arguments(
    plan: Plan, weight: Tensor, adaptation: Adaptation
) -> tuple[Tensor | None, Tensor | None, Tensor | None, int]:
    """Return the kernels' `multipliers`, `up`, `down` and `rank`, of checked sizes."""
    multipliers, up, down = adaptation
    if multipliers is not None:
        multipliers = checked_ranges(multipliers, plan.blocks, weight)
    if up is None or down is None:
        return multipliers, None, None, 0
    rank = len(down)
    up = checked_ranges(up, plan.rows * rank, weight)
    return multipliers, up, checked_ranges(down, rank * plan.cols, weight), rank


def _options(plan: Plan, tiles_held: int) -> dict[str, int]:
    """Return launch options under which a thread holds about 64 values."""
    warps = min(max(tiles_held * plan.tile.rows * plan.tile.cols // (64 * 32), 4), 16)
    options = {"num_warps": warps, "num_stages": 1}
    if warps == 4:  # three programs then fit a multiprocessor, and keep its loads going
        options["maxnreg"] = 168
    return options


def _run_round_kernel(
    plan: Plan,
    x: Tensor,
    ranges: _Tensors,
    seed: Tensor | None,
    adaptation: Adaptation,
    rounding: Rounding | None,
    dtype: torch.dtype,
) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x, dtype=dtype)
    run(
        round_kernel,
        plan.grid,
        x,
        out,
        *ranges,
        seed,
        *_adaptation_arguments(plan, x, adaptation),
        plan.rows,
        plan.cols,
        plan.tile,
        rounding,
        _DTYPE_MAX[dtype],
        **_options(plan, 1 + (adaptation.up is not None)),
    )
    return out


def _run_encode_kernel(
    plan: Plan,
    x: Tensor,
    outputs: _Tensors,
    ranges: _Tensors,
    seed: Tensor | None,
    fmt: Format,
    coding: Coding,
) -> None:
    run(
        encode_kernel,
        plan.grid,
        x.contiguous(),
        *outputs,
        *ranges,
        seed,
        plan.rows,
        plan.cols,
        plan.tile,
        _rounding(fmt),
        coding,
        **_options(plan, 1),
    )
