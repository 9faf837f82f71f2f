"""`Method`, and the runner that applies one to a model block by block."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from qat.conversion.modes import check_prepared, evaluating, in_float, quantizers
from qat.layers.base import is_bare
from qat.pipeline.activations import Call, Chain, Flow, Replay, flow_through
from qat.storage.stores import WeightStore, modules_named
from qat.structure.families import find
from qat.structure.matrices import Group
from qat.structure.sizes import Cost, Sizes
from qat.structure.stacks import head_of, patched_forwards
from qat.structure.trace import trace
from qat.utils.batches import Batch, even_batches
from qat.utils.devices import device_of
from qat.utils.processes import ALONE, Processes
from qat.utils.progress import progress
from qat.utils.tensors import map_tensors

logger = logging.getLogger(__name__)


class Method(ABC):
    """A way to treat one block. A subclass is a dataclass, and a run fills its fields from the
    settings of the same names."""

    name: ClassVar[str]
    spoils: ClassVar[tuple[str, ...]] = ()
    """The methods whose work this one would undo. Applying it after them is an error."""
    keeps_function: ClassVar[bool] = False
    """Whether the float model's outputs stay the same. Such a method gets no quantized inputs,
    little text is enough for it, and a run judges it together with the next."""
    needs_teacher: ClassVar[bool] = False
    """Whether the float outputs come from the original model, not from the block as it is."""
    batch_tokens: ClassVar[int] = 2048
    notes: Mapping[str, int] = MappingProxyType({})
    """Counts for the run's report."""

    def check(self, model: nn.Module) -> None:
        """Raise before any work: `NotApplicable` to have a run skip this stage."""
        check_prepared(model)

    def begin(  # noqa: B027
        self, model: nn.Module, store: WeightStore, batches: Sequence[Batch], processes: Processes
    ) -> None:
        """Called before any block has changed, with the batches of all processes."""

    @abstractmethod
    def apply(self, step: "BlockStep") -> None:
        """Change `step.block` in place. Gradients are off."""

    def ends(self, model: nn.Module) -> list[str]:
        """The names of modules, such as the head, that get one turn after the last block."""
        return []

    def apply_to_ends(self, model: nn.Module, step: "BlockStep") -> None:  # noqa: B027
        """As `apply`, with all of `ends` for the block. The inputs are the head's, if it is one."""

    def cost(self, sizes: Sizes, tokens: int) -> Cost:
        """For one block, beyond its weights and the activations that are kept."""
        running = 8 * sizes.features * min(tokens, self.batch_tokens)
        return Cost(running + 8 * sizes.matrix, 4 * sizes.block * tokens)

    def finish(self, model: nn.Module) -> None:  # noqa: B027
        """Called after the last block."""


class NotApplicable(ValueError):
    """The method cannot treat a model of this kind."""


@dataclass
class BlockStep:
    """One loaded block, and this process's share of the batches."""

    name: str
    block: nn.Module
    float_flow: Flow
    float_inputs: list[Call]
    quantized_inputs: list[Call]
    """What the blocks before this one give now that they are treated."""
    processes: Processes
    counts: bool
    """False in a process that has no batch of its own, and runs another's to keep in step."""
    float_outputs: list[Tensor] = field(default_factory=list)
    """The teacher's if there is one. Else `run_float` fills it."""

    _batch: int | None = None
    _settled: ExitStack = field(default_factory=ExitStack)

    def each_quantized(self) -> Iterator[Call]:
        """The quantized inputs, on which settled parts run only once."""
        for self._batch, given in enumerate(self.quantized_inputs):  # noqa: B020
            yield given
        self._batch = None

    def settle(self, part: nn.Module, last: nn.Module, inputs: dict[int, Tensor]) -> None:
        """Promise that neither `part`, which runs once a call, nor what precedes it will change.

        `inputs` are those of its layer `last`, by batch. If the part turns out to return just what
        that layer gives, only the layer runs on the other batches.
        """
        forward, outputs, rest = part.forward, dict[int, object](), list[tuple[None, ...] | None]()

        def run_once(batch: int, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
            if rest and batch in inputs:
                y = last(inputs.pop(batch).to(device_of(part)))
                return y if rest[0] is None else (y, *rest[0])
            own: list[Tensor] = []
            with last.register_forward_hook(lambda _, __, y: own.append(y.clone())):
                output = forward(*args, **kwargs)
            first, *others = output if type(output) is tuple else (output,)
            alone = own and isinstance(first, Tensor) and all(other is None for other in others)
            if alone and part is not last and torch.equal(first, own[0]) and first.any():
                rest.append(tuple(others) if type(output) is tuple else None)
            return output

        def remembering(*args: object, **kwargs: object) -> object:
            if self._batch is None:
                return forward(*args, **kwargs)
            if self._batch not in outputs:
                outputs[self._batch] = map_tensors(self.keep, run_once(self._batch, args, kwargs))
            return map_tensors(lambda t: t.to(device_of(part), copy=True), outputs[self._batch])

        # Elsewhere a part may write to its arguments, and its hooks may expect it to run.
        if isinstance(self.float_flow, Chain) and is_bare(part):
            self._settled.enter_context(patched_forwards({part: remembering}))

    def run(self, inputs: Call) -> Tensor:
        return inputs.run(self.block).hidden

    def run_float(self) -> None:
        """Find the float outputs, with the quantizers off. Call it once, before any rounding."""
        with in_float(self.block):
            self.float_outputs = self.float_flow.advance(self.block, self.float_inputs)

    def groups(self) -> list[Group]:
        return trace(self.block, partial(self.run, self.float_inputs[0]))

    def keep(self, activation: Tensor) -> Tensor:
        """For activations that are needed later. Past a budget they go to disk."""
        return self.float_flow.scratch.keep(activation)

    def sum(self, statistic: Tensor) -> Tensor:
        """In place, over the batches of all processes."""
        return self.processes.sum(statistic if self.counts else statistic.zero_())


def check_order(model: nn.Module, method: Method) -> None:
    done = {name for quantizer in quantizers(model) for name in quantizer.history}
    if any(quantizer.block_ranges is not None for quantizer in quantizers(model)):
        done.add("initialise")  # a state dict holds the searched scales, but no history
    if spoiled := [name for name in method.spoils if name in done]:
        raise ValueError(
            f"{method.name} must come before {spoiled[0]}, whose work it would undo; start again "
            "from the float model"
        )


@torch.no_grad()
def run_sequential(
    model: nn.Module,
    store: WeightStore,
    batches: Iterable[Batch],
    method: Method,
    teacher: nn.Module | None = None,
    processes: Processes = ALONE,
) -> None:
    """Load each block, apply `method`, commit it and let it go. Goes on after earlier commits."""
    method.check(model)
    check_order(model, method)
    teacher = teacher if method.needs_teacher else None
    everything = even_batches(batches, method.batch_tokens)
    share = everything[processes.rank :: processes.size]
    ours = share or everything[:1]
    method.begin(model, store, everything, processes)
    with evaluating(model), evaluating(teacher or model):
        with in_float(model) if method.keeps_function else nullcontext():
            exact = flow_through(model, store, ours)
        flows = {} if method.keeps_function else {"quantized": exact.fork()}
        flows["float"] = exact = exact if teacher is None else _beside(exact, teacher, store, ours)
        rounded, left = (
            flows.get("quantized"),
            range(_resume(model, store, flows), len(exact.names)),
        )
        for index in progress(left, method.name, initial=left.start, total=left.stop):
            name, block = exact.names[index], model.get_submodule(exact.names[index])
            inputs = exact.calls(index), rounded.calls(index) if rounded else []
            step = BlockStep(name, block, exact, *inputs, processes, bool(share))
            if teacher is not None:
                with store.loaded(original := teacher.get_submodule(name)):
                    step.float_outputs = exact.advance(original, step.float_inputs)
            histories = {quantizer: quantizer.history for quantizer in quantizers(block)}
            with store.loaded(block), step._settled:
                if name not in exact.names[:index]:
                    method.apply(step)
                if not step.float_outputs:
                    step.run_float()
                if rounded:
                    rounded.advance(block, step.each_quantized())
                store.commit(index, name, block, _hidden_states(flows))
            for quantizer, history in histories.items():
                quantizer.cache.clear()
                quantizer.history = history
            del step, inputs
        if (ends := " ".join(method.ends(model))) and left.start <= left.stop:
            head = next((n for n, m in model.named_modules() if m is head_of(model)), None)
            sides = (exact, rounded or exact)
            first, second = (f.last_calls(head) if head in ends.split() else [] for f in sides)
            block = modules_named(model, ends)
            with store.loaded(block):
                step = BlockStep(ends, block, exact, first, second, processes, bool(share))
                method.apply_to_ends(model, step)
                store.commit(left.stop, ends, block, _hidden_states(flows))
    for quantizer in {q for name in exact.names for q in quantizers(model.get_submodule(name))}:
        quantizer.history += (method.name,)
    method.finish(model)


def _beside(flow: Flow, teacher: nn.Module, store: WeightStore, batches: Sequence[Batch]) -> Flow:
    """The same way through the teacher."""
    if any(find(teacher, name) is None for name in flow.names):
        raise ValueError("the teacher must be the float original of this model")
    if not isinstance(flow, Chain):
        return Replay(teacher, store, batches, flow.names)
    stack = cast(nn.ModuleList, teacher.get_submodule(flow.names[0].rpartition(".")[0]))
    if len(stack) != len(flow.names):
        raise ValueError("the teacher must be the float original of this model")
    return Chain(teacher, store, batches, stack)


def _resume(model: nn.Module, store: WeightStore, flows: Mapping[str, Flow]) -> int:
    """The number of blocks that are done. Only a chain can go on from its hidden states."""
    chains = {kind: flow for kind, flow in flows.items() if isinstance(flow, Chain)}
    done, saved = store.resume(model) if len(chains) == len(flows) else (0, {})
    if done:
        logger.info("Going on after block %d.", done)
        for kind, chain in chains.items():
            hidden = (saved[f"{kind}.{n}"].clone() for n in range(len(chain.hidden)))
            chain.hidden = [chain.scratch.keep(x) for x in hidden]
    return done


def _hidden_states(flows: Mapping[str, Flow]) -> dict[str, Tensor]:
    chains = ((kind, flow) for kind, flow in flows.items() if isinstance(flow, Chain))
    return {f"{kind}.{n}": x for kind, chain in chains for n, x in enumerate(chain.hidden)}
