"""Caches of quantized operands: of a weight across calls, and of an input across sibling layers."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from qat.layers.core import Operand, RequantizedInput

# Fused optimizers write to parameters without raising their `_version`, which records all other
# in-place writes, so steps are counted too. A layer never meets its optimizer, which leaves only
# this hook on all of them. It is public, and only counts.
_optimizer_steps = 0


def _count_step(*_: object) -> None:
    global _optimizer_steps
    _optimizer_steps += 1


register_optimizer_step_post_hook(_count_step)


def _fingerprint(tensors: Sequence[Tensor]) -> list[tuple[int, int, int]]:
    """Return a key that changes when one of the tensors is replaced or written to.

    Ids and addresses are reused, so the key is valid only while the tensors and their memory live.
    """
    return [(id(tensor), tensor.data_ptr(), tensor._version) for tensor in tensors]


class _CachedWeight(NamedTuple):
    key: object
    kept_alive: list[Tensor]  # so that no other tensor takes an id or an address in the key
    operand: Operand


class WeightCache:
    """Holds quantized weights until one of the tensors that they came from may have changed."""

    def __init__(self) -> None:
        self._entries: dict[int | None, _CachedWeight] = {}

    def get(
        self,
        slot: int | None,
        weight: Tensor,
        dependencies: Sequence[Tensor],
        dtype: torch.dtype,
        quantize: Callable[[], Operand],
    ) -> Operand:
        """Return the operand in `slot`, and call `quantize` for a new one if it is stale.

        The operand depends on `weight`, which may be a new view at each call, and on the tensors
        in `dependencies`.
        """
        try:
            view = (weight.data_ptr(), weight.shape, weight.stride(), weight.dtype)
            key = (_optimizer_steps, dtype, view, weight._version, _fingerprint(dependencies))
        except RuntimeError:  # inference tensors do not record writes
            return quantize()
        if slot not in self._entries or self._entries[slot].key != key:
            self._entries.pop(slot, None)  # frees the stale weight before the new one is made
            with torch.inference_mode(False), torch.no_grad():
                # A detached alias keeps the memory even if the tensor's `.data` is replaced.
                aliases = [tensor.detach() for tensor in (weight, *dependencies)]
                self._entries[slot] = _CachedWeight(key, [*dependencies, *aliases], quantize())
        return self._entries[slot].operand

    def clear(self) -> None:
        self._entries.clear()

    def __reduce__(self) -> tuple[type["WeightCache"], tuple[()]]:
        """A copy or a pickle of the cache is empty."""
        return WeightCache, ()


class _CachedInput(NamedTuple):
    x: Tensor
    key: Hashable
    frozen_amax: Tensor | None
    operand: Operand


class SharedInput:
    """Lets `readers` layers that are called with the same tensor quantize it only once.

    The result is dropped as soon as the last of them has taken it.
    """

    def __init__(self, readers: int) -> None:
        self.readers = readers
        self._readers_left = 0
        self._entry: _CachedInput | None = None
        # For a pair of amax tensors: whether they are equal, and the two, to keep the key valid.
        self._comparisons: dict[Hashable, tuple[bool, Tensor, Tensor]] = {}

    def get(
        self,
        x: Tensor,
        treatment: Hashable,
        frozen_amax: Tensor | None,
        quantize: Callable[[], Operand],
    ) -> Operand:
        """Return `quantize()`, or a sibling's result for the same `x`, treatment and amax."""
        version = None
        if not x.is_inference():  # inference tensors do not record writes
            version = x._version
        key = (treatment, torch.is_grad_enabled(), version)

        entry = self._entry
        if (
            entry is not None
            and entry.x is x
            and entry.key == key
            and self._same_amax(entry.frozen_amax, frozen_amax)
        ):
            self._readers_left -= 1
        else:
            operand = quantize()
            if torch.is_grad_enabled():
                operand = operand._replace(requantized=RequantizedInput())
            entry = _CachedInput(x, key, frozen_amax, operand)
            self._readers_left = self.readers - 1

        self._entry = entry
        if not self._readers_left:
            self._entry = None
        return entry.operand

    def _same_amax(self, a: Tensor | None, b: Tensor | None) -> bool:
        """Compare two amax tensors, and remember the answer, which waits for the device."""
        if a is None or b is None or a.is_inference() or b.is_inference():
            return a is b
        key = tuple(_fingerprint((a, b)))
        if key not in self._comparisons:
            if len(self._comparisons) > self.readers:
                self._comparisons.clear()
            self._comparisons[key] = (torch.equal(a, b), a, b)
        return self._comparisons[key][0]

    def __reduce__(self) -> tuple[type["SharedInput"], tuple[int]]:
        """A copy or a pickle of the cache is empty."""
        return SharedInput, (self.readers,)
