"""Running a model one block at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qat.structure.stacks import NotAStack, stack_of
from qat.utils.batches import Batch, call, each_batch, unpadded_rows
from qat.utils.devices import device_of

_TOKENS_AT_ONCE = 2048


class _Stop(Exception):
    """Ends a forward pass that has yielded what was wanted."""


class Stream:
    """The first block's inputs for some text, and the other arguments of every block."""

    def __init__(self, model: nn.Module, batches: Iterable[Batch], tokens: int = _TOKENS_AT_ONCE):
        self.blocks = stack_of(model)
        self.inputs: list[Tensor] = []
        self._arguments: list[list[tuple[Any, Any]]] = [[] for _ in self.blocks]
        rows = (row for b in each_batch(batches, device_of(model)) for row in unpadded_rows(b))
        merged = list(_merge_rows(rows, tokens))
        if not merged:
            raise ValueError("the batches hold only padding")

        # One true pass shows what a block returns; after it, blocks only note their arguments.
        shapes: list[Any] = []
        with torch.no_grad(), ExitStack() as hooks:
            hooks.enter_context(self.blocks[0].register_forward_hook(partial(_note_output, shapes)))
            with suppress(_Stop):
                call(model, merged[0])
        patched = {b: vars(b)["forward"] for b in self.blocks if "forward" in vars(b)}
        try:
            for index, block in enumerate(self.blocks):
                vars(block)["forward"] = partial(self._record, index, shapes[0])
            for batch in merged:
                with torch.no_grad(), suppress(_Stop):
                    call(model, batch)
        finally:
            for block in self.blocks:
                vars(block).pop("forward", None)
            for block, forward in patched.items():
                vars(block)["forward"] = forward
        if any(len(arguments) != len(merged) for arguments in self._arguments):
            raise NotAStack("this model does not run each of its blocks once")

    def run(self, block: nn.Module, index: int, batch: int, hidden: Tensor) -> Tensor:
        """`block`, called as the model would call its block `index` on this batch."""
        device = device_of(block)
        args, kwargs = tree_map_only(Tensor, lambda t: t.to(device), self._arguments[index][batch])
        output = block(hidden.to(device), *args, **kwargs)
        result: Tensor = output if isinstance(output, Tensor) else output[0]
        return result

    @torch.no_grad()
    def advance(self, block: nn.Module, index: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [self.run(block, index, i, x).to(x.device) for i, x in enumerate(inputs)]

    def _record(self, index: int, shape: int | None, *args: Any, **kwargs: Any) -> Any:
        hidden, args = (args[0], args[1:]) if args else (kwargs.pop("hidden_states"), args)
        if index == 0:
            self.inputs.append(hidden)
        elif hidden is not self.inputs[-1]:
            raise NotAStack("this model changes the hidden states between its blocks")
        self._arguments[index].append((args, kwargs))
        if index == len(self.blocks) - 1:
            raise _Stop
        return hidden if shape is None else (hidden, *[None] * (shape - 1))


@contextmanager
def watching(
    modules: Iterable[nn.Module], see: Callable[[nn.Module, Tensor], Any]
) -> Iterator[None]:
    """Shows `see` the input of each of `modules`. If it returns True, the pass ends there."""

    def hook(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if see(module, args[0]) is True:
            raise _Stop

    with ExitStack() as hooks, suppress(_Stop):
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(hook))
        yield


@contextmanager
def on_device(block: nn.Module, device: torch.device | str | None) -> Iterator[None]:
    """Afterwards the weights are copied back to where they were, which may be a mapped file."""
    home, places = device_of(block), {p: p.data for p in block.parameters()}
    try:
        block.to(device or home)
        yield
    finally:
        for parameter, place in places.items():
            if parameter.device != home:
                parameter.data = place.copy_(parameter.data)
        block.to(home)


def _note_output(shapes: list[Any], block: nn.Module, args: Any, output: Any) -> None:
    shapes.append(None if isinstance(output, Tensor) else len(output))
    raise _Stop


def _merge_rows(rows: Iterable[Mapping[str, Any]], tokens: int) -> Iterator[Mapping[str, Any]]:
    """Neighbouring rows of one length, stacked up to about `tokens` tokens."""
    pending: list[Mapping[str, Any]] = []

    def shapes(row: Mapping[str, Any]) -> Any:
        return [(key, getattr(value, "shape", None)) for key, value in row.items()]

    def stacked() -> Mapping[str, Any]:
        return {
            key: torch.cat([row[key] for row in pending]) if isinstance(value, Tensor) else value
            for key, value in pending[0].items()
        }

    for row in rows:
        size = row["input_ids"].numel() if "input_ids" in row else tokens
        if pending and (shapes(row) != shapes(pending[0]) or (len(pending) + 1) * size > tokens):
            yield stacked()
            pending = []
        pending.append(row)
    if pending:
        yield stacked()
