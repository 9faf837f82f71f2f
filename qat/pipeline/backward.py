"""Backward passes on many batches, which share each load of a block where the model is streamed."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qat.pipeline.activations import BlockCall
from qat.pipeline.placement import Placement
from qat.pipeline.sequential_cache import SequentialCache
from qat.structure.stacks import NotAStack, hidden_and_rest
from qat.utils.batches import Batch, Inputs, as_dict
from qat.utils.devices import device_of
from qat.utils.progress import progress

# The batches of one round keep the input of every block, in up to this many bytes.
_ROUND_BYTES = 2**32

Loss = Callable[[int, Inputs], Tensor]
"""It is given a batch's index and the batch, calls the model once, and returns the loss."""


def backpropagate(
    model: nn.Module, placement: Placement, batches: Sequence[Batch], loss: Loss, label: str
) -> None:
    """Backpropagate each batch's loss, for the sake of hooks on the model's activations.

    A layer may run several times on a batch, but only once with gradients enabled, and hooks must
    ignore the other calls. Each layer gets the batches in their order. No parameter may require a
    gradient.

    Args:
        model: The model that `loss` calls.
        placement: Where the model is. If it is not held there, it runs a block at a time.
        batches: The model's inputs.
        loss: It is called once for each batch.
        label: That of the progress bar.
    """
    if not placement.holds(model):
        with placement.outside_blocks(model):
            cache = _cache_if_separable(model, placement, batches)
            if cache is not None:
                backward = _BlockwiseBackward(model, placement, batches, loss, cache)
                for indices in progress(list(_rounds(cache)), label):
                    backward.run(indices)
                return
    with placement.whole(model):
        for index, batch in enumerate(progress(batches, label)):
            loss(index, as_dict(batch, device_of(model))).backward()


def _cache_if_separable(
    model: nn.Module, placement: Placement, batches: Sequence[Batch]
) -> SequentialCache | None:
    """Return the model's activations before its first block, if it can run a block at a time."""
    try:
        cache = SequentialCache(model, placement, batches)
    except NotAStack:
        return None
    # A layer that two blocks share would get the batches in another order.
    parameters = [parameter for block in cache.blocks for parameter in block.parameters()]
    if len(set(parameters)) < len(parameters) or not cache.returns_hidden_alone:
        return None
    return cache


def _rounds(cache: SequentialCache) -> Iterator[range]:
    """Yield the indices of the batches that pass each block together."""
    count = len(cache.hidden)
    batch_bytes = max(hidden.nbytes for hidden in cache.hidden) * (len(cache.blocks) + 1)
    at_once = max(_ROUND_BYTES // batch_bytes, 1)
    for start in range(0, count, at_once):
        yield range(start, min(start + at_once, count))


class _BlockwiseBackward:
    """Gradient checkpointing in which several batches share each of the two loads of a block.

    All that lies outside the blocks must be loaded. A layer before the blocks gets only the
    gradient that flows through the first block's hidden states.
    """

    def __init__(
        self,
        model: nn.Module,
        placement: Placement,
        batches: Sequence[Batch],
        loss: Loss,
        cache: SequentialCache,
    ) -> None:
        self._model = model
        self._placement = placement
        self._batches = batches
        self._loss = loss
        self._cache = cache
        self._blocks = cache.blocks
        self._keep = placement.activations.keep
        # The cache is never advanced. It supplies the first block's inputs, and the arguments that
        # each block takes beside its hidden states.
        self._calls = [cache.calls(depth) for depth in range(len(cache.blocks))]

    def run(self, indices: range) -> None:
        """Backpropagate the batches with these indices."""
        hidden_states = self._forward_through_blocks(indices)
        embedded: dict[int, Tensor] = {}
        grads: dict[int, Tensor] = {}
        for index, last_hidden in hidden_states.pop().items():
            first_hidden, grads[index] = self._backward_through_head(index, last_hidden)
            if first_hidden.requires_grad:
                embedded[index] = first_hidden
        for depth in reversed(range(len(self._blocks))):
            self._backward_through_block(depth, hidden_states.pop(), grads)
        for index, first_hidden in embedded.items():
            first_hidden.backward(grads[index].to(first_hidden.device))

    @torch.no_grad()
    def _forward_through_blocks(self, indices: range) -> list[dict[int, Tensor]]:
        """Return the hidden states before each block and after the last one, by batch."""
        hidden_states = [{index: self._cache.hidden[index] for index in indices}]
        for depth, block in enumerate(self._blocks):
            outputs = {}
            with self._placement.loaded(block, then=self._block_at(depth + 1)):
                for index, hidden in hidden_states[-1].items():
                    outputs[index] = self._keep(self._run_block(depth, index, hidden))
            hidden_states.append(outputs)
        return hidden_states

    def _backward_through_head(self, index: int, last_hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Run the model without its blocks, and backpropagate the loss down to the last one.

        Returns:
            The first block's input, with the graph that leads to it, and the gradient of
            `last_hidden`.
        """
        device = device_of(self._model)
        last_hidden = last_hidden.to(device).detach().requires_grad_()
        first_inputs: list[Tensor] = []

        def capture(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            hidden, _ = hidden_and_rest(args, dict(kwargs))
            first_inputs.append(hidden)

        with (
            # The clone is no leaf, so the model may change it in place.
            self._cache.skipping_blocks(last_hidden.clone()),
            self._blocks[0].register_forward_pre_hook(capture, with_kwargs=True),
        ):
            loss = self._loss(index, as_dict(self._batches[index], device))
        (grad,) = torch.autograd.grad(loss, last_hidden)
        return first_inputs[0], self._keep(grad)

    def _backward_through_block(
        self, depth: int, inputs: dict[int, Tensor], grads: dict[int, Tensor]
    ) -> None:
        """Run a block again, and replace the gradients of its outputs by those of its `inputs`."""
        block = self._blocks[depth]
        with self._placement.loaded(block, then=self._block_at(depth - 1)):
            device = device_of(block)
            for index, hidden in inputs.items():
                hidden = hidden.to(device).detach().requires_grad_()
                self._run_block(depth, index, hidden).backward(grads[index].to(device))
                assert hidden.grad is not None
                grads[index] = self._keep(hidden.grad)

    def _run_block(self, depth: int, index: int, hidden: Tensor) -> Tensor:
        args, kwargs = self._calls[depth][index]
        return BlockCall((hidden, *args[1:]), kwargs).run(self._blocks[depth]).hidden

    def _block_at(self, depth: int) -> nn.Module | None:
        if 0 <= depth < len(self._blocks):
            return self._blocks[depth]
        return None
