"""What trains in place of a weight: a gain for each block's scale, and a low-rank update."""

from typing import Any

import torch
from torch import Tensor, nn

from qat.qtypes import QType
from qat.qtypes.blocks import layout_of
from qat.qtypes.sharding import is_sharded


class Adapter(nn.Module):
    """Turns W into (W + B A) * gain, which is then quantized as a whole.

    A gain multiplies a block's values and its range alike, so it learns the scale and leaves the
    codes alone. Since the quantizer sees only the sum, merging changes no bit. W may be held here,
    as a child called `compact`, in less room than the layer's own parameter would take.
    """

    def __init__(self, weight: Tensor, qtype: QType | None, rank: int) -> None:
        super().__init__()
        self.layout = self.log_gain = self.down = self.up = None
        like: dict[str, Any] = {"device": weight.device, "dtype": torch.float32}
        if qtype is not None and not qtype.format.elementwise:
            self.layout = layout_of(weight.shape, qtype.format, -1)
            self.log_gain = nn.Parameter(torch.zeros(*self.layout.counts, 1, **like))
        if rank:
            rows, columns = weight.shape
            self.down = nn.Parameter(torch.randn(rank, columns, **like) * rank**-0.5)
            self.up = nn.Parameter(torch.zeros(rows, rank, **like))

    def has_learned(self) -> bool:
        return any(p is not None and bool(p.any()) for p in (self.log_gain, self.up))

    def forward(self, weight: Tensor, ranges: Tensor | None) -> tuple[Tensor, Tensor | None]:
        adapted = weight
        if self.up is not None and self.down is not None:
            with torch.autocast(weight.device.type, enabled=False):
                adapted = torch.addmm(weight.float(), _whole(self.up), _whole(self.down))
        if self.layout is not None and self.log_gain is not None:
            gain = _whole(self.log_gain).exp()
            adapted = self.layout.join(self.layout.split(adapted) * gain, weight.shape)
            gain = gain.detach().to_local() if is_sharded(gain) else gain.detach()  # type: ignore[attr-defined]
            ranges = None if ranges is None else ranges * gain
        return adapted.to(weight.dtype), ranges


def _whole(parameter: Any) -> Tensor:
    """Under tensor parallelism, this makes backward join the parts of the gradient."""
    return (
        parameter.redistribute(placements=parameter.placements)
        if is_sharded(parameter)
        else parameter
    )
