"""The CPU backend: the fused C++ kernel behind the same functions as `reference.py`.

The extension sees only addresses and sizes. So this module checks each tensor, and must keep it
alive until the extension returns. What the kernel does not cover goes to the reference.
"""

import importlib
import struct
from collections.abc import Callable
from functools import cache, lru_cache
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from qat.qtypes import hadamard, reference
from qat.qtypes.blocks import Adaptation, Layout, kernel_layout, layout_of
from qat.qtypes.codes import Scaling, Stream
from qat.qtypes.elements import Element
from qat.qtypes.kernels import slabs
from qat.qtypes.kernels.operands import FLOATS, check_streams, checked_ranges, prepare_operands
from qat.qtypes.rules import SCALE_TYPES, exponent_constants
from qat.qtypes.scales import Measure
from qat.qtypes.table import FORMATS, Format

_DTYPE_IDS = {dtype: number for number, dtype in enumerate(FLOATS)}  # as `Buffer` in simd.h
# The builds that a processor can run, best first, by what torch has detected.
_BUILDS = {"AVX512": ("avx512", "avx2", "baseline"), "AVX2": ("avx2", "baseline")}

_MAX_LEVELS = 256
# The `Format` of format.h: 15 integers, two elements, two floats, and the listed levels.
_FORMAT_STRUCT = struct.Struct(f"15i 4i2f 4i2f 2f i{_MAX_LEVELS}f")
_NO_STREAM = (0, 0, 0, 0, 0, 0)  # the fields of an absent `Stream` in decode.h


class _Coded(NamedTuple):
    """A packed tensor as the `Coded` struct of decode.h."""

    fields: bytes
    tensors: list[Tensor | None]
    """The tensors whose addresses are in `fields`. Holding them here keeps those valid."""


@cache
def builds() -> dict[str, ModuleType]:
    """Return the installed builds of the extension that this processor can run, best first."""
    modules = {}
    for name in _BUILDS.get(torch.backends.cpu.get_cpu_capability(), ("baseline",)):
        try:
            modules[name] = importlib.import_module(f"qat.qtypes.kernels._{name}")
        except ImportError:
            continue
    return modules


@cache
def extension() -> ModuleType | None:
    """Return the best build of the extension, or None if none is installed.

    `backend_for` chooses this backend only if there is one, so the functions below need not check.
    """
    return next(iter(builds().values()), None)


def tensor_range(x: Tensor, fmt: Format, dim: int = -1, rotate: bool = False) -> Tensor:
    """Compute `reference.tensor_range`. The kernel covers the ranges that are an amax."""
    if fmt.rule.measure(fmt) is not Measure.LARGEST or x.dtype not in _DTYPE_IDS or x.numel() == 0:
        return reference.tensor_range(x, fmt, dim, rotate)
    x = x.contiguous()
    layout, _ = kernel_layout(x.shape, FORMATS["none"], dim, rotate)
    amax = extension().largest(  # type: ignore[union-attr]
        (x.data_ptr(), _DTYPE_IDS[x.dtype]),
        layout,
        hadamard.SIGNS if rotate else 0,
        torch.get_num_threads(),
    )
    return x.new_full((1,), amax, dtype=torch.float32)


def matrix_ranges(stack: Tensor, fmt: Format) -> Tensor:
    """Compute `reference.matrix_ranges`."""
    return torch.stack([tensor_range(matrix, fmt) for matrix in stack])


@reference.accepts_stacks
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
    if dtype not in _DTYPE_IDS:
        return reference.quantize(x, fmt, dim, tensor_amax, block_ranges, seed, rotate, dtype)
    if x.dtype not in _DTYPE_IDS:
        x = reference.to_fp32(x)
    out = torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
    _quantize_into(out, x, fmt, dim, tensor_amax, block_ranges, seed, rotate)
    return out


def _quantize_into(
    out: Tensor,
    x: Tensor,
    fmt: Format,
    dim: int,
    tensor_amax: Tensor | None,
    block_ranges: Tensor | None,
    seed: Tensor | None,
    rotate: bool,
) -> None:
    """Write the result of `quantize` to `out`, which is contiguous and has the shape of `x`."""
    x, fmt, layout, tensor_amax, block_ranges, rotate = prepare_operands(
        x, fmt, dim, tensor_amax, block_ranges, rotate
    )

    # The extension takes 0 for an operand that is absent.
    amax_address = ranges_address = signs = 0
    keys = [0, 0]
    if tensor_amax is not None:
        amax_address = tensor_amax.data_ptr()
    if block_ranges is not None:
        ranges_address = block_ranges.data_ptr()
    if seed is not None:
        keys = seed.tolist()
    if rotate:
        signs = hadamard.SIGNS

    extension().quantize(  # type: ignore[union-attr]
        (x.data_ptr(), _DTYPE_IDS[x.dtype]),
        (out.data_ptr(), _DTYPE_IDS[out.dtype]),
        layout,
        _format_struct(fmt),
        amax_address,
        ranges_address,
        keys,
        signs,
        torch.get_num_threads(),
    )


def adapt(weight: Tensor, layout: Layout, adaptation: Adaptation, dtype: torch.dtype) -> Tensor:
    """Compute `reference.adapt`, in the same slabs as `quantize_adapted` and so to the same bit."""
    if not slabs.divides(layout):
        return reference.adapt(weight, layout, adaptation, dtype)
    out = weight.new_empty(weight.shape, dtype=dtype)
    for slab in slabs.of(weight, layout, adaptation):
        out[slab.rows] = slab.adapted()
    return out


def quantize_adapted(
    weight: Tensor,
    fmt: Format,
    tensor_amax: Tensor | None,
    block_ranges: Tensor | None,
    adaptation: Adaptation,
    dtype: torch.dtype,
) -> Tensor:
    """Compute `reference.quantize_adapted`, a slab at a time."""
    layout = layout_of(weight.shape, fmt, -1)
    block_ranges = reference.adapted_ranges(block_ranges, adaptation)
    if not slabs.divides(layout) or dtype not in _DTYPE_IDS:
        adapted = adapt(weight, layout, adaptation, torch.float32)
        return quantize(adapted, fmt, -1, tensor_amax, block_ranges, None, False, dtype)
    out = weight.new_empty(weight.shape, dtype=dtype)
    for slab in slabs.of(weight, layout, adaptation):
        ranges = None
        if block_ranges is not None and not fmt.elementwise:
            ranges = block_ranges[:, slab.bands]
        _quantize_into(out[slab.rows], slab.adapted(), fmt, -1, tensor_amax, ranges, None, False)
    return out


def adapted_gradients(
    grad: Tensor, weight: Tensor, layout: Layout, adaptation: Adaptation, dtype: torch.dtype | None
) -> tuple[Tensor | None, Tensor]:
    """Compute `reference.adapted_gradients`, a slab at a time."""
    if not slabs.divides(layout):
        return reference.adapted_gradients(grad, weight, layout, adaptation, dtype)
    sums = grad.new_empty(layout.counts[1:], dtype=torch.float32)
    scaled_grad = None
    if dtype is not None:
        scaled_grad = grad.new_empty(grad.shape, dtype=dtype)
    for slab in slabs.of(weight, layout, adaptation):
        if scaled_grad is not None:
            slab.multiply(grad[slab.rows], out=scaled_grad[slab.rows])
        terms = torch.mul(slab.updated(), grad[slab.rows], out=slab.buffer)
        torch.sum(slab.in_blocks(terms), (1, 3), out=sums[slab.bands])
    assert adaptation.multipliers is not None
    return scaled_grad, sums[None, :, :, None].mul_(adaptation.multipliers)


def keep_mask(x: Tensor, drop: int) -> Tensor:
    """Compute `reference.keep_mask`."""
    if x.dtype not in _DTYPE_IDS or x.numel() == 0 or not 0 < drop < x.shape[-1]:
        return reference.keep_mask(x, drop)
    x = x.contiguous()
    width = x.shape[-1]
    keep = torch.empty_like(x, dtype=torch.bool)
    extension().keep_mask(  # type: ignore[union-attr]
        (x.data_ptr(), _DTYPE_IDS[x.dtype]),
        keep.data_ptr(),
        x.numel() // width,
        width,
        drop,
        torch.get_num_threads(),
    )
    return keep


def unpack(codes: Stream, scaling: Scaling, layout: Layout, dtype: torch.dtype) -> Tensor:
    """Compute `reference.unpack`. The kernel covers blocks that run along the rows."""
    if dtype not in _DTYPE_IDS or not _blocks_run_along_rows(layout):
        return reference.unpack(codes, scaling, layout, dtype)
    out = codes.data.new_empty(layout.shape, dtype=dtype)
    coded = _coded_struct(codes, scaling, layout)
    extension().unpack(  # type: ignore[union-attr]
        coded.fields, (out.data_ptr(), _DTYPE_IDS[dtype]), torch.get_num_threads()
    )
    return out


def multiplier(
    codes: Stream, scaling: Scaling, layout: Layout
) -> Callable[[Tensor], Tensor] | None:
    """Return a function that computes x Wᵀ in fp32 straight from the codes of a packed matrix W.

    For a few tokens, that is faster than unpacking W. The result is None if the kernel is not
    built or does not cover this layout.
    """
    kernels = extension()
    if kernels is None or not _blocks_run_along_rows(layout) or layout.batch != 1:
        return None
    coded = _coded_struct(codes, scaling, layout)  # the closure keeps its tensors alive

    def multiply(x: Tensor) -> Tensor:
        if x.shape[-1] != layout.cols or x.dtype != torch.float32 or not x.is_cpu:
            raise RuntimeError(f"expected fp32 inputs of width {layout.cols} on the CPU")
        x = x.contiguous()
        out = x.new_empty((*x.shape[:-1], layout.rows))
        tokens = x.numel() // layout.cols
        threads = torch.get_num_threads()
        kernels.multiply(coded.fields, x.data_ptr(), out.data_ptr(), tokens, threads)
        return out

    return multiply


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
    best = blocks.new_empty(count, 1)
    extension().best_factors(  # type: ignore[union-attr]
        _fp32_address(blocks),
        _fp32_address(importance),
        _fp32_address(tensor_amax),
        _fp32_address(ranges),
        _fp32_address(factors),
        _fp32_address(best),
        count,
        block_size,
        len(factors),
        _format_struct(fmt),
        torch.get_num_threads(),
    )
    return best


def round_panel(
    targets: Tensor,
    rounded: Tensor,
    feedback: Tensor,
    step: Tensor,
    zero: Tensor | None,
    levels: Tensor,
) -> None:
    """Run `reference.round_panel`."""
    if targets.ndim == 3:
        zeros = [None] * len(targets) if zero is None else zero.unbind()
        for matrices in zip(targets, rounded, feedback, step, zeros, strict=True):
            round_panel(*matrices, levels)
        return
    columns, rows = targets.shape
    extension().round_panel(  # type: ignore[union-attr]
        _fp32_address(targets),
        _fp32_address(rounded),
        _fp32_address(feedback),
        _fp32_address(step),
        _fp32_address(zero),
        _fp32_address(levels),
        columns,
        rows,
        len(levels),
        torch.get_num_threads(),
    )


def _fp32_address(x: Tensor | None) -> int:
    """Return the address of a contiguous fp32 tensor on the CPU, or 0 for None."""
    if x is None:
        return 0
    if not (x.is_cpu and x.dtype == torch.float32 and x.is_contiguous()):
        raise RuntimeError("the CPU kernel takes contiguous fp32 tensors here")
    return x.data_ptr()


def _blocks_run_along_rows(layout: Layout) -> bool:
    return layout.block_cols > 1 and layout.cols > 1


def _coded_struct(codes: Stream, scaling: Scaling, layout: Layout) -> _Coded:
    """Check the streams of a packed tensor, and describe them to the extension."""
    check_streams(codes, scaling, layout)
    fields = list(layout)
    tensors: list[Tensor | None] = []
    for stream in (codes, *scaling.slots()):
        if stream is None:
            fields += _NO_STREAM
            continue
        data = stream.data.contiguous()
        tensors += [data, stream.table]
        fields += [data.data_ptr(), data.nbytes, _DTYPE_IDS.get(data.dtype, 0)]
        fields += [_fp32_address(stream.table), stream.bits, stream.per_block]
    return _Coded(struct.pack(f"{len(fields)}q", *fields), tensors)


@lru_cache(maxsize=1024)
def _format_struct(fmt: Format) -> bytes:
    """Pack `fmt` as the `Format` struct of format.h."""
    element = fmt.element
    if element is None:
        return bytes(_FORMAT_STRUCT.size)  # with `quantizes` 0, the kernel only rotates
    padded_levels = element.listed + (0.0,) * (_MAX_LEVELS - len(element.listed))
    return _FORMAT_STRUCT.pack(
        True,  # `quantizes`
        fmt.rule.kernel,
        fmt.rule.measure(fmt),
        fmt.rule.multiplies(fmt),
        fmt.rule.has_doublings,
        fmt.rule.has_offset,
        fmt.elementwise,
        fmt.stochastic,
        fmt.four_over_six,
        list(SCALE_TYPES).index(fmt.scale_type),
        fmt.exponent_rule == "rceil",
        *exponent_constants(fmt),
        *_element_fields(element),
        *_element_fields(fmt.scale_element),
        fmt.divisor,
        fmt.tensor_top,
        len(element.listed),
        *padded_levels,
    )


def _element_fields(element: Element) -> tuple[float, ...]:
    """Return the fields of the `Element` struct of format.h."""
    return (
        element.grid,
        element.sign_bit,
        element.mantissa,
        element.emin,
        element.lowest,
        element.highest,
    )
