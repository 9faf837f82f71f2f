"""A model's activations on some batches, brought from block to block so that one runs at a time."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from qat.conversion.modes import quantized_layers
from qat.layers.experts import QExperts
from qat.storage.stores import WeightStore
from qat.structure.matrices import matrix_of
from qat.structure.stacks import (
    Forward,
    NotAStack,
    head_of,
    hidden_and_rest,
    patched_forwards,
    stack_of,
    stacks,
)
from qat.structure.trace import Stop, capturing_inputs
from qat.utils.batches import Batch, as_dict, call
from qat.utils.devices import device_of
from qat.utils.scratch import Scratch
from qat.utils.tensors import map_tensors

_UNUSED = object()  # stands for what else a block returns; a model that needs it fails on it


class Call(NamedTuple):
    """What a model hands to one of its blocks."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, block: nn.Module) -> "Result":
        """On copies of the containers, so that a block which fills one can run again."""
        device = device_of(block)
        args, kwargs = map_tensors(lambda t: t.to(device), (self.args, self.kwargs))
        # Some models hand their blocks a cache whatever they are told.
        kwargs |= {k: copy.deepcopy(v) for k, v in kwargs.items() if hasattr(v, "get_seq_length")}
        output = block(*args, **kwargs)
        return Result(
            output, [dict(v) if isinstance(v, Mapping) else v for v in _containers(args, kwargs)]
        )


class Result(NamedTuple):
    output: Any
    containers: list[Any]
    """The lists and dicts among the arguments, as the block left them."""

    @property
    def hidden(self) -> Tensor:
        return cast(Tensor, self.output if isinstance(self.output, Tensor) else self.output[0])


class Flow(ABC):
    names: list[str]
    """The blocks, in running order. One that runs several times is named each time."""
    scratch: Scratch

    @abstractmethod
    def calls(self, index: int) -> list[Call]:
        """For each batch. The flow must have passed all earlier blocks."""

    @abstractmethod
    def advance(self, block: nn.Module, calls: Iterable[Call]) -> list[Tensor]:
        """Pass the next block, which is loaded. Returns its hidden states."""

    @abstractmethod
    def last_calls(self, name: str) -> list[Call]:
        """Of a module that runs after the last block, which the flow must have passed. There are
        none if the model cannot run on from there."""

    @abstractmethod
    def fork(self) -> Self:
        """Another flow that starts from here."""


class Chain(Flow):
    """For one stack whose blocks pass nothing but hidden states to each other, as most do. Their
    other arguments are recorded once, and only the latest hidden states are kept."""

    def __init__(
        self,
        model: nn.Module,
        store: WeightStore,
        batches: Sequence[Batch],
        stack: nn.ModuleList | None = None,
    ) -> None:
        self.model, self.store, self.batches = model, store, batches
        self.blocks, self.scratch = stack or stack_of(model), Scratch(store.activation_bytes)
        names = {module: name for name, module in model.named_modules()}
        self.names = [names[block] for block in self.blocks]
        self.hidden: list[Tensor] = []
        self._arguments: list[list[Call]] = [[] for _ in self.blocks]
        self._kept: dict[Tensor, Tensor] = {}  # blocks share a batch's masks and positions
        self._passed: tuple[Tensor, int] | None = None
        self._rest: list[object] | None = None
        recorders = {block: partial(self._record, index) for index, block in enumerate(self.blocks)}
        if len(recorders) < len(self.blocks):
            raise NotAStack("this model runs a block more than once")
        with torch.no_grad(), store.outside_blocks(model):
            device = device_of(model)
            # One true call shows what a block returns; after it, blocks only note their arguments.
            probe = {self.blocks[0]: partial(self._probe, self.blocks[0].forward)}
            try:
                with store.loaded(self.blocks[0]), patched_forwards(probe), suppress(Stop):
                    call(model, as_dict(batches[0], device))
                with patched_forwards(recorders):
                    for batch in batches:
                        with suppress(Stop):
                            call(model, as_dict(batch, device))
                        self._kept.clear()
            except Exception as error:  # a true fault shows again when the model runs whole
                raise NotAStack(f"this model needs more of its blocks: {error}") from error
        if any(len(arguments) != len(batches) for arguments in self._arguments):
            raise NotAStack("this model does not run each of its blocks once")

    @property
    def returns_hidden_alone(self) -> bool:
        return _UNUSED not in (self._rest or ())

    def calls(self, index: int) -> list[Call]:
        pairs = zip(self.hidden, self._arguments[index], strict=True)
        return [Call((hidden, *args), kwargs) for hidden, (args, kwargs) in pairs]

    @torch.no_grad()
    def advance(self, block: nn.Module, calls: Iterable[Call]) -> list[Tensor]:
        self.hidden = [self.scratch.keep(one.run(block).hidden) for one in calls]
        return self.hidden

    @torch.no_grad()
    def last_calls(self, name: str) -> list[Call]:
        model, found = self.model, list[Call]()

        def see(module: nn.Module, x: Tensor) -> bool:
            found.append(Call((self.scratch.keep(x),), {}))
            return True

        if not self.returns_hidden_alone:
            return []
        with self.store.outside_blocks(model):
            device = device_of(model)
            for batch, last in zip(self.batches, self.hidden, strict=True):
                with (
                    self.skipping(last.to(device)),
                    capturing_inputs([model.get_submodule(name)], see),
                ):
                    call(model, as_dict(batch, device))
        return found

    def fork(self) -> Self:
        return copy.copy(self)

    def skipping(self, last: Tensor) -> AbstractContextManager[None]:
        """The model runs without its blocks, and takes `last` for their output."""
        return patched_forwards(
            dict.fromkeys(self.blocks, lambda *_, **__: self._as_returned(last))
        )

    def _probe(self, forward: Forward, *args: Any, **kwargs: Any) -> None:
        device = device_of(self.blocks[0])
        args, kwargs = map_tensors(lambda t: t.to(device), (args, kwargs))
        if not isinstance(output := forward(*args, **kwargs), Tensor):
            self._rest = [
                None if x is None else _UNUSED for x in cast(Sequence[object], output)[1:]
            ]
        raise Stop

    def _record(self, index: int, *args: Any, **kwargs: Any) -> object:
        hidden, args = hidden_and_rest(args, kwargs)
        # `_version` is the only record of a write in place, and inference tensors keep none.
        version = 0 if hidden.is_inference() else hidden._version
        if index == 0:
            self.hidden.append(self.scratch.keep(hidden))
        elif self._passed is None or hidden is not self._passed[0] or version != self._passed[1]:
            raise NotAStack("it changes the hidden states between them")
        if not _is_plain((*args, *kwargs.values()), hidden if index else None):
            raise NotAStack("they pass state to each other")
        self._arguments[index].append(Call(*map_tensors(self._keep, (args, kwargs))))
        if index == len(self.blocks) - 1:
            raise Stop
        if index == 0:  # told apart from the embeddings, which a later block may be given too
            hidden = hidden.clone()
        self._passed = hidden, 0 if hidden.is_inference() else hidden._version
        return self._as_returned(hidden)

    def _keep(self, tensor: Tensor) -> Tensor:
        if tensor not in self._kept:
            self._kept[tensor] = self.scratch.keep(tensor)
        return self._kept[tensor]

    def _as_returned(self, hidden: Tensor) -> object:
        return hidden if self._rest is None else (hidden, *self._rest)


class Replay(Flow):
    """For any model. To reach a block, the model runs from its start, and each earlier block
    repeats what it gave. So all of their results are kept."""

    def __init__(
        self, model: nn.Module, store: WeightStore, batches: Sequence[Batch], names: list[str]
    ) -> None:
        self.model, self.store, self.batches, self.names = model, store, batches, names
        self.scratch = Scratch(store.activation_bytes)
        self._results: list[list[Result]] = []  # by block, then by batch

    @torch.no_grad()
    def calls(self, index: int) -> list[Call]:
        found: list[Call] = []
        passed: list[str] = []

        def visit(name: str, *args: Any, **kwargs: Any) -> object:
            if name != self.names[len(passed)]:
                raise NotAStack("the batches take different ways through this model")
            if len(passed) == index:
                found.append(Call(*map_tensors(self.scratch.keep, (args, kwargs))))
                raise Stop
            result = self._results[len(passed)][len(found)]
            output, containers = map_tensors(lambda t: t.to(device, copy=True), tuple(result))
            for container, contents in zip(_containers(args, kwargs), containers, strict=True):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(contents)
            passed.append(name)
            return output

        visits = {self.model.get_submodule(name): partial(visit, name) for name in self.names}
        with self.store.running(self.model), patched_forwards(visits):
            device = device_of(self.model)
            for batch in self.batches:
                passed.clear()
                with suppress(Stop):
                    call(self.model, as_dict(batch, device))
                    raise NotAStack("the batches take different ways through this model")
        return found

    @torch.no_grad()
    def advance(self, block: nn.Module, calls: Iterable[Call]) -> list[Tensor]:
        results = [Result(*map_tensors(self.scratch.keep, tuple(c.run(block)))) for c in calls]
        self._results.append(results)
        return [result.hidden for result in results]

    def last_calls(self, name: str) -> list[Call]:
        twin = self.fork()
        twin.names = [*self.names, name]
        with suppress(NotAStack):
            return twin.calls(len(self.names))
        return []

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._results = self._results.copy()
        return twin


def flow_through(model: nn.Module, store: WeightStore, batches: Sequence[Batch]) -> Flow:
    """Through the blocks of the converted stacks, and the converted layers outside them. The head
    and the embeddings are no part of it."""
    head = head_of(model)
    layers = {m for m in quantized_layers(model).values() if m is not head}
    layers = {m for m in layers if matrix_of(m) or isinstance(m, QExperts)}
    with suppress(NotAStack):
        if layers <= set(stack_of(model).modules()) and (layers or len(stacks(model)) == 1):
            return Chain(model, store, batches)
    lists = [stack for stack in stacks(model) if not layers or layers & set(stack.modules())]
    blocks = {block for stack in lists for block in stack if any(True for _ in block.parameters())}
    return Replay(model, store, batches, _running_order(model, store, batches[0], blocks | layers))


@torch.no_grad()
def _running_order(
    model: nn.Module, store: WeightStore, batch: Batch, parts: Collection[nn.Module]
) -> list[str]:
    """The calls of `parts` that lie in no other's."""
    names = {module: name for name, module in model.named_modules()}
    order, inside = list[str](), list[nn.Module]()

    def enter(module: nn.Module, args: object) -> None:
        order.extend([] if inside else [names[module]])
        inside.append(module)

    with store.running(model), ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(part.register_forward_pre_hook(enter))
            hooks.enter_context(part.register_forward_hook(lambda *_: inside.remove(inside[-1])))
        call(model, as_dict(batch, device_of(model)))
    return order


def _containers(args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
    return [v for v in (*args, *kwargs.values()) if isinstance(v, list | MutableMapping)]


def _is_plain(value: object, hidden: Tensor | None) -> bool:
    if isinstance(value, tuple):
        return all(_is_plain(part, hidden) for part in value)
    return isinstance(value, Tensor | int | float | str | None) and (
        value is None or value is not hidden
    )
