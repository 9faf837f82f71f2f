"""Elements: the values that one code can stand for, and rounding to them."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cache

import torch
from torch import Tensor


class Grid(IntEnum):
    """How an element's values are spaced and how a tie is broken. The kernels share the numbers."""

    EVEN = 0
    AWAY = 1  # ties go away from zero
    UP = 2  # trunc(x + 8.5) - 8, with that sum's fp32 rounding, as llama.cpp's Q4_0 does
    TAPERED = 3  # HiFloat8: the mantissa shrinks as the exponent grows; ties go away from zero
    NORMAL = 4  # the NormalFloat table


@dataclass(frozen=True)
class Element:
    """A floating-point grid. Integers are the case where every value is subnormal."""

    bits: int
    mantissa: int  # a binade holds 2**mantissa values
    emin: int  # below 2**emin the spacing stays constant
    lowest: float
    highest: float
    grid: Grid = Grid.EVEN
    sign_bit: bool = True  # codes are sign and magnitude, or else count up from `lowest`


def minifloat(exponent: int, mantissa: int) -> Element:
    """A float with subnormals. With no exponent bits: a sign and `mantissa` integer bits."""
    bits = 1 + exponent + mantissa
    if exponent == 0:
        top = 2.0**mantissa - 1
        return Element(bits, mantissa - 1, mantissa - 1, -top, top)
    bias = 2 ** (exponent - 1) - 1
    top = 2.0 ** (2**exponent - 1 - bias) * (2 - 2.0**-mantissa)
    top = _STANDARD_TOPS.get((exponent, mantissa), top)
    return Element(bits, mantissa, 1 - bias, -top, top)


def integer(bits: int, *, symmetric: bool = False, grid: Grid = Grid.EVEN) -> Element:
    """A signed integer; a symmetric one leaves its most negative code unused."""
    half = 2.0 ** (bits - 1)
    return Element(bits, bits - 1, bits - 1, -half + symmetric, half - 1, grid, sign_bit=False)


def hifloat(bits: int) -> Element:
    """The sign and 1.(bits - 2) fixed-point magnitude of the `hifx` formats."""
    top = 2 - 2.0 ** (2 - bits)
    return Element(bits, bits - 2, 0, -top, top, Grid.AWAY)


# These standard types spend their highest codes on NaN or infinity.
_STANDARD_TOPS = {
    (4, 3): 448.0,
    (5, 2): 57344.0,
    (5, 10): 65504.0,
    (8, 7): torch.finfo(torch.bfloat16).max,
}

E2M1, E4M3, E5M2 = minifloat(2, 1), minifloat(4, 3), minifloat(5, 2)
FP16, BF16 = minifloat(5, 10), minifloat(8, 7)
E6M2 = Element(8, 2, -48, -49152.0, 49152.0)
MXINT8 = Element(8, 6, 0, -2.0, 127 / 64, sign_bit=False)
HIF8 = Element(8, 3, -22, -32768.0, 32768.0, Grid.TAPERED)
NF4 = Element(4, 0, 0, -1.0, 1.0, Grid.NORMAL, sign_bit=False)

# The quantiles of a normal distribution that QLoRA (Dettmers et al., 2023) defines.
NF4_LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip


def power_of_two(exponent: Tensor) -> Tensor:
    """2**exponent in fp32, exactly, for int32 exponents from -127 to 127."""
    return ((exponent + 127) << 23).clamp(min=1 << 22).view(torch.float32)


def round_to(x: Tensor, element: Element, noise: Tensor | None = None) -> Tensor:
    """Round finite or infinite fp32 values to `element`, saturating.

    With `noise`, uniform in [0, 1), each value goes to a neighbour at random and without bias.
    """
    x = x.clamp(element.lowest, element.highest)
    if element.grid is Grid.NORMAL:
        return _round_to_table(x, x.new_tensor(NF4_LEVELS), noise)
    if element.grid is Grid.UP and noise is None:
        return (x + 8.5).trunc() - 8

    magnitude = x.abs()
    exponent = ((magnitude.view(torch.int32) >> 23) - 127).clamp(min=element.emin)
    per_binade: Tensor | float = 2.0**element.mantissa
    if element.grid is Grid.TAPERED:
        per_binade = power_of_two(_tapered_mantissa(exponent))
    # Every factor is a normal power of two, so that this is exact up to bf16's range.
    steps = magnitude * power_of_two(1 - exponent) * (per_binade / 2)
    if noise is None and element.grid is Grid.EVEN:
        steps = steps.round()
    else:
        whole = steps.floor()
        steps = whole + (steps - whole >= 0.5 if noise is None else steps - whole > noise)
    rounded = (steps / per_binade * power_of_two(exponent)).copysign(x)
    return rounded if element.sign_bit else rounded + 0.0  # integers have no negative zero


def _tapered_mantissa(exponent: Tensor) -> Tensor:
    size = exponent.abs()
    return (size <= 3).int() + (size <= 7).int() + (size <= 15).int()


def _round_to_table(x: Tensor, table: Tensor, noise: Tensor | None) -> Tensor:
    index = torch.bucketize(x.contiguous(), table[1:-1], right=True)
    below, above = table[index], table[index + 1]
    up = x > (below + above) / 2 if noise is None else (x - below) / (above - below) > noise
    return torch.where(up, above, below)


@cache
def levels(element: Element) -> Tensor:
    """The ascending values (magnitudes, with a sign bit) that codes 0, 1, ... stand for."""
    if element.grid is Grid.NORMAL:
        return torch.tensor(NF4_LEVELS, device="cpu")
    step = 2.0 ** (element.emin - element.mantissa)
    if not element.sign_bit:
        count = round((element.highest - element.lowest) / step) + 1
        return element.lowest + step * torch.arange(count, dtype=torch.float32, device="cpu")
    size = 2**element.mantissa
    values = [step * i for i in range(size)]
    for exponent in range(element.emin, 128):
        values += [2.0**exponent * (1 + i / size) for i in range(size)]
        if values[-1] >= element.highest:
            break
    return round_to(torch.tensor(values, dtype=torch.float32, device="cpu"), element).unique()
