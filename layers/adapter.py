"""An adapter trains in place of a frozen weight: it learns block scales, and a low-rank update."""

from typing import Any

import torch
from torch import Tensor, nn

from qat.qtypes import QType
from qat.qtypes.blocks import Layout, layout_of
from qat.qtypes.sharding import is_sharded


class Adapter(nn.Module):
    """Turns W into (W + up @ down) * exp(log_gain), which is then quantized as one matrix.

    `log_gain` is the logarithm of a learned multiplier for each block's scale. It multiplies the
    block's values and its range alike, so it changes the scale and leaves the codes alone. Since
    the quantizer sees only the result, merging the adapter changes no bit.

    W may be held here, as a child called `compact`, in less memory than the layer's own parameter
    would take.
    """

    def __init__(self, weight: Tensor, qtype: QType | None, rank: int) -> None:
        super().__init__()
        self.layout: Layout | None = None
        self.log_gain: nn.Parameter | None = None
        self.down: nn.Parameter | None = None
        self.up: nn.Parameter | None = None
        device = weight.device
        if qtype is not None and not qtype.format.elementwise:
            self.layout = layout_of(weight.shape, qtype.format, -1)
            zeros = torch.zeros(*self.layout.counts, 1, device=device, dtype=torch.float32)
            self.log_gain = nn.Parameter(zeros)
        if rank:
            rows, columns = weight.shape
            self.down = nn.Parameter(_random_start(rank, columns, device))
            self.up = nn.Parameter(torch.zeros(rows, rank, device=device, dtype=torch.float32))

    def has_learned(self) -> bool:
        """Return whether the adapter changes the weight, which a new one does not."""
        for parameter in (self.log_gain, self.up):
            if parameter is not None and parameter.any():
                return True
        return False

    def forward(self, weight: Tensor, block_ranges: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the adapted weight, and the ranges of its blocks if some were given."""
        adapted = weight
        if self.up is not None and self.down is not None:
            up = _with_reduced_gradient(self.up)
            down = _with_reduced_gradient(self.down)
            with torch.autocast(weight.device.type, enabled=False):
                adapted = torch.addmm(weight.float(), up, down)
        if self.layout is not None and self.log_gain is not None:
            multipliers = _with_reduced_gradient(self.log_gain).exp()
            adapted = self.layout.join(self.layout.split(adapted) * multipliers, weight.shape)
            if block_ranges is not None:
                block_ranges = block_ranges * _local_shard(multipliers.detach())
        return adapted.to(weight.dtype), block_ranges


def _random_start(rank: int, columns: int, device: torch.device) -> Tensor:
    """Return the first values of `down`.

    They are drawn on the CPU, since each kind of device gives other numbers for the same seed.
    """
    if device.type == "meta":  # a model without values must not advance the random state
        return torch.empty(rank, columns, device=device, dtype=torch.float32)
    values = torch.randn(rank, columns, device="cpu", dtype=torch.float32) * rank**-0.5
    return values.to(device)


def _with_reduced_gradient(parameter: Any) -> Tensor:
    """Return the parameter such that, under tensor parallelism, backward sums partial gradients."""
    if is_sharded(parameter):
        return parameter.redistribute(placements=parameter.placements)
    return parameter


def _local_shard(tensor: Any) -> Tensor:
    if is_sharded(tensor):
        return tensor.to_local()
    return tensor
