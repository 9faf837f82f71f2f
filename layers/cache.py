"""Reuse of quantized operands: a weight across calls, and an input across sibling layers."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from qat.layers.core import Operand, Remade

# Fused optimizers write to parameters without raising their version, so steps are counted too.
# A layer never meets its optimizer, which leaves only this hook on all of them. It is public, and
# only counts. `_version` is the only record of other in-place writes.
_optimizer_steps = 0


def _count_step(*_: object) -> None:
    global _optimizer_steps
    _optimizer_steps += 1


register_optimizer_step_post_hook(_count_step)


def _stamp(tensors: Sequence[Tensor]) -> list[tuple[int, int, int]]:
    """Tells tensors and their states apart, as long as they and their memory are held."""
    return [(id(t), t.data_ptr(), t._version) for t in tensors]


class WeightCache:
    """Quantized weights, valid until one of the tensors that they came from may have changed."""

    def __init__(self) -> None:
        self._entries: dict[int | None, tuple[object, list[Tensor], Operand]] = {}

    def get(
        self,
        slot: int | None,
        weight: Tensor,
        others: Sequence[Tensor],
        dtype: torch.dtype,
        make: Callable[[], Operand],
    ) -> Operand:
        """The result depends on `weight`, which may be a new view at each call, and on `others`."""
        try:
            place = weight.data_ptr(), weight.shape, weight.stride(), weight.dtype
            key = (_optimizer_steps, dtype, place, weight._version, _stamp(others))
        except RuntimeError:  # inference tensors do not record writes
            return make()
        if slot not in self._entries or self._entries[slot][0] != key:
            self._entries.pop(slot, None)
            with torch.inference_mode(False), torch.no_grad():
                held = [*others, *(t.detach() for t in (weight, *others))]
                self._entries[slot] = key, held, make()
        return self._entries[slot][2]

    def clear(self) -> None:
        self._entries.clear()

    def __reduce__(self) -> tuple[type["WeightCache"], tuple[()]]:
        return WeightCache, ()


class SharedInput:
    """Lets `readers` layers that are called with one tensor quantize it once."""

    def __init__(self, readers: int) -> None:
        self.readers = readers
        self._waiting = 0
        self._entry: tuple[Tensor, Hashable, Tensor | None, Operand] | None = None
        self._compared: dict[Hashable, tuple[bool, Tensor, Tensor]] = {}

    def get(
        self, x: Tensor, how: Hashable, frozen: Tensor | None, make: Callable[[], Operand]
    ) -> Operand:
        """`make()`, unless a sibling has just made it from `x` in the same way and range."""
        key = (how, torch.is_grad_enabled(), None if x.is_inference() else x._version)
        entry = self._entry
        if entry and entry[0] is x and entry[1] == key and self._equal(entry[2], frozen):
            self._waiting -= 1
        else:
            made = make()._replace(remade=Remade()) if torch.is_grad_enabled() else make()
            entry, self._waiting = (x, key, frozen, made), self.readers - 1
        self._entry = entry if self._waiting else None
        return entry[3]

    def _equal(self, a: Tensor | None, b: Tensor | None) -> bool:
        if a is None or b is None or a.is_inference() or b.is_inference():
            return a is b
        key = tuple(_stamp((a, b)))  # remembered, since a comparison waits for the device
        if key not in self._compared:
            if len(self._compared) > self.readers:
                self._compared.clear()
            self._compared[key] = torch.equal(a, b), a, b
        return self._compared[key][0]

    def __reduce__(self) -> tuple[type["SharedInput"], tuple[int]]:
        return SharedInput, (self.readers,)
