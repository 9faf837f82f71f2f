"""Sums along the last axis that give the same bits on every backend, without float64."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.qtypes.elements import power_of_two


def folded_sum(x: Tensor) -> Tensor:
    """Sum `x` in a fixed order, which the kernels repeat.

    The axis is padded to a power of two, and its second half is added to the first until one
    value is left.
    """
    length = x.shape[-1]
    x = F.pad(x, (0, next_power_of_two(length) - length))
    while x.shape[-1] > 1:
        first_half, second_half = x.chunk(2, -1)
        x = first_half + second_half
    return x


def mean_magnitude(x: Tensor) -> Tensor:
    """Return the mean of |x| for fp32 `x`, rounded once.

    The mantissas are aligned to the largest exponent and summed as 64-bit integers, so the order
    of the additions does not matter.
    """
    count = x.shape[-1]
    spare = spare_bits(count)
    bits = x.abs().view(torch.int32)
    exponent = (bits >> 23).clamp(min=1)  # subnormals have the spacing of the first binade
    largest_exponent = exponent.amax(-1, keepdim=True)
    mantissa = (bits - ((exponent - 1) << 23)).long()  # with the leading 1 of a normal number
    aligned = (mantissa << spare) >> (largest_exponent - exponent).clamp(max=63)
    total = aligned.sum(-1, keepdim=True)
    # A sticky bit records a remainder, so that the conversion to fp32 meets no false tie.
    mean = 2 * (total // count) + (total % count != 0)
    return mean.float() * 2.0 ** (-24 - spare) * power_of_two(largest_exponent - 127)


def spare_bits(count: int) -> int:
    """Return how far `count` mantissas can be shifted up before their sum overflows."""
    return 38 - (count - 1).bit_length()


def next_power_of_two(count: int) -> int:
    """Return the least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()
