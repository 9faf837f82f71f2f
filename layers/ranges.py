"""Observers record ranges during calibration, and hold the frozen ones as their state.

A range is what a format's rule turns into a scale: for most formats, the amax of a tensor or of a
block. Keeping ranges, not scales, means that a frozen or learned scale is always representable.
"""

from collections.abc import Callable
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from qat.qtypes import QType
from qat.qtypes.ops import tensor_range


class Observer(nn.Module):
    """A module whose fp32 buffers, named in `RANGES`, exist only once they are calibrated.

    Until then the state dict is that of the float model, and a strict load works in either
    direction: it creates the buffers that it is given and drops those that it is not.
    """

    RANGES: ClassVar[tuple[str, ...]]

    def __init__(self) -> None:
        super().__init__()
        for name in self.RANGES:
            self.register_buffer(name, None)
        # During calibration, this holds the largest range seen so far for each buffer.
        self.observed: dict[str, Tensor] | None = None

    def activation_range(self, name: str, x: Tensor, qtype: QType | None) -> Tensor | None:
        """Return the amax for the tensor scale of `x`, or None if `qtype` has no such scale.

        That is the buffer `name` once it is frozen, and otherwise the amax of `x` itself.
        """
        if qtype is None or not qtype.format.has_tensor_scale:
            return None
        frozen: Tensor | None = getattr(self, name)
        if frozen is not None and self.observed is None:
            return frozen
        amax = tensor_range(x, qtype)
        if self.observed is not None:
            self.observed[name] = torch.maximum(self.observed.get(name, amax), amax)
        return amax

    def prepare_to_load(
        self, state: dict[str, Tensor], prefix: str, weight: Tensor, replaces_weight: bool
    ) -> None:
        """Create a buffer beside `weight` for each range in `state`, for the load to fill.

        If the load `replaces_weight`, the ranges that `state` lacks are dropped.
        """
        for name in self.RANGES:
            incoming = state.get(prefix + name)
            if incoming is not None:
                device = weight.device
                if weight.is_meta:
                    device = incoming.device
                setattr(self, name, torch.empty_like(incoming, device=device, dtype=torch.float32))
            elif replaces_weight:
                setattr(self, name, None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # A call such as `.to("cuda", torch.bfloat16)` moves the ranges, but must not round them.
        originals = {name: getattr(self, name) for name in self.RANGES}
        super()._apply(fn, recurse)
        for name, original in originals.items():
            converted = getattr(self, name)
            if original is not None and converted.dtype != original.dtype:
                setattr(self, name, original.to(converted.device))
        return self


def load_ranges(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Ready the `Observer` children of `module` for `state`, as a `load_state_dict` pre-hook."""
    weight_name, weight = next(module.named_parameters())
    replaces_weight = prefix + weight_name in state
    for child_name, child in module.named_children():
        if isinstance(child, Observer):
            child.prepare_to_load(state, f"{prefix}{child_name}.", weight, replaces_weight)
