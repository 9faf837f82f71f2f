"""Calling a model on many batches while each of its blocks is loaded once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from torch import nn

from qat.sequential.inputs import BlockInputs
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
    inputs = None
    if isinstance(store, FileStore):
        with suppress(NotAStack):
            inputs = BlockInputs(model, store, batches)
    if inputs is None or not inputs.are_plain:
        with store.running(model):
            yield from ((batch, forward(batch)) for batch in each_batch(batches, device_of(model)))
        return
    hidden, inputs.hidden = inputs.hidden, []
    for index, block in enumerate(progress(inputs.blocks, "Running", leave=False)):
        with store.loaded(block):
            hidden = inputs.advance(block, index, hidden)
    with store.outside_blocks(model):
        device = device_of(model)
        for batch, last in zip(each_batch(batches, device), hidden, strict=True):
            with inputs.skipping(last.to(device)):
                output = forward(batch)
            yield batch, output
