"""Hadamard rotations, which spread an outlier over its neighbours."""

from functools import cache

import torch
from torch import Tensor

from qat.qtypes.elements import constant
from qat.qtypes.sharding import is_sharded, locally

SIZE = 16
SIGNS = 0xD7E8  # bit i negates input i; any fixed irregular pattern serves


def rotate(x: Tensor, dim: int) -> Tensor:
    """Apply one orthogonal 16 x 16 matrix to each run along `dim`, in fp32.

    The length must be a multiple of 16. The kernels add in the order used here.
    """
    signs = tuple(-0.25 if SIGNS >> i & 1 else 0.25 for i in range(SIZE))
    x = x.float().movedim(dim, -1)
    y = x.reshape(-1, SIZE) * constant(signs, x.device)
    for stride in (1, 2, 4, 8):
        a, b = y.reshape(-1, 2, stride).unbind(1)
        y = torch.stack((a + b, a - b), 1)
    return y.reshape(x.shape).movedim(-1, dim).contiguous()


def rotate_channels(x: Tensor, size: int) -> Tensor:
    """Multiply each run of `size` along the last axis by Sylvester's matrix, scaled to be its own
    inverse. Size 0 does nothing. Differentiable, and exempt from autocast."""
    if not size:
        return x
    if is_sharded(x):
        return locally(x, {-1: size}, lambda part, _: rotate_channels(part, size))
    plain = type(x) in (Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()
    make = _kept_sylvester if plain else _sylvester
    # For a power of 4 the entries are powers of 2, and a product in bf16 sums in fp32 too.
    exact = x.dtype == torch.bfloat16 and size.bit_length() % 2
    matrix = make(size, x.dtype if exact else torch.promote_types(x.dtype, torch.float32), x.device)
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        rotated = x.reshape(-1, size).to(matrix.dtype) @ matrix
    return rotated.to(x.dtype).reshape(x.shape)


def _sylvester(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1, dtype=dtype, device=device)
    while len(matrix) < size:
        matrix = torch.cat((torch.cat((matrix, matrix), 1), torch.cat((matrix, -matrix), 1)))
    return matrix * size**-0.5


@cache
def _kept_sylvester(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # backward may have to save it
        return _sylvester(size, dtype, device)
