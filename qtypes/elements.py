"""Elements: the values that one code can stand for, and rounding to them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from statistics import NormalDist

import torch
from torch import Tensor

_CPU = torch.device("cpu")
_NORMAL_FLOAT_QUANTILE = 0.9677083  # the quantile that NormalFloat maps to 1

# The largest finite value, by (exponent, mantissa), of the standard types that spend their
# highest codes on NaN or infinity.
_STANDARD_HIGHEST = {
    (4, 3): 448.0,
    (5, 2): 57344.0,
    (5, 10): 65504.0,
    (8, 7): torch.finfo(torch.bfloat16).max,
}


class Grid(IntEnum):
    """How an element's values are spaced and how a tie is broken. The kernels share the numbers."""

    EVEN = 0  # ties go to the even neighbour
    AWAY = 1  # ties go away from zero
    UP = 2  # trunc(x + (0.5 - lowest)) + lowest, with that sum's fp32 rounding, as in llama.cpp
    TAPERED = 3  # HiFloat8: the mantissa shrinks as the exponent grows; ties go away from zero
    LISTED = 4  # any levels; ties go down


@dataclass(frozen=True)
class Element:
    """The values that a code can take, described as a floating-point grid.

    An integer is the case in which every value is subnormal.
    """

    bits: int
    mantissa: int  # a binade holds 2**mantissa values
    emin: int  # below 2**emin the spacing stays constant
    lowest: float
    highest: float
    grid: Grid = Grid.EVEN
    sign_bit: bool = True  # codes are sign and magnitude, or else count up from `lowest`
    listed: tuple[float, ...] = ()  # the ascending levels of a `Grid.LISTED` element


def minifloat(exponent: int, mantissa: int) -> Element:
    """Return a float with subnormals. With no exponent bits, it is a sign and an integer."""
    bits = 1 + exponent + mantissa
    if exponent == 0:
        highest = 2.0**mantissa - 1
        return Element(bits, mantissa - 1, mantissa - 1, -highest, highest)
    bias = 2 ** (exponent - 1) - 1
    highest = 2.0 ** (2**exponent - 1 - bias) * (2 - 2.0**-mantissa)
    highest = _STANDARD_HIGHEST.get((exponent, mantissa), highest)
    return Element(bits, mantissa, 1 - bias, -highest, highest)


def integer(bits: int, *, symmetric: bool = False, grid: Grid = Grid.EVEN) -> Element:
    """Return a signed integer. A symmetric one leaves its most negative value unused."""
    highest = 2.0 ** (bits - 1) - 1
    lowest = -highest - 1
    if symmetric:
        lowest += 1
    return Element(bits, bits - 1, bits - 1, lowest, highest, grid, sign_bit=False)


def unsigned(bits: int) -> Element:
    """Return an unsigned integer."""
    return Element(bits, bits, bits, 0.0, 2.0**bits - 1, sign_bit=False)


def from_levels(values: Iterable[float]) -> Element:
    """Return the element whose levels are `values`, rounded to fp32 and without repeats."""
    as_fp32 = torch.tensor(list(values), dtype=torch.float32, device="cpu")
    ascending = tuple(as_fp32.unique().tolist())
    return Element(
        bits=(len(ascending) - 1).bit_length(),
        mantissa=0,
        emin=0,
        lowest=ascending[0],
        highest=ascending[-1],
        grid=Grid.LISTED,
        sign_bit=False,
        listed=ascending,
    )


def scale_float(exponent: int, mantissa: int) -> Element:
    """Return a minifloat in which to store scales.

    Its highest code is left for NaN. Only E4M3 and E5M2 spend a bit on the sign.
    """
    element = minifloat(exponent, mantissa)
    if (exponent, mantissa) in _STANDARD_HIGHEST:
        return element
    highest = levels(element)[-2].item()
    return replace(element, bits=exponent + mantissa, lowest=-highest, highest=highest)


def hifloat(bits: int) -> Element:
    """Return the element of the `hifx` formats: a sign and a 1.(bits - 2) fixed-point magnitude."""
    highest = 2 - 2.0 ** (2 - bits)
    return Element(bits, bits - 2, 0, -highest, highest, Grid.AWAY)


def normal_float(bits: int) -> Element:
    """Return NormalFloat with `bits` bits, built from normal quantiles in the way that NF4 is."""
    quantile = NormalDist().inv_cdf
    outermost = quantile(_NORMAL_FLOAT_QUANTILE)
    positives = 2 ** (bits - 1)
    values = []
    for sign, count in ((1, positives), (-1, positives - 1)):
        for step in range(count + 1):
            probability = 0.5 + (_NORMAL_FLOAT_QUANTILE - 0.5) * step / count
            values.append(sign * quantile(probability) / outermost + 0.0)  # -0 becomes +0
    return from_levels(values)


E2M1 = minifloat(2, 1)
E4M3 = minifloat(4, 3)
E5M2 = minifloat(5, 2)
FP16 = minifloat(5, 10)
BF16 = minifloat(8, 7)
E6M2 = Element(bits=8, mantissa=2, emin=-48, lowest=-49152.0, highest=49152.0)
MXINT8 = Element(bits=8, mantissa=6, emin=0, lowest=-2.0, highest=127 / 64, sign_bit=False)
HIF8 = Element(bits=8, mantissa=3, emin=-22, lowest=-32768.0, highest=32768.0, grid=Grid.TAPERED)

# The quantiles of a normal distribution that QLoRA (Dettmers et al., 2023) defines.
NF4_LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
NF4 = from_levels(NF4_LEVELS)
# The levels of llama.cpp's IQ4_NL and IQ4_XS.
IQ4 = from_levels((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))


def power_of_two(exponent: Tensor) -> Tensor:
    """Return 2**exponent in fp32, exactly, for int32 exponents from -127 to 127."""
    # 2**-127 is subnormal: it is the mantissa's highest bit.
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
    if noise is not None:
        floor = steps.floor()
        steps = floor + (steps - floor > noise)
    elif element.grid is Grid.EVEN:
        steps = steps.round()
    else:
        floor = steps.floor()
        steps = floor + (steps - floor >= 0.5)
    rounded = (steps / per_binade * power_of_two(exponent)).copysign(x)
    if element.sign_bit:
        return rounded
    return rounded + 0.0  # integers have no negative zero


def _tapered_mantissa(exponent: Tensor) -> Tensor:
    """Return HiFloat8's mantissa bits at each exponent: 3 near zero, and none far from it."""
    distance = exponent.abs()
    return (distance <= 3).int() + (distance <= 7).int() + (distance <= 15).int()


def _round_to_table(x: Tensor, table: Tensor, noise: Tensor | None) -> Tensor:
    """Round values that lie within an ascending table to one of their two neighbours in it."""
    index = torch.bucketize(x.contiguous(), table[1:-1], right=True)
    below, above = table[index], table[index + 1]
    if noise is None:
        return torch.where(x > (below + above) / 2, above, below)
    return torch.where((x - below) / (above - below) > noise, above, below)


@cache
def levels(element: Element, device: torch.device = _CPU) -> Tensor:
    """Return the ascending values that the codes 0, 1, ... stand for.

    For an element with a sign bit, these are only the magnitudes.
    """
    if device != _CPU:
        return levels(element).to(device)
    if element.grid is Grid.LISTED:
        return torch.tensor(element.listed, dtype=torch.float32, device="cpu")
    step = 2.0 ** (element.emin - element.mantissa)
    if not element.sign_bit:
        count = round((element.highest - element.lowest) / step) + 1
        return element.lowest + step * torch.arange(count, dtype=torch.float32, device="cpu")

    per_binade = 2**element.mantissa
    values = [step * i for i in range(per_binade)]  # the subnormals
    for exponent in range(element.emin, 128):
        values += [2.0**exponent * (1 + i / per_binade) for i in range(per_binade)]
        if values[-1] >= element.highest:
            break
    # Rounding removes what lies past `highest`, and what a tapered grid lacks.
    return round_to(torch.tensor(values, dtype=torch.float32, device="cpu"), element).unique()


@cache
def signed_levels(element: Element, device: torch.device = _CPU) -> Tensor:
    """Return all the values of `element` in ascending order, the negative ones included."""
    values = levels(element, device)
    if not element.sign_bit:
        return values
    return torch.cat((-values[1:].flip(0), values))


@cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Return `values` as an fp32 tensor, made once because an upload waits for the device."""
    with torch.inference_mode(False):  # the cached tensor may later be used in training
        return torch.tensor(values, dtype=torch.float32, device=device)
