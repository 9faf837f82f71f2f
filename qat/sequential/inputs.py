"""What a model hands to each of its blocks, recorded so that they can run one at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from qat.storage.stores import WeightStore
from qat.structure.stacks import Forward, NotAStack, hidden_and_rest, stack_of, standing_in
from qat.structure.trace import Stop
from qat.utils.batches import Batch, as_dict, call, each_batch, unpadded_rows
from qat.utils.devices import device_of
from qat.utils.scratch import Scratch
from qat.utils.tensors import map_tensors


class BlockInputs:
    """The first block's hidden states for some batches, and the other arguments of every block."""

    def __init__(self, model: nn.Module, store: WeightStore, batches: Sequence[Batch]) -> None:
        self.blocks, self.scratch = stack_of(model), Scratch(store.activation_bytes)
        self.hidden: list[Tensor] = []
        self._arguments: list[list[tuple[tuple[Any, ...], dict[str, Any]]]] = [
            [] for _ in self.blocks
        ]
        self._kept: dict[Tensor, Tensor] = {}  # blocks share a batch's masks and positions
        self._passed: tuple[Tensor, int] | None = None
        with torch.no_grad(), store.outside_blocks(model):
            device = device_of(model)
            # One true call shows what a block returns; after it, blocks only note their arguments.
            probe = partial(self._probe, self.blocks[0].forward)
            with store.loaded(self.blocks[0]), standing_in({self.blocks[0]: probe}), suppress(Stop):
                call(model, as_dict(batches[0], device))
            recorders = {b: partial(self._record, index) for index, b in enumerate(self.blocks)}
            with standing_in(recorders):
                for batch in batches:
                    with suppress(Stop):
                        call(model, as_dict(batch, device))
                    self._kept.clear()
        if any(len(arguments) != len(batches) for arguments in self._arguments):
            raise NotAStack("this model does not run each of its blocks once")

    @property
    def are_plain(self) -> bool:
        """Whether the blocks can pass nothing but their hidden states to each other."""
        given = (
            value for (args, kwargs), *_ in self._arguments for value in (*args, *kwargs.values())
        )
        return self._returns_hidden_alone and all(map(_is_plain, given))

    def run(self, block: nn.Module, index: int, batch: int, hidden: Tensor) -> Tensor:
        """`block`, called as the model would call its block `index` on this batch."""
        device = device_of(block)
        args, kwargs = map_tensors(lambda t: t.to(device), self._arguments[index][batch])
        output = block(hidden.to(device), *args, **kwargs)
        result: Tensor = output if isinstance(output, Tensor) else output[0]
        return result

    @torch.no_grad()
    def advance(self, block: nn.Module, index: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [self.scratch.keep(self.run(block, index, i, x)) for i, x in enumerate(inputs)]

    def skipping(self, last: Tensor) -> AbstractContextManager[None]:
        """The model runs without its blocks, and takes `last` for their output."""
        return standing_in(dict.fromkeys(self.blocks, lambda *_, **__: self._as_returned(last)))

    def _probe(self, forward: Forward, *args: Any, **kwargs: Any) -> None:
        device = device_of(self.blocks[0])
        args, kwargs = map_tensors(lambda t: t.to(device), (args, kwargs))
        output = cast(Tensor | Sequence[object], forward(*args, **kwargs))
        self._length = None if isinstance(output, Tensor) else len(output)
        self._returns_hidden_alone = self._length is None or all(x is None for x in output[1:])
        raise Stop

    def _record(self, index: int, *args: Any, **kwargs: Any) -> object:
        hidden, args = hidden_and_rest(args, kwargs)
        # `_version` is the only record of a write in place, and inference tensors keep none.
        version = 0 if hidden.is_inference() else hidden._version
        if index == 0:
            self.hidden.append(self.scratch.keep(hidden))
        elif self._passed is None or hidden is not self._passed[0] or version != self._passed[1]:
            raise NotAStack("this model changes the hidden states between its blocks")
        self._passed = hidden, version
        self._arguments[index].append(map_tensors(self._keep, (args, kwargs)))
        if index == len(self.blocks) - 1:
            raise Stop
        return self._as_returned(hidden)

    def _keep(self, tensor: Tensor) -> Tensor:
        if tensor not in self._kept:
            self._kept[tensor] = self.scratch.keep(tensor)
        return self._kept[tensor]

    def _as_returned(self, hidden: Tensor) -> object:
        return hidden if self._length is None else (hidden, *[None] * (self._length - 1))


def even_batches(batches: Iterable[Batch], tokens: int) -> list[Mapping[str, Any]]:
    """The sequences without their padding, in batches of up to about `tokens` tokens."""
    rows = (row for b in each_batch(batches, torch.device("cpu")) for row in unpadded_rows(b))
    if merged := list(_merged(rows, tokens)):
        return merged
    raise ValueError("the batches hold only padding")


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, Tensor | int | float | str | None)


def _merged(rows: Iterable[Mapping[str, Any]], tokens: int) -> Iterator[Mapping[str, Any]]:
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
