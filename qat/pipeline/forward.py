"""Calling a model on many batches while each of its blocks is loaded once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from torch import nn

from qat.pipeline.placement import Placement
from qat.pipeline.sequential_cache import SequentialCache
from qat.structure.stacks import NotAStack
from qat.utils.batches import Batch, Inputs, each_batch
from qat.utils.devices import device_of
from qat.utils.progress import progress

T = TypeVar("T")


class ForwardPass:
    """All batches pass one block before the next is loaded.

    A pass may be advanced by hand, so that it shares each upload with other work on the same
    blocks. A model that cannot be taken apart so runs whole, in `outputs`.
    """

    def __init__(self, model: nn.Module, placement: Placement, batches: Sequence[Batch]) -> None:
        self._model = model
        self._placement = placement
        self._batches = batches
        self._cache: SequentialCache | None = None
        self._passed = 0
        if placement.loads_blocks:
            with suppress(NotAStack):
                cache = SequentialCache(model, placement, batches)
                if cache.returns_hidden_alone:
                    self._cache = cache

    @property
    def remaining_blocks(self) -> list[nn.Module]:
        if self._cache is None:
            return []
        return self._cache.blocks[self._passed :]

    def advance(self, then: nn.Module | None = None) -> None:
        """Pass the next block, if one remains. `then` is sent meanwhile, or else its successor."""
        if self._cache is None or not self.remaining_blocks:
            return
        block, *later = self.remaining_blocks
        if then is None and later:
            then = later[0]
        with self._placement.loaded(block, then=then):
            self._cache.advance(block, self._cache.calls(self._passed))
        self._passed += 1

    def outputs(self, forward: Callable[[Inputs], T]) -> Iterator[tuple[Inputs, T]]:
        """Yield each batch, on the model's device, with `forward(batch)`, which calls the model.

        Use each result before asking for the next.
        """
        model = self._model
        if self._cache is None:
            with self._placement.whole(model):
                for batch in each_batch(self._batches, device_of(model)):
                    yield batch, forward(batch)
            return
        advance_together([self])
        with self._placement.outside_blocks(model):
            device = device_of(model)
            batches = each_batch(self._batches, device)
            for batch, hidden in zip(batches, self._cache.hidden, strict=True):
                with self._cache.skipping_blocks(hidden.to(device)):
                    output = forward(batch)
                yield batch, output


def advance_together(passes: Sequence[ForwardPass]) -> None:
    """Take passes through their blocks in turns, so that models on one checkpoint share uploads."""
    turns: list[ForwardPass] = []
    blocks: list[nn.Module | None] = []
    for depth in range(max(len(forward_pass.remaining_blocks) for forward_pass in passes)):
        for forward_pass in passes:
            if depth < len(forward_pass.remaining_blocks):
                turns.append(forward_pass)
                blocks.append(forward_pass.remaining_blocks[depth])
    blocks.append(None)
    # Loading a block drops what was sent ahead for any other, so each turn names the very next.
    for index, forward_pass in enumerate(progress(turns, "Running", leave=False)):
        forward_pass.advance(then=blocks[index + 1])
