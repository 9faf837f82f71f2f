"""Elements: the values that one code can stand for, and rounding to them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from statistics import NormalDist

import torch
from torch import Tensor


class Grid(IntEnum):
    """How an element's values are spaced and how a tie is broken. The kernels share the numbers."""

    EVEN = 0
    AWAY = 1  # ties go away from zero
    UP = 2  # trunc(x + (0.5 - lowest)) + lowest, with that sum's fp32 rounding, as in llama.cpp
    TAPERED = 3  # HiFloat8: the mantissa shrinks as the exponent grows; ties go away from zero
    LISTED = 4  # any levels; ties go down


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
    listed: tuple[float, ...] = ()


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


def unsigned(bits: int) -> Element:
    return Element(bits, bits, bits, 0.0, 2.0**bits - 1, sign_bit=False)


def listing(values: Iterable[float]) -> Element:
    """Any levels, rounded to fp32."""
    ascending = tuple(
        torch.tensor(list(values), dtype=torch.float32, device="cpu").unique().tolist()
    )
    bits = (len(ascending) - 1).bit_length()
    return Element(bits, 0, 0, ascending[0], ascending[-1], Grid.LISTED, False, ascending)


def scale_float(exponent: int, mantissa: int) -> Element:
    """A minifloat for scales. Its highest code is left for NaN, and only E4M3 and E5M2 keep their
    sign bit."""
    element = minifloat(exponent, mantissa)
    if (exponent, mantissa) in _STANDARD_TOPS:
        return element
    top = levels(element)[-2].item()
    return replace(element, bits=exponent + mantissa, lowest=-top, highest=top)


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

# The quantiles of a normal distribution that QLoRA (Dettmers et al., 2023) defines.
NF4_LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
NF4 = listing(NF4_LEVELS)
IQ4 = listing((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_OUTERMOST = 0.9677083  # the quantile that NormalFloat maps to 1
_CPU = torch.device("cpu")


def normal_float(bits: int) -> Element:
    """NF4's construction, for another number of bits."""
    quantile, half = NormalDist().inv_cdf, 2 ** (bits - 1)
    return listing(
        sign * quantile(0.5 + (_OUTERMOST - 0.5) * step / count) / quantile(_OUTERMOST) + 0.0
        for sign, count in ((1, half), (-1, half - 1))
        for step in range(count + 1)
    )


def power_of_two(exponent: Tensor) -> Tensor:
    """2**exponent in fp32, exactly, for int32 exponents from -127 to 127."""
    return ((exponent + 127) << 23).clamp(min=1 << 22).view(torch.float32)


def round_to(x: Tensor, element: Element, noise: Tensor | None = None) -> Tensor:
    """Round finite or infinite fp32 values to `element`, saturating.

    With `noise`, uniform in [0, 1), each value goes to a neighbour at random and without bias.
    """
    x = x.clamp(element.lowest, element.highest)
    if element.grid is Grid.LISTED:
        return _round_to_table(x, levels(element, x.device), noise)
    if element.grid is Grid.UP and noise is None:
        return (x + (0.5 - element.lowest)).trunc() + element.lowest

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
def levels(element: Element, device: torch.device = _CPU) -> Tensor:
    """The ascending values (magnitudes, with a sign bit) that codes 0, 1, ... stand for."""
    if device != _CPU:
        return levels(element).to(device)
    if element.grid is Grid.LISTED:
        return torch.tensor(element.listed, dtype=torch.float32, device="cpu")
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


@cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Made once, since a copy from the host waits for the device."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


@cache
def signed_levels(element: Element, device: torch.device = _CPU) -> Tensor:
    """All of its values, ascending."""
    values = levels(element, device)
    return torch.cat((-values[1:].flip(0), values)) if element.sign_bit else values
