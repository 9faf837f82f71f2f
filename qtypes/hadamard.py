"""The fixed-sign Hadamard rotation that spreads outliers over a block."""

import torch
from torch import Tensor

SIZE = 16
SIGNS = 0xD7E8  # bit i negates input i; any fixed irregular pattern serves


def rotate(x: Tensor, dim: int) -> Tensor:
    """Apply one orthogonal 16 x 16 matrix to each run along `dim`, in fp32.

    The length must be a multiple of 16. The kernels add in the order used here.
    """
    signs = [-0.25 if SIGNS >> i & 1 else 0.25 for i in range(SIZE)]
    x = x.float().movedim(dim, -1)
    y = x.reshape(-1, SIZE) * x.new_tensor(signs)
    for stride in (1, 2, 4, 8):
        a, b = y.reshape(-1, 2, stride).unbind(1)
        y = torch.stack((a + b, a - b), 1)
    return y.reshape(x.shape).movedim(-1, dim).contiguous()
