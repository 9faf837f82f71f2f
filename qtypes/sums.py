"""Sums along the last axis that give the same bits on every backend, without float64."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.qtypes.elements import power_of_two


def folded_sum(x: Tensor) -> Tensor:
    """Pads to a power of two, and adds the second half to the first until one value is left."""
    x = F.pad(x, (0, (1 << (x.shape[-1] - 1).bit_length()) - x.shape[-1]))
    while x.shape[-1] > 1:
        x = torch.add(*x.chunk(2, -1))
    return x


def mean_magnitude(x: Tensor) -> Tensor:
    """Summed as 64-bit integers below the largest exponent, so in any order; and rounded once."""
    count, spare = x.shape[-1], spare_bits(x.shape[-1])
    bits = x.abs().view(torch.int32)
    exponent = (bits >> 23).clamp(min=1)
    top = exponent.amax(-1, keepdim=True)
    units = ((bits - ((exponent - 1) << 23)).long() << spare) >> (top - exponent).clamp(max=63)
    total = units.sum(-1, keepdim=True)
    mean = 2 * (total // count) + (total % count != 0)  # the last bit keeps it off a false tie
    return mean.float() * 2.0 ** (-24 - spare) * power_of_two(top - 127)


def spare_bits(count: int) -> int:
    """How far `count` mantissas can be shifted up before their sum overflows."""
    return 38 - (count - 1).bit_length()
