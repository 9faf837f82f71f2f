"""The fused C++ kernel, behind the same functions as the reference."""

import importlib
import struct
from functools import cache, lru_cache
from types import ModuleType

import torch
from torch import Tensor

from qat.qtypes import hadamard, reference
from qat.qtypes.blocks import kernel_layout
from qat.qtypes.elements import NF4_LEVELS
from qat.qtypes.kernels.operands import ready
from qat.qtypes.rules import SCALE_TYPES, exponent_constants
from qat.qtypes.scales import Measure
from qat.qtypes.table import FORMATS, Format

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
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
    x, layout, whole_range, block_ranges, rotate = ready(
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


@lru_cache(maxsize=1024)
def _as_struct(fmt: Format) -> bytes:
    """`fmt` as the `Format` of format.h."""
    element = fmt.element
    if element is None:
        return struct.pack("17i20f", *[0] * 37)
    return struct.pack(
        "17i20f",
        True,
        fmt.rule.kernel,
        fmt.rule.measure(fmt),
        fmt.rule.multiplies(fmt),
        fmt.rule.has_doublings,
        fmt.elementwise,
        fmt.stochastic,
        fmt.four_over_six,
        list(SCALE_TYPES).index(fmt.scale_type),
        fmt.exponent_rule == "rceil",
        *exponent_constants(fmt),
        element.grid,
        element.sign_bit,
        element.mantissa,
        element.emin,
        element.lowest,
        element.highest,
        fmt.divisor,
        fmt.tensor_top,
        *NF4_LEVELS,
    )
