"""The Triton kernel, behind the same functions as the reference.

It has run in Triton's interpreter and been compiled for sm_80 and sm_90, but has not run on a GPU.
Each variant is therefore compared with the reference on a small tensor before its first use.
"""

import logging
import math
from contextlib import nullcontext
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from qat.qtypes import hadamard, reference
from qat.qtypes.blocks import Layout, kernel_layout, layout_of
from qat.qtypes.elements import Grid
from qat.qtypes.kernels.operands import ready
from qat.qtypes.kernels.triton_kernel import quantize_kernel
from qat.qtypes.rules import SCALE_TYPES, exponent_constants
from qat.qtypes.scales import Measure
from qat.qtypes.table import FORMATS, Format

logger = logging.getLogger(__name__)

OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}  # a fused multiply-add would round once
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_TILE, _LARGEST_BLOCK = 2048, 2**15

keep_mask = reference.keep_mask


def covers(x: Tensor, fmt: Format, dim: int, dtype: torch.dtype) -> bool:
    if fmt.element is None or fmt.element.grid is Grid.NORMAL or fmt.four_over_six:
        return False
    layout = layout_of(x.shape, fmt, dim)
    small = layout.block_rows * layout.block_cols <= _LARGEST_BLOCK
    return fmt.rule.on_triton and small and {x.dtype, dtype} <= set(_DTYPES)


def tensor_range(x: Tensor, fmt: Format, dim: int = -1, rotate: bool = False) -> Tensor:
    plain = fmt.rule.measure(fmt) is Measure.LARGEST and x.dtype in _DTYPES and x.numel()
    if not plain or not _trusted(FORMATS["nvfp4"], x.device, x.dtype, x.dtype, True, rotate):
        return reference.tensor_range(x, fmt, dim, rotate)
    return measure(x, dim, rotate)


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
    last = x.ndim == 0 or math.prod(x.shape[dim % x.ndim + 1 :]) == 1
    fused = covers(x, fmt, dim, dtype) and _trusted(fmt, x.device, x.dtype, dtype, last, rotate)
    run = launch if fused else reference.quantize
    return run(x, fmt, dim, whole_range, block_ranges, seed, rotate, dtype)


def measure(x: Tensor, dim: int, rotate: bool) -> Tensor:
    x, largest = x.contiguous(), x.new_zeros(1, dtype=torch.int32)
    layout = kernel_layout(x.shape, FORMATS["none"], dim, rotate)[0]
    settings = constants(FORMATS["bf16"], layout, rotate, torch.float32) | {"MEASURE": True}
    _run((x, largest, None, None, None), layout, settings)
    return largest.view(torch.float32)


def launch(
    x: Tensor,
    fmt: Format,
    dim: int,
    whole_range: Tensor | None,
    block_ranges: Tensor | None,
    seed: Tensor | None,
    rotate: bool,
    dtype: torch.dtype,
) -> Tensor:
    """The kernel itself, unchecked."""
    if not covers(x, fmt, dim, dtype):
        raise ValueError("the Triton kernel does not cover this format, dtype or length of row")
    x, layout, whole_range, block_ranges, rotate = ready(
        x, fmt, dim, whole_range, block_ranges, rotate
    )
    out = x.new_empty(x.shape, dtype=dtype)
    tensors = (x, out, whole_range, block_ranges, seed)
    _run(tensors, layout, constants(fmt, layout, rotate, dtype))
    return out


@lru_cache(maxsize=4096)
def constants(fmt: Format, layout: Layout, rotate: bool, dtype: torch.dtype) -> dict[str, Any]:
    element, size = fmt.element, 1 << (layout.block_rows * layout.block_cols - 1).bit_length()
    assert element is not None
    # Blocks that run down the columns need enough of them side by side to fill a memory line.
    lanes = max(_TILE // size, 32 if layout.block_cols == 1 and size <= 256 else 1)
    return {
        "N": lanes,
        "S": size,
        "BLOCK_ROWS": layout.block_rows,
        "BLOCK_COLS": layout.block_cols,
        "SIGNS": hadamard.SIGNS * rotate,
        "MEASURE": False,
        "TOP": torch.finfo(dtype).max,
        "RULE": fmt.rule.kernel,
        "HAS_ZERO": fmt.rule.measure(fmt) is Measure.BOTH_ENDS,
        "MULTIPLIES": fmt.rule.multiplies(fmt),
        "ELEMENTWISE": fmt.elementwise,
        "DIVISOR": float(fmt.divisor),
        "SCALE_TYPE": list(SCALE_TYPES).index(fmt.scale_type),
        "TENSOR_TOP": float(fmt.tensor_top),
        "RCEIL": fmt.exponent_rule == "rceil",
        **dict(zip(("CARRY", "OFFSET", "LIMIT"), exponent_constants(fmt), strict=True)),
        "GRID": int(element.grid),
        "SIGN_BIT": element.sign_bit,
        "MANTISSA": element.mantissa,
        "EMIN": element.emin,
        "LOWEST": element.lowest,
        "HIGHEST": element.highest,
    }


def _run(tensors: tuple[Any, ...], layout: Layout, settings: dict[str, Any]) -> None:
    batch, down, across = layout.counts
    blocks, lanes = batch * down * across, settings["N"]
    programs = batch * down * -(-across // lanes) if layout.block_cols == 1 else -(-blocks // lanes)
    words = (
        t.view(torch.int16) if t is not None and t.dtype == torch.bfloat16 else t for t in tensors
    )
    with torch.cuda.device(tensors[0].device) if tensors[0].is_cuda else nullcontext():
        quantize_kernel[(programs,)](
            *words, blocks, layout.rows, layout.cols, **settings, **OPTIONS
        )


@cache
def _trusted(
    fmt: Format,
    device: torch.device,
    source: torch.dtype,
    dtype: torch.dtype,
    last: bool,
    rotate: bool,
) -> bool:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(80, 80, generator=generator, device="cpu", dtype=torch.float32)
    x = (x * torch.logspace(-3, 3, 80, device="cpu")[:, None]).to(source)
    x[0], x[1, 1], dim = 0, torch.inf, -1 if last else 0
    whole = reference.tensor_range(x, fmt, dim, rotate) if fmt.has_tensor_scale else None
    seed = torch.tensor([1, 2], device="cpu") if fmt.stochastic else None
    expected = reference.quantize(x, fmt, dim, whole, None, seed, rotate, dtype)
    try:
        there, whole_there, seed_there = (
            t if t is None else t.to(device) for t in (x, whole, seed)
        )
        assert there is not None
        found = launch(there, fmt, dim, whole_there, None, seed_there, rotate, dtype)
        torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0, equal_nan=True)
        largest = reference.tensor_range(x, FORMATS["nvfp4"], dim, rotate)
        torch.testing.assert_close(measure(there, dim, rotate).cpu(), largest, rtol=0, atol=0)
    except Exception as error:  # a mismatch, or any failure to compile or launch
        reason = str(error).strip().split("\n")[0]
        logger.warning(
            "A Triton kernel failed its check, so the reference runs instead: %s", reason
        )
        return False
    return True
