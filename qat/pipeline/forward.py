"""Calling a model on many batches while each of its blocks is loaded once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from torch import nn

from qat.pipeline.activations import Chain
from qat.storage.stores import FileStore, WeightStore
from qat.structure.stacks import NotAStack
from qat.utils.batches import Batch, Inputs, each_batch
from qat.utils.devices import device_of
from qat.utils.progress import progress

T = TypeVar("T")


def each_output(
    model: nn.Module,
    store: WeightStore,
    batches: Sequence[Batch],
    forward: Callable[[Inputs], T],
) -> Iterator[tuple[Inputs, T]]:
    """Each batch, on the model's device, with `forward(batch)`, which calls `model` once.

    All batches pass one block before the next is loaded. A model that cannot be taken apart so
    runs whole. Use each result before asking for the next.
    """
    chain = None
    if isinstance(store, FileStore):
        with suppress(NotAStack):
            chain = Chain(model, store, batches)
    if chain is None or not chain.returns_hidden_alone:
        with store.running(model):
            yield from ((batch, forward(batch)) for batch in each_batch(batches, device_of(model)))
        return
    for index, block in enumerate(progress(chain.blocks, "Running", leave=False)):
        with store.loaded(block):
            chain.advance(block, chain.calls(index))
    with store.outside_blocks(model):
        device = device_of(model)
        for batch, last in zip(each_batch(batches, device), chain.hidden, strict=True):
            with chain.skipping(last.to(device)):
                output = forward(batch)
            yield batch, output
