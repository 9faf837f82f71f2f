"""Frozen weights that are held in less room than fp32, and widened for the length of a call."""

import torch
from torch import Tensor, nn

from qat.layers.packed import PackedWeight
from qat.qtypes.hadamard import rotate_channels


class NarrowWeight(nn.Module):
    """In 16 bits. The buffer is of integers, so that no cast of the model widens it."""

    bits: Tensor

    def __init__(self, weight: Tensor, rotation: int) -> None:
        super().__init__()
        self.dtype, self.rotation = weight.dtype, rotation
        self.register_buffer("bits", weight.view(torch.int16), persistent=False)

    def forward(self) -> Tensor:
        return rotate_channels(self.bits.view(self.dtype).float(), self.rotation)


class CodedWeight(PackedWeight):
    """As its codes and scales."""

    def forward(self) -> Tensor:
        rounded, fmt = self.matrices()[0].unpack(), self.qtype.format
        return fmt.rule.latent(rounded, rounded, fmt)
