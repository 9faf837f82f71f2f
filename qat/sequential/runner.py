"""`Method`, and the runner that applies one to a model block by block."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from qat.conversion.modes import check_prepared, evaluating, in_float, quantizers
from qat.sequential.inputs import BlockInputs, even_batches
from qat.storage.stores import WeightStore
from qat.structure.matrices import Group
from qat.structure.sizes import Cost, Sizes
from qat.structure.stacks import stack_of
from qat.structure.trace import trace
from qat.utils.batches import Batch
from qat.utils.processes import ALONE, Processes
from qat.utils.progress import progress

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

    def check(self, model: nn.Module) -> None:
        """Raise before any work: `NotApplicable` to have a run skip this stage."""
        check_prepared(model)

    @abstractmethod
    def apply(self, step: "BlockStep") -> None:
        """Change `step.block` in place. Gradients are off."""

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

    index: int
    block: nn.Module
    inputs: BlockInputs
    float_inputs: list[Tensor]
    quantized_inputs: list[Tensor]
    """What the blocks before this one give now that they are treated."""
    processes: Processes
    counts: bool
    """False in a process that has no batch of its own, and runs another's to keep in step."""
    float_outputs: list[Tensor] = field(default_factory=list)
    """The teacher's if there is one. Else `run_float` fills it."""

    def run(self, batch: int, hidden: Tensor) -> Tensor:
        return self.inputs.run(self.block, self.index, batch, hidden)

    def run_float(self) -> None:
        """Find the float outputs, with the quantizers off. Call it before any rounding."""
        with in_float(self.block):
            self.float_outputs = self.inputs.advance(self.block, self.index, self.float_inputs)

    def groups(self) -> list[Group]:
        hidden = self.float_inputs[0]
        return trace(self.block, partial(self.run, 0, hidden), hidden.shape[:-1].numel())

    def keep(self, activation: Tensor) -> Tensor:
        """For activations that are needed later. Past a budget they go to disk."""
        return self.inputs.scratch.keep(activation)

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
    if teacher is not None and len(stack_of(teacher)) != len(stack_of(model)):
        raise ValueError("the teacher must be the float original of this model")
    everything = even_batches(batches, method.batch_tokens)
    share = everything[processes.rank :: processes.size]
    ours = share or everything[:1]
    with evaluating(model), evaluating(teacher or model):
        with in_float(model) if method.keeps_function else nullcontext():
            inputs = BlockInputs(model, store, ours)
        exact = inputs.hidden if teacher is None else BlockInputs(teacher, store, ours).hidden
        rounded, inputs.hidden = [] if method.keeps_function else inputs.hidden, []
        done, saved = store.resume(list(inputs.blocks))
        if done:
            logger.info("Going on after block %d.", done)
            exact, rounded = (
                [inputs.scratch.keep(saved[f"{kind}.{n}"].clone()) for n in range(len(hidden))]
                for kind, hidden in (("float", exact), ("quantized", rounded))
            )
        left = range(done, len(inputs.blocks))
        for index in progress(left, method.name, initial=done, total=left.stop):
            block = inputs.blocks[index]
            step = BlockStep(index, block, inputs, exact, rounded, processes, bool(share))
            if teacher is not None:
                with store.loaded(original := stack_of(teacher)[index]):
                    step.float_outputs = inputs.advance(original, index, exact)
            histories = {quantizer: quantizer.history for quantizer in quantizers(block)}
            with store.loaded(block):
                method.apply(step)
                if not step.float_outputs:
                    step.run_float()
                exact, rounded = step.float_outputs, inputs.advance(block, index, rounded)
                outputs = {f"float.{n}": x for n, x in enumerate(exact)}
                store.commit(
                    index, block, outputs | {f"quantized.{n}": x for n, x in enumerate(rounded)}
                )
            for quantizer, history in histories.items():
                quantizer.cache.clear()
                quantizer.history = history
    for quantizer in quantizers(inputs.blocks):
        quantizer.history += (method.name,)
    method.finish(model)
