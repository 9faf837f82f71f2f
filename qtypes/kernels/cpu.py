"""The fused C++ kernel, behind the same functions as the reference."""

import importlib
import struct
from collections.abc import Callable
from functools import cache, lru_cache
from types import ModuleType

import torch
from torch import Tensor

from qat.qtypes import hadamard, reference
from qat.qtypes.blocks import Layout, kernel_layout
from qat.qtypes.codes import Scaling, Stream
from qat.qtypes.elements import Element
from qat.qtypes.kernels.operands import FLOATS, check_streams, checked, ready
from qat.qtypes.rules import SCALE_TYPES, exponent_constants
from qat.qtypes.scales import Measure
from qat.qtypes.table import FORMATS, Format

_DTYPES = {dtype: number for number, dtype in enumerate(FLOATS)}
# The builds that a processor can run, best first, by what torch has detected.
_BUILDS = {"AVX512": ("avx512", "avx2", "baseline"), "AVX2": ("avx2", "baseline")}


@cache
def builds() -> dict[str, ModuleType]:
    """The installed builds that this processor can run, best first."""
    found = {}
    for name in _BUILDS.get(torch.backends.cpu.get_cpu_capability(), ("baseline",)):
        try:
            found[name] = importlib.import_module(f"qat.qtypes.kernels._{name}")
        except ImportError:
            continue
    return found


@cache
def extension() -> ModuleType | None:
    return next(iter(builds().values()), None)


def tensor_range(x: Tensor, fmt: Format, dim: int = -1, rotate: bool = False) -> Tensor:
    if fmt.rule.measure(fmt) is not Measure.LARGEST or x.dtype not in _DTYPES or x.numel() == 0:
        return reference.tensor_range(x, fmt, dim, rotate)
    x = x.contiguous()
    layout = kernel_layout(x.shape, FORMATS["none"], dim, rotate)[0]
    largest = extension().largest(  # type: ignore[union-attr]
        (x.data_ptr(), _DTYPES[x.dtype]), layout, rotate * hadamard.SIGNS, torch.get_num_threads()
    )
    return x.new_full((1,), largest, dtype=torch.float32)


def matrix_ranges(stack: Tensor, fmt: Format) -> Tensor:
    return torch.stack([tensor_range(matrix, fmt) for matrix in stack])


@reference.by_matrix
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
    if dtype not in _DTYPES:
        return reference.quantize(x, fmt, dim, whole_range, block_ranges, seed, rotate, dtype)
    x = x if x.dtype in _DTYPES else reference.to_fp32(x)
    x, fmt, layout, whole_range, block_ranges, rotate = ready(
        x, fmt, dim, whole_range, block_ranges, rotate
    )
    out = torch.empty_like(x, dtype=dtype)
    extension().quantize(  # type: ignore[union-attr]
        (x.data_ptr(), _DTYPES[x.dtype]),
        (out.data_ptr(), _DTYPES[dtype]),
        layout,
        _as_struct(fmt),
        0 if whole_range is None else whole_range.data_ptr(),
        0 if block_ranges is None else block_ranges.data_ptr(),
        (0, 0) if seed is None else seed.tolist(),
        rotate * hadamard.SIGNS,
        torch.get_num_threads(),
    )
    return out


def keep_mask(x: Tensor, drop: int) -> Tensor:
    if x.dtype not in _DTYPES or x.numel() == 0 or not 0 < drop < x.shape[-1]:
        return reference.keep_mask(x, drop)
    x = x.contiguous()
    keep, width = torch.empty_like(x, dtype=torch.bool), x.shape[-1]
    extension().keep_mask(  # type: ignore[union-attr]
        (x.data_ptr(), _DTYPES[x.dtype]),
        keep.data_ptr(),
        x.numel() // width,
        width,
        drop,
        torch.get_num_threads(),
    )
    return keep


def unpack(codes: Stream, scaling: Scaling, layout: Layout, dtype: torch.dtype) -> Tensor:
    if dtype not in _DTYPES or not _by_rows(layout):
        return reference.unpack(codes, scaling, layout, dtype)
    out = codes.data.new_empty(layout[:3], dtype=dtype)
    coded, _held = _as_coded(codes, scaling, layout)
    extension().unpack(coded, (out.data_ptr(), _DTYPES[dtype]), torch.get_num_threads())  # type: ignore[union-attr]
    return out


def multiplier(
    codes: Stream, scaling: Scaling, layout: Layout
) -> Callable[[Tensor], Tensor] | None:
    """For a packed matrix W: x Wᵀ in fp32, straight from the codes. It pays for a few tokens."""
    if (kernels := extension()) is None or not _by_rows(layout) or layout.batch != 1:
        return None
    coded = _as_coded(codes, scaling, layout)

    def multiply(x: Tensor) -> Tensor:
        if x.shape[-1] != layout.cols or x.dtype != torch.float32 or not x.is_cpu:
            raise RuntimeError(f"expected fp32 inputs of width {layout.cols} on the CPU")
        x, out = x.contiguous(), x.new_empty((*x.shape[:-1], layout.rows))
        tokens = x.numel() // layout.cols
        kernels.multiply(coded[0], x.data_ptr(), out.data_ptr(), tokens, torch.get_num_threads())
        return out

    return multiply


def best_factors(
    blocks: Tensor,
    importance: Tensor,
    fmt: Format,
    whole: Tensor | None,
    ranges: Tensor,
    factors: Tensor,
) -> Tensor:
    whole = None if whole is None else checked(whole, 1, blocks)
    best, (count, size) = blocks.new_empty(len(blocks), 1), blocks.shape
    extension().best_factors(  # type: ignore[union-attr]
        *map(_address, (blocks, importance, whole, ranges, factors, best)),
        *(count, size, len(factors), _as_struct(fmt), torch.get_num_threads()),
    )
    return best


def round_panel(
    wanted: Tensor,
    rounded: Tensor,
    pulls: Tensor,
    step: Tensor,
    zero: Tensor | None,
    levels: Tensor,
) -> None:
    extension().round_panel(  # type: ignore[union-attr]
        *map(_address, (wanted, rounded, pulls, step, zero, levels)),
        *(*wanted.shape, len(levels), torch.get_num_threads()),
    )


def _address(x: Tensor | None) -> int:
    if x is not None and not (x.is_cpu and x.dtype == torch.float32 and x.is_contiguous()):
        raise RuntimeError("the CPU kernel takes contiguous fp32 tensors here")
    return 0 if x is None else x.data_ptr()


def _by_rows(layout: Layout) -> bool:
    return layout.block_cols > 1 and layout.cols > 1


def _as_coded(codes: Stream, scaling: Scaling, layout: Layout) -> tuple[bytes, list[object]]:
    """The `Coded` of decode.h, and the tensors that must outlive it."""
    check_streams(codes, scaling, layout)
    fields, held = list(layout), list[object]()
    for stream in (codes, *scaling.slots()):
        if stream is None:
            fields += [0] * 6
            continue
        held += [data := stream.data.contiguous(), stream.table]
        fields += [data.data_ptr(), data.nbytes, _DTYPES.get(data.dtype, 0)]
        fields += [_address(stream.table), stream.bits, stream.per_block]
    return struct.pack(f"{len(fields)}q", *fields), held


@lru_cache(maxsize=1024)
def _as_struct(fmt: Format) -> bytes:
    """`fmt` as the `Format` of format.h."""
    element, fields = fmt.element, "15i" + 2 * "4i2f" + "2fi256f"
    if element is None:
        return bytes(struct.calcsize(fields))
    return struct.pack(
        fields,
        True,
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
        *(*element.listed, *[0] * 256)[:256],
    )


def _element_fields(e: Element) -> tuple[float, ...]:
    return e.grid, e.sign_bit, e.mantissa, e.emin, e.lowest, e.highest
