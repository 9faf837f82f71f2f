"""These modules hold a frozen weight in less memory than fp32, for an adapter to read."""

import torch
from torch import Tensor, nn

from qat.layers.packed import PackedWeight
from qat.qtypes.hadamard import rotate_channels


class NarrowWeight(nn.Module):
    """Holds a weight in 16 bits. The buffer is of integers, so no cast of the model upcasts it."""

    bits: Tensor

    def __init__(self, weight: Tensor, rotation: int) -> None:
        super().__init__()
        self.dtype = weight.dtype
        self.rotation = rotation
        self.makes_a_copy = bool(rotation)
        self.register_buffer("bits", weight.view(torch.int16), persistent=False)

    def forward(self) -> Tensor:
        """Return the latent weight: a view of the buffer, or after a rotation a copy in fp32."""
        weight = self.bits.view(self.dtype)
        if not self.rotation:
            return weight
        return rotate_channels(weight.float(), self.rotation)


class CodedWeight(PackedWeight):
    """Holds a weight as its codes and scales."""

    makes_a_copy = True

    def forward(self) -> Tensor:
        """Return a latent weight in fp32 that rounds to these codes and scales."""
        rounded = self.matrices()[0].unpack()
        fmt = self.qtype.format
        return fmt.rule.latent(rounded, rounded, fmt)
