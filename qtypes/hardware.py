"""The layouts in which a GPU's low-bit matmul units take their operands.

An operand is a matrix of *lines*, each of which runs along the axis that the product sums over.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.qtypes.codes import pack_bits, to_codes
from qat.qtypes.elements import E2M1, E4M3, E5M2, Element
from qat.qtypes.table import Format

FP8_NAN = 0x7F  # in E4M3 and in E5M2
FP8_DTYPES = {E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2}


class Codes(NamedTuple):
    """A quantized operand, as the units read it."""

    data: Tensor
    """The bytes of each line: FP8, int8, or two E2M1 codes in a byte."""
    scales: Tensor
    """One fp32 number, or one for each line as [lines, 1], or the blocks' codes after `swizzle`."""
    misfit: Tensor | None = None
    """After `fold`, this int32 is 1 if `data` may not hold the operand exactly, and otherwise 0."""


class Folding(NamedTuple):
    """How the elements of a Microscaling format fit a wider element, which is their *carrier*."""

    headroom: int
    """A line's largest block is multiplied by 2 to this power."""
    spread: int
    """A block's exponent may be this far below the largest of its line."""


def folding(fmt: Format, carrier: Element) -> Folding:
    """Return how `fmt` fits `carrier`. For MXFP4, the spread is 14 in E4M3 and 28 in E5M2."""
    element = fmt.element
    assert element is not None and element.mantissa <= carrier.mantissa
    headroom = math.floor(math.log2(carrier.highest / element.highest))
    finer = (element.emin - element.mantissa) - (carrier.emin - carrier.mantissa)
    return Folding(headroom, headroom + finer)


def fold(elements: Tensor, steps: Tensor, is_zero: Tensor, fmt: Format, carrier: Element) -> Codes:
    """Multiply power-of-two block scales into the elements, which leaves one scale for each line.

    Args:
        elements: [lines, length].
        steps: [lines, blocks], with NaN for a broken block.
        is_zero: [lines, blocks], true for the blocks that hold only zeros, and so always fit.
        fmt: A Microscaling format.
        carrier: The FP8 element to store.
    """
    headroom, spread = folding(fmt, carrier)
    largest = steps.amax(1, keepdim=True)
    ratios = steps / largest
    misfit = ((ratios < 2.0**-spread) & ~is_zero).any().int()[None]
    factors = ratios.clamp(min=2.0**-spread) * 2.0**headroom
    folded = elements * factors.repeat_interleave(fmt.block[1], 1)
    data = to_bytes(folded.masked_fill(largest.isnan(), 0.0), carrier)
    return Codes(data, largest * 2.0**-headroom, misfit)


def to_bytes(elements: Tensor, element: Element) -> Tensor:
    """Return the bytes of a matrix of elements, which are FP8, E2M1 or 8-bit integers."""
    elements = elements.contiguous()
    if element == E2M1:
        return pack_bits(to_codes(elements, E2M1), 4).view(len(elements), -1)
    return elements.to(FP8_DTYPES.get(element, torch.int8)).view(torch.uint8)


def swizzle(codes: Tensor) -> Tensor:
    """Put the codes of block scales, [lines, blocks], in cuBLAS's order.

    That is tiles of 128 lines by 4 blocks, in each of which the lines 32 apart lie together.
    """
    lines, blocks = codes.shape
    padded = F.pad(codes, (0, -blocks % 4, 0, -lines % 128))
    return padded.reshape(-1, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def swizzled_size(lines: int, blocks: int) -> int:
    """Return the length of what `swizzle` gives."""
    return (lines + -lines % 128) * (blocks + -blocks % 4)
