"""Launching the Triton kernels, with the reference's arguments. Nothing is checked."""

from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from qat.qtypes import hadamard
from qat.qtypes.blocks import Layout, kernel_layout
from qat.qtypes.codes import Scaling, Stream
from qat.qtypes.elements import levels
from qat.qtypes.kernels.operands import check_streams, checked, ready
from qat.qtypes.kernels.triton_kernel import quantize_kernel
from qat.qtypes.kernels.triton_others import panel_kernel, select_kernel, unpack_kernel
from qat.qtypes.rules import SCALE_TYPES, exponent_constants
from qat.qtypes.sums import spare_bits
from qat.qtypes.table import FORMATS, Format

OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}  # a fused multiply-add would round once
_TILE = 2048


def quantize(
    x: Tensor,
    fmt: Format,
    dim: int,
    whole_range: Tensor | None,
    block_ranges: Tensor | None,
    seed: Tensor | None,
    rotate: bool,
    dtype: torch.dtype,
) -> Tensor:
    count = len(x) if whole_range is not None and whole_range.ndim == 2 else 1
    x, fmt, layout, whole_range, block_ranges, rotate = ready(
        x, fmt, dim, whole_range, block_ranges, rotate
    )
    out = x.new_empty(x.shape, dtype=dtype)
    tensors = x, out, whole_range, block_ranges, seed, _listed(fmt, x), None, None
    _by_blocks(tensors, layout, count, _constants(fmt, layout, rotate, dtype))
    return out


def tensor_range(x: Tensor, fmt: Format, dim: int = -1, rotate: bool = False) -> Tensor:
    return _largest(x[None], dim, rotate)[0]


def matrix_ranges(stack: Tensor, fmt: Format) -> Tensor:
    return _largest(stack, -1, False)


def best_factors(
    blocks: Tensor,
    importance: Tensor,
    fmt: Format,
    whole: Tensor | None,
    ranges: Tensor,
    factors: Tensor,
) -> Tensor:
    count, size = blocks.shape
    best, layout = blocks.new_empty(count, 1), Layout(1, count, size, 1, size)
    whole = None if whole is None else checked(whole, 1, blocks)
    tensors = (
        blocks,
        best,
        whole,
        ranges.contiguous(),
        None,
        _listed(fmt, blocks),
        importance,
        factors,
    )
    _by_blocks(
        tensors, layout, 1, _constants(fmt, layout, False, blocks.dtype) | {"TRIALS": len(factors)}
    )
    return best


def unpack(codes: Stream, scaling: Scaling, layout: Layout, dtype: torch.dtype) -> Tensor:
    check_streams(codes, scaling, layout)
    out, streams = codes.data.new_empty(layout[:3], dtype=dtype), (codes, *scaling.slots())
    tensors = [t for s in streams for t in ((s.data.contiguous(), s.table) if s else (None, None))]
    width = min(_padded(layout.cols), _TILE // 2)
    run(
        unpack_kernel,
        (layout.batch * layout.rows * -(-layout.cols // width),),
        *(out, *tensors, layout.rows, layout.cols),
        BITS=tuple(s.bits if s else 0 for s in streams),
        EACH=tuple(s.per_block if s else 0 for s in streams),
        WIDTH=width,
        BLOCK_ROWS=layout.block_rows,
        BLOCK_COLS=layout.block_cols,
        TOP=torch.finfo(dtype).max,
    )
    return out


def keep_mask(x: Tensor, drop: int) -> Tensor:
    keep, width = x.new_empty(x.shape, dtype=torch.uint8), x.shape[-1]
    rows, size = x.numel() // width, _padded(width)
    lanes = max(_TILE // size, 1)
    run(
        select_kernel,
        (-(-rows // lanes),),
        x.contiguous(),
        keep,
        rows,
        width,
        drop,
        N=lanes,
        S=size,
    )
    return keep.view(torch.bool)


def round_panel(
    wanted: Tensor,
    rounded: Tensor,
    pulls: Tensor,
    step: Tensor,
    zero: Tensor | None,
    levels: Tensor,
) -> None:
    (columns, rows), lanes = wanted.shape, 32
    sizes = {"COLUMNS": columns, "P": _padded(columns), "N": lanes, "LEVELS": len(levels)}
    tensors = wanted, rounded, pulls, step, zero, levels
    run(
        panel_kernel,
        (-(-rows // lanes),),
        *tensors,
        rows,
        **sizes,
        BITS=(len(levels) - 1).bit_length(),
    )


def run(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: object) -> None:
    words = (
        a.view(torch.int16) if getattr(a, "dtype", 0) == torch.bfloat16 else a for a in arguments
    )
    with torch.cuda.device(arguments[0].device) if arguments[0].is_cuda else nullcontext():
        kernel[grid](*words, **constants, **OPTIONS)


def _largest(stack: Tensor, dim: int, rotate: bool) -> Tensor:
    largest = stack.new_zeros(len(stack), 1, dtype=torch.int32)
    layout = kernel_layout(stack.shape[1:], FORMATS["none"], dim, rotate)[0]
    settings = _constants(FORMATS["bf16"], layout, rotate, torch.float32) | {"LARGEST": True}
    _by_blocks((stack.contiguous(), largest, *[None] * 6), layout, len(stack), settings)
    return largest.view(torch.float32)


def _by_blocks(
    tensors: tuple[Any, ...], layout: Layout, matrices: int, settings: dict[str, Any]
) -> None:
    batch, down, across = layout.counts
    blocks, lanes = batch * down * across, settings["N"]
    programs = batch * down * -(-across // lanes) if layout.block_cols == 1 else -(-blocks // lanes)
    run(
        quantize_kernel,
        (programs, matrices),
        *tensors,
        blocks,
        layout.rows,
        layout.cols,
        **settings,
    )


def _listed(fmt: Format, like: Tensor) -> Tensor | None:
    return levels(fmt.element, like.device) if fmt.element and fmt.element.listed else None


def _padded(count: int) -> int:
    return 1 << (count - 1).bit_length()


@lru_cache(maxsize=4096)
def _constants(fmt: Format, layout: Layout, rotate: bool, dtype: torch.dtype) -> dict[str, Any]:
    element, count = fmt.element, layout.block_rows * layout.block_cols
    assert element is not None
    size = _padded(count)
    # Blocks that run down the columns need enough of them side by side to fill a memory line.
    lanes = max(_TILE // size, 32 if layout.block_cols == 1 and size <= 256 else 1)
    return {
        "N": lanes,
        "S": size,
        "BLOCK_ROWS": layout.block_rows,
        "BLOCK_COLS": layout.block_cols,
        "SIGNS": hadamard.SIGNS * rotate,
        "LARGEST": False,
        "TRIALS": 1,
        "TOP": torch.finfo(dtype).max,
        "RULE": fmt.rule.kernel,
        "MEASURE": int(fmt.rule.measure(fmt)),
        "SPARE": spare_bits(count),
        "HAS_OFFSET": fmt.rule.has_offset,
        "MULTIPLIES": fmt.rule.multiplies(fmt),
        "ELEMENTWISE": fmt.elementwise,
        "DIVISOR": float(fmt.divisor),
        "SCALE_TYPE": list(SCALE_TYPES).index(fmt.scale_type),
        "TENSOR_TOP": float(fmt.tensor_top),
        "FOUR_OVER_SIX": fmt.four_over_six,
        "SCALE_MANTISSA": fmt.scale_element.mantissa,
        "SCALE_EMIN": fmt.scale_element.emin,
        "SCALE_TOP": fmt.scale_element.highest,
        "RCEIL": fmt.exponent_rule == "rceil",
        **dict(zip(("CARRY", "OFFSET", "LEAST", "MOST"), exponent_constants(fmt), strict=True)),
        "GRID": int(element.grid),
        "SIGN_BIT": element.sign_bit,
        "MANTISSA": element.mantissa,
        "EMIN": element.emin,
        "LOWEST": element.lowest,
        "HIGHEST": element.highest,
        "LEVELS": len(element.listed),
        "BITS": element.bits,
    }
