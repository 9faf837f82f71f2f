"""The activations of a model whose blocks pass nothing but hidden states to each other."""

import copy
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from qat.conversion.modes import quantized_layers
from qat.layers.experts import QExperts
from qat.pipeline.activations import ActivationCache, BlockCall
from qat.pipeline.placement import Placement
from qat.structure.matrices import matrix_of
from qat.structure.stacks import (
    Forward,
    NotAStack,
    blocks_or_none,
    head_of,
    hidden_and_rest,
    patched_forwards,
    stack_of,
    stacks,
)
from qat.structure.trace import Stop, capturing_inputs
from qat.utils.batches import Batch, as_dict, call
from qat.utils.devices import device_of
from qat.utils.tensors import map_tensors

# Stands for whatever else a block returns. A model that needs that value fails on it.
_UNUSED = object()


class SequentialCache(ActivationCache):
    """The blocks' other arguments are recorded once, and only the latest hidden states are kept.

    Raises:
        NotAStack: The model is not of this kind.
    """

    @torch.no_grad()
    def __init__(
        self,
        model: nn.Module,
        placement: Placement,
        batches: Sequence[Batch],
        stack: nn.ModuleList | None = None,
    ) -> None:
        self._model = model
        self._placement = placement
        self._batches = batches
        self.blocks = list(stack or stack_of(model))
        if len(set(self.blocks)) < len(self.blocks):
            raise NotAStack("this model runs a block more than once")
        names = {module: name for name, module in model.named_modules()}
        self.names = [names[block] for block in self.blocks]
        self.hidden: list[Tensor] = []
        self._arguments: list[list[BlockCall]] = [[] for _ in self.blocks]
        # What a block returns after its hidden states. It is None if that is a bare tensor.
        self._other_outputs: list[object] | None = None
        # While a batch is recorded: the masks and positions that its blocks share, and the hidden
        # states that the last one was given, with their version.
        self._shared_arguments: dict[Tensor, Tensor] = {}
        self._passed: tuple[Tensor, int] | None = None

        with placement.outside_blocks(model, with_head=False):  # Each call ends at a block.
            try:
                self._probe_first_block()
                self._record_arguments()
            except Exception as error:  # A true fault shows again when the model runs whole.
                raise NotAStack(f"this model needs more of its blocks: {error}") from error
        if any(len(arguments) != len(batches) for arguments in self._arguments):
            raise NotAStack("this model does not run each of its blocks once")

    @property
    def returns_hidden_alone(self) -> bool:
        """Whether the model can run on from the last block's hidden states."""
        return _UNUSED not in (self._other_outputs or ())

    def calls(self, index: int) -> list[BlockCall]:
        pairs = zip(self.hidden, self._arguments[index], strict=True)
        return [BlockCall((hidden, *args), kwargs) for hidden, (args, kwargs) in pairs]

    @torch.no_grad()
    def advance(self, block: nn.Module, calls: Iterable[BlockCall]) -> list[Tensor]:
        keep = self._placement.activations.keep
        self.hidden = [keep(block_call.run(block).hidden) for block_call in calls]
        return self.hidden

    @torch.no_grad()
    def calls_after_blocks(self, name: str) -> list[BlockCall]:
        calls: list[BlockCall] = []

        def capture(module: nn.Module, x: Tensor) -> bool:
            calls.append(BlockCall((self._placement.activations.keep(x),), {}))
            return True

        if not self.returns_hidden_alone:
            return calls
        module = self._model.get_submodule(name)
        with self._placement.outside_blocks(self._model):
            device = device_of(self._model)
            for batch, hidden in zip(self._batches, self.hidden, strict=True):
                with self.skipping_blocks(hidden.to(device)), capturing_inputs([module], capture):
                    call(self._model, as_dict(batch, device))
        return calls

    def fork(self) -> Self:
        return copy.copy(self)

    def skipping_blocks(self, hidden: Tensor) -> AbstractContextManager[None]:
        """Have the model run without its blocks, and take `hidden` for their output."""

        def skip(*args: object, **kwargs: object) -> object:
            return self._as_output(hidden)

        return patched_forwards(dict.fromkeys(self.blocks, skip))

    def _probe_first_block(self) -> None:
        """One true call shows what a block returns."""
        first = self.blocks[0]
        batch = as_dict(self._batches[0], device_of(self._model))
        probe = {first: partial(self._probe, first.forward)}
        with self._placement.loaded(first), patched_forwards(probe), suppress(Stop):
            call(self._model, batch)

    def _probe(self, forward: Forward, *args: Any, **kwargs: Any) -> None:
        device = device_of(self.blocks[0])
        args, kwargs = map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
        output = forward(*args, **kwargs)
        if not isinstance(output, Tensor):
            others = cast(Sequence[object], output)[1:]
            self._other_outputs = [None if other is None else _UNUSED for other in others]
        raise Stop

    def _record_arguments(self) -> None:
        """Run the model on each batch, with blocks that only note their arguments."""
        device = device_of(self._model)
        recorders = {block: partial(self._record, index) for index, block in enumerate(self.blocks)}
        with patched_forwards(recorders):
            for batch in self._batches:
                with suppress(Stop):
                    call(self._model, as_dict(batch, device))
                self._shared_arguments.clear()

    def _record(self, index: int, *args: Any, **kwargs: Any) -> object:
        hidden, args = hidden_and_rest(args, kwargs)
        others = (*args, *kwargs.values())
        if index == 0:
            self.hidden.append(self._placement.activations.keep(hidden))
        elif not self._was_passed_on(hidden):
            raise NotAStack("it changes the hidden states between them")
        elif _contains(others, hidden):
            raise NotAStack("they pass state to each other")
        if not _is_plain(others):
            raise NotAStack("they pass state to each other")
        self._arguments[index].append(BlockCall(*map_tensors(self._keep_once, (args, kwargs))))
        if index == len(self.blocks) - 1:
            raise Stop
        if index == 0:  # Told apart from the embeddings, which a later block may be given too.
            hidden = hidden.clone()
        self._passed = hidden, _version_of(hidden)
        return self._as_output(hidden)

    def _was_passed_on(self, hidden: Tensor) -> bool:
        if self._passed is None:
            return False
        tensor, version = self._passed
        return hidden is tensor and _version_of(hidden) == version

    def _keep_once(self, tensor: Tensor) -> Tensor:
        if tensor not in self._shared_arguments:
            self._shared_arguments[tensor] = self._placement.activations.keep(tensor)
        return self._shared_arguments[tensor]

    def _as_output(self, hidden: Tensor) -> object:
        if self._other_outputs is None:
            return hidden
        return (hidden, *self._other_outputs)


def block_layers(model: nn.Module) -> set[nn.Module]:
    """Return the converted layers that a stage treats in turn: all but the head and embeddings."""
    head = head_of(model)
    layers = (layer for layer in quantized_layers(model).values() if layer is not head)
    return {layer for layer in layers if matrix_of(layer) or isinstance(layer, QExperts)}


def is_one_stack(model: nn.Module) -> bool:
    """Return whether a stage would treat the blocks of the model's main stack, and no others."""
    blocks = blocks_or_none(model)
    layers = block_layers(model)
    if not layers:
        return len(stacks(model)) == 1
    return layers <= {module for block in blocks for module in block.modules()}


def _version_of(tensor: Tensor) -> int:
    """`_version` is the only record of a write in place, and inference tensors keep none."""
    if tensor.is_inference():
        return 0
    return tensor._version


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(_is_plain(part) for part in value)
    return isinstance(value, Tensor | int | float | str | None)


def _contains(value: object, tensor: Tensor) -> bool:
    if isinstance(value, tuple):
        return any(_contains(part, tensor) for part in value)
    return value is tensor
