"""Backward passes on many batches, which share each load of a block where the model is streamed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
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
from qat.utils.tensors import map_tensors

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


class _BlockInputs:
    """What the model hands its blocks on one batch, with the graph that leads there.

    Attributes:
        hidden: The first block's hidden states, if they need a gradient.
        arguments: A block's other arguments, if any of those needs a gradient, as Gemma 3n's inputs
            for each layer do. There a leaf takes the place of each such tensor.
    """

    def __init__(self, first_block: nn.Module) -> None:
        self._first_block = first_block
        self.hidden: Tensor | None = None
        self.arguments: dict[nn.Module, BlockCall] = {}
        self._leaves: dict[Tensor, Tensor] = {}

    def capture(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Note a block's call. This is a forward pre-hook."""
        kwargs = dict(kwargs)
        hidden, args = hidden_and_rest(args, kwargs)
        if block is self._first_block and hidden.requires_grad:
            self.hidden = hidden
        arguments = BlockCall(*map_tensors(self._leaf_for, (args, kwargs)))
        if self._leaves:
            self.arguments[block] = arguments

    def backward(self, hidden_grad: Tensor) -> None:
        """Backpropagate all that the blocks have sent back, in one pass."""
        outputs = []
        grads = []
        if self.hidden is not None:
            outputs.append(self.hidden)
            grads.append(hidden_grad.to(self.hidden.device))
        for tensor, leaf in self._leaves.items():
            if leaf.grad is not None:
                outputs.append(tensor)
                grads.append(leaf.grad)
        if outputs:
            torch.autograd.backward(outputs, grads)

    def _leaf_for(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        if tensor not in self._leaves:
            self._leaves[tensor] = tensor.detach().requires_grad_()
        return self._leaves[tensor]


class _BlockwiseBackward:
    """Gradient checkpointing in which several batches share each of the two loads of a block.

    All that lies outside the blocks must be loaded. A layer before the blocks gets only the
    gradient that flows through their arguments, and none that goes around them.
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
        block_inputs = {index: _BlockInputs(self._blocks[0]) for index in indices}
        grads: dict[int, Tensor] = {}
        for index, last_hidden in hidden_states.pop().items():
            grads[index] = self._backward_through_head(index, last_hidden, block_inputs[index])
        for depth in reversed(range(len(self._blocks))):
            self._backward_through_block(depth, hidden_states.pop(), block_inputs, grads)
        for index in indices:
            block_inputs[index].backward(grads[index])

    @torch.no_grad()
    def _forward_through_blocks(self, indices: range) -> list[dict[int, Tensor]]:
        """Return the hidden states before each block and after the last one, by batch."""
        hidden_states = [{index: self._cache.hidden[index] for index in indices}]
        for depth, block in enumerate(self._blocks):
            outputs = {}
            with self._placement.loaded(block, then=self._block_at(depth + 1)):
                for index, hidden in hidden_states[-1].items():
                    outputs[index] = self._keep(_run(block, hidden, self._arguments(depth, index)))
            hidden_states.append(outputs)
        return hidden_states

    def _backward_through_head(
        self, index: int, last_hidden: Tensor, block_inputs: _BlockInputs
    ) -> Tensor:
        """Run the model without its blocks, and return the loss's gradient at `last_hidden`.

        This fills `block_inputs`.
        """
        device = device_of(self._model)
        last_hidden = last_hidden.to(device).detach().requires_grad_()
        # The clone is no leaf, so the model may change it in place.
        with self._cache.skipping_blocks(last_hidden.clone()), ExitStack() as hooks:
            for block in self._blocks:
                hook = block.register_forward_pre_hook(block_inputs.capture, with_kwargs=True)
                hooks.enter_context(hook)
            loss = self._loss(index, as_dict(self._batches[index], device))
        (grad,) = torch.autograd.grad(loss, last_hidden)
        return self._keep(grad)

    def _backward_through_block(
        self,
        depth: int,
        hidden_states: dict[int, Tensor],
        block_inputs: dict[int, _BlockInputs],
        grads: dict[int, Tensor],
    ) -> None:
        """Run a block again, and replace the gradients of its outputs by those of its inputs."""
        block = self._blocks[depth]
        with self._placement.loaded(block, then=self._block_at(depth - 1)):
            device = device_of(block)
            for index, hidden in hidden_states.items():
                hidden = hidden.to(device).detach().requires_grad_()
                arguments = block_inputs[index].arguments.get(block, self._arguments(depth, index))
                _run(block, hidden, arguments).backward(grads[index].to(device))
                assert hidden.grad is not None
                grads[index] = self._keep(hidden.grad)

    def _arguments(self, depth: int, index: int) -> BlockCall:
        """Return what a block takes on one batch, beside its hidden states."""
        args, kwargs = self._calls[depth][index]
        return BlockCall(args[1:], kwargs)

    def _block_at(self, depth: int) -> nn.Module | None:
        if 0 <= depth < len(self._blocks):
            return self._blocks[depth]
        return None


def _run(block: nn.Module, hidden: Tensor, arguments: BlockCall) -> Tensor:
    return BlockCall((hidden, *arguments.args), arguments.kwargs).run(block).hidden
