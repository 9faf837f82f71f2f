"""Modules whose state is the ranges behind frozen scales."""

from collections.abc import Callable
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from qat.qtypes import QType
from qat.qtypes.ops import tensor_range


class Observer(nn.Module):
    """Holds fp32 buffers that exist only once they are calibrated.

    Until then the state dict is that of the float model, and a strict load works in either
    direction: it creates the buffers that it is given and drops those that it is not.
    """

    RANGES: ClassVar[tuple[str, ...]]

    def __init__(self) -> None:
        super().__init__()
        for name in self.RANGES:
            self.register_buffer(name, None)
        # During calibration: the largest range met for each buffer.
        self.observed: dict[str, Tensor] | None = None

    def activation_range(self, name: str, x: Tensor, qtype: QType | None) -> Tensor | None:
        """The frozen range called `name`, or else that of `x`, if `qtype` has a tensor scale."""
        if qtype is None or not qtype.format.has_tensor_scale:
            return None
        frozen = self._buffers[name]
        if self.observed is None:
            return tensor_range(x, qtype) if frozen is None else frozen
        found = tensor_range(x, qtype)
        self.observed[name] = torch.maximum(self.observed.get(name, found), found)
        return found

    def adopt_ranges(
        self, state: dict[str, Tensor], prefix: str, like: Tensor, whole: bool
    ) -> None:
        """Make room for the ranges in `state`. Missing ones go if `state` is a `whole` layer's."""
        for name in self.RANGES:
            if (given := state.get(prefix + name)) is not None:
                device = given.device if like.is_meta else like.device
                setattr(self, name, torch.empty_like(given, device=device, dtype=torch.float32))
            elif whole:
                setattr(self, name, None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `.to(torch.bfloat16)` moves the ranges but must not round them.
        before = {name: getattr(self, name) for name in self.RANGES}
        super()._apply(fn, recurse)
        for name, kept in before.items():
            if kept is not None and getattr(self, name).dtype != kept.dtype:
                setattr(self, name, kept.to(getattr(self, name).device))
        return self


def load_ranges(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A `load_state_dict` pre-hook for a module that has `Observer` children."""
    name, like = next(module.named_parameters())
    for child_name, child in module.named_children():
        if isinstance(child, Observer):
            child.adopt_ranges(state, f"{prefix}{child_name}.", like, prefix + name in state)
