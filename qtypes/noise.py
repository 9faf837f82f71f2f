"""The counter-based random numbers of stochastic rounding.

A value's noise is a hash of its position and a seed, so every backend and every number of threads
rounds alike, and a pass can be repeated from its seed.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_MASK = 0xFFFFFFFF


def new_seed(device: torch.device) -> Tensor:
    """Two keys from torch's generator, left on the device so that nothing waits for it."""
    return torch.randint(2**31, (2,), device=device)


def uniform(shape: Sequence[int], seed: Tensor) -> Tensor:
    """Multiples of 2**-24 in [0, 1)."""
    h = (torch.arange(math.prod(shape), device=seed.device) + seed[0]) & _MASK
    h = ((h ^ (h >> 16)) * 0x21F0AAAD) & _MASK
    h = ((h ^ (h >> 15) ^ seed[1]) * 0x735A2D97) & _MASK
    return (((h ^ (h >> 15)) >> 8).float() * 2.0**-24).reshape(shape)


def advanced(seed: Tensor, count: int) -> Tensor:
    """The seed whose noise is that of `seed` from position `count` on."""
    return torch.stack(((seed[0] + count) & _MASK, seed[1]))
