"""Hadamard rotations, which spread an outlier over its neighbours.

`rotate` is the fixed 16-point transform that the kernels can fuse with quantization.
`rotate_channels` is a differentiable matrix product, for any power of two.
"""

from functools import cache

import torch
from torch import Tensor

from qat.qtypes.elements import constant
from qat.qtypes.sharding import is_sharded, locally

SIZE = 16
SIGNS = 0xD7E8  # bit i negates input i; any fixed irregular pattern serves

# The signs, times the 1 / sqrt(SIZE) that makes the transform orthogonal.
_INPUT_FACTORS = tuple(0.25 * (-1) ** ((SIGNS >> i) & 1) for i in range(SIZE))


def rotate(x: Tensor, dim: int) -> Tensor:
    """Apply one orthogonal 16 x 16 matrix to each run of 16 values along `dim`, in fp32.

    The length must be a multiple of 16. The kernels add in the order used here.
    """
    x = x.float().movedim(dim, -1)
    rotated = x.reshape(-1, SIZE) * constant(_INPUT_FACTORS, x.device)
    for stride in (1, 2, 4, 8):
        first, second = rotated.reshape(-1, 2, stride).unbind(1)
        rotated = torch.stack((first + second, first - second), 1)
    return rotated.reshape(x.shape).movedim(-1, dim).contiguous()


def rotate_channels(x: Tensor, size: int) -> Tensor:
    """Multiply each run of `size` values along the last axis by Sylvester's Hadamard matrix.

    The matrix is scaled to be its own inverse, and size 0 does nothing. The product is
    differentiable, and exempt from autocast.
    """
    if not size:
        return x
    if is_sharded(x):
        return locally(x, {-1: size}, lambda shard, _: rotate_channels(shard, size))

    # For a power of 4 the entries are powers of 2, and a product in bf16 sums in fp32 too.
    is_power_of_four = size.bit_length() % 2 == 1
    dtype = x.dtype
    if dtype != torch.bfloat16 or not is_power_of_four:
        dtype = torch.promote_types(dtype, torch.float32)
    # A matrix that is made under a tracer or for a tensor subclass must not enter the cache.
    if type(x) in (Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling():
        matrix = _cached_sylvester(size, dtype, x.device)
    else:
        matrix = _sylvester(size, dtype, x.device)
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        rotated = x.reshape(-1, size).to(matrix.dtype) @ matrix
    return rotated.to(x.dtype).reshape(x.shape)


def _sylvester(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Build the orthogonal Hadamard matrix of `size` by Sylvester's doubling."""
    matrix = torch.ones(1, 1, dtype=dtype, device=device)
    while len(matrix) < size:
        top = torch.cat((matrix, matrix), 1)
        bottom = torch.cat((matrix, -matrix), 1)
        matrix = torch.cat((top, bottom))
    return matrix * size**-0.5


@cache
def _cached_sylvester(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # backward may have to save it
        return _sylvester(size, dtype, device)
