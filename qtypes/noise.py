"""The counter-based random numbers of stochastic rounding.

A value's noise is a hash of its position and a seed, so every backend and every number of threads
rounds alike, and a pass can be repeated from its seed. A seed is two keys: the first is added to
the position, and the second is mixed into the hash.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_MASK = 0xFFFFFFFF  # the kernels hash in uint32, which int64 imitates under this mask


def new_seed(device: torch.device) -> Tensor:
    """Draw a seed from torch's generator. It stays on the device, so nothing waits for it."""
    return torch.randint(2**31, (2,), device=device)


def uniform(shape: Sequence[int], seed: Tensor) -> Tensor:
    """Return the noise of a tensor of `shape`: multiples of 2**-24, uniform in [0, 1)."""
    state = (torch.arange(math.prod(shape), device=seed.device) + seed[0]) & _MASK
    state = ((state ^ (state >> 16)) * 0x21F0AAAD) & _MASK
    state = ((state ^ (state >> 15) ^ seed[1]) * 0x735A2D97) & _MASK
    state = state ^ (state >> 15)
    return ((state >> 8).float() * 2.0**-24).reshape(shape)


def advanced(seed: Tensor, count: int) -> Tensor:
    """Return the seed whose noise is that of `seed` from position `count` on."""
    return torch.stack(((seed[0] + count) & _MASK, seed[1]))
