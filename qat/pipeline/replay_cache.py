"""The activations of any model, whatever its blocks pass to each other."""

import copy
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from qat.pipeline.activations import ActivationCache, BlockCall, BlockResult, containers_among
from qat.pipeline.placement import Placement
from qat.pipeline.sequential_cache import block_layers
from qat.structure.stacks import NotAStack, patched_forwards, stacks
from qat.structure.trace import Stop
from qat.utils.batches import Batch, as_dict, call
from qat.utils.devices import device_of
from qat.utils.tensors import map_tensors

_DIVERGING = "the batches take different ways through this model"


class ReplayCache(ActivationCache):
    """To reach a block, the model runs from its start, and each earlier block repeats what it gave.

    So the results of all blocks are kept.
    """

    def __init__(
        self, model: nn.Module, placement: Placement, batches: Sequence[Batch], names: list[str]
    ) -> None:
        self._model = model
        self._placement = placement
        self._batches = batches
        self.names = names
        self._results: list[list[BlockResult]] = []  # By block, and then by batch.

    @torch.no_grad()
    def calls(self, index: int) -> list[BlockCall]:
        calls: list[BlockCall] = []
        passed: list[str] = []

        def visit(name: str, *args: Any, **kwargs: Any) -> object:
            if name != self.names[len(passed)]:
                raise NotAStack(_DIVERGING)
            if len(passed) == index:
                keep = self._placement.activations.keep
                calls.append(BlockCall(*map_tensors(keep, (args, kwargs))))
                raise Stop
            result = self._results[len(passed)][len(calls)]
            passed.append(name)
            return _repeat(result, containers_among(args, kwargs), device)

        visits = {self._model.get_submodule(name): partial(visit, name) for name in self.names}
        with self._placement.visiting(self._model), patched_forwards(visits):
            device = device_of(self._model)
            for batch in self._batches:
                passed.clear()
                with suppress(Stop):
                    call(self._model, as_dict(batch, device))
                    raise NotAStack(_DIVERGING)
        return calls

    @torch.no_grad()
    def advance(self, block: nn.Module, calls: Iterable[BlockCall]) -> list[Tensor]:
        keep = self._placement.activations.keep
        results = [BlockResult(*map_tensors(keep, tuple(each.run(block)))) for each in calls]
        self._results.append(results)
        return [result.hidden for result in results]

    def calls_after_blocks(self, name: str) -> list[BlockCall]:
        longer = self.fork()
        longer.names = [*self.names, name]
        try:
            return longer.calls(len(self.names))
        except NotAStack:
            return []

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._results = self._results.copy()
        return twin


def blocks_in_running_order(model: nn.Module, placement: Placement, batch: Batch) -> list[str]:
    """Return the names of the converted stacks' blocks, and of converted layers outside those."""
    layers = block_layers(model)
    parts = set(layers)
    for stack in stacks(model):
        if not layers or not layers.isdisjoint(stack.modules()):
            parts.update(block for block in stack if list(block.parameters()))
    return _outermost_calls(model, placement, batch, parts)


@torch.no_grad()
def _outermost_calls(
    model: nn.Module, placement: Placement, batch: Batch, parts: Collection[nn.Module]
) -> list[str]:
    names = {module: name for name, module in model.named_modules()}
    order: list[str] = []
    running: list[nn.Module] = []

    def enter(module: nn.Module, args: object) -> None:
        if not running:
            order.append(names[module])
        running.append(module)

    def leave(module: nn.Module, args: object, output: object) -> None:
        running.pop()

    with placement.whole(model), ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(part.register_forward_pre_hook(enter))
            hooks.enter_context(part.register_forward_hook(leave))
        call(model, as_dict(batch, device_of(model)))
    return order


def _repeat(result: BlockResult, containers: Sequence[Any], device: torch.device) -> object:
    """Fill a call's containers as the block did, and return a copy of its output."""
    output, contents = map_tensors(lambda tensor: tensor.to(device, copy=True), tuple(result))
    for container, content in zip(containers, contents, strict=True):
        container.clear()
        if isinstance(container, list):
            container.extend(content)
        else:
            container.update(content)
    return output
