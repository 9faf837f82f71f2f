"""`BlockStep`: one loaded block with its activations, as a block-wise stage gets it."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from qat.conversion.modes import in_float
from qat.layers.base import is_bare
from qat.pipeline.activations import ActivationCache, BlockCall
from qat.pipeline.placement import Placement
from qat.pipeline.sequential_cache import SequentialCache
from qat.structure.edits import Edits
from qat.structure.matrices import Group
from qat.structure.stacks import patched_forwards
from qat.structure.trace import trace
from qat.utils.devices import device_of
from qat.utils.processes import Processes
from qat.utils.tensors import map_tensors


@dataclass
class BlockStep:
    """A writable block, and this process's share of the batches."""

    name: str
    block: nn.Module
    placement: Placement
    float_cache: ActivationCache
    float_inputs: list[BlockCall]
    quantized_inputs: list[BlockCall]
    """What the blocks before this one give, now that they are treated."""
    has_own_batches: bool
    """False in a process that runs another's batch, only to keep in step."""
    float_outputs: list[Tensor] = field(default_factory=list)
    """The teacher's, if there is one. Otherwise `run_float` fills it."""
    edits: Edits = field(default_factory=list)
    """A stage that lists its changes here has them stored in place of the changed weights."""
    exit_stack: ExitStack = field(default_factory=ExitStack)
    """It is closed once the block's outputs have been computed."""
    batch_index: int | None = None
    """The place of `each_quantized` among the batches."""

    @property
    def processes(self) -> Processes:
        return self.placement.processes

    def run(self, inputs: BlockCall) -> Tensor:
        """Return the block's hidden states for one batch."""
        return inputs.run(self.block).hidden

    def run_float(self) -> None:
        """Compute the float outputs, with the quantizers off. Call it once, before any change."""
        with in_float(self.block):
            self.float_outputs = self.float_cache.advance(self.block, self.float_inputs)

    def each_quantized(self) -> Iterator[BlockCall]:
        """Yield the quantized inputs. On these, a part whose outputs are cached runs only once."""
        for index, inputs in enumerate(self.quantized_inputs):
            self.batch_index = index
            yield inputs
        self.batch_index = None

    def cache_outputs(self, part: nn.Module, last: nn.Module, inputs: dict[int, Tensor]) -> None:
        """Promise that neither `part`, which runs once a call, nor what precedes it will change.

        Args:
            part: A child of the block, such as its attention.
            last: The layer of that part that runs last.
            inputs: That layer's input, by batch.
        """
        # Elsewhere a part may write to its arguments, and its hooks may expect it to run.
        if isinstance(self.float_cache, SequentialCache) and is_bare(part):
            cached = _CachedPart(self, part, last, inputs)
            self.exit_stack.enter_context(patched_forwards({part: cached}))

    def groups(self) -> list[Group]:
        """Return the matrices that share an input, in the order in which the block runs them."""
        return trace(self.block, partial(self.run, self.float_inputs[0]))

    def keep(self, activation: Tensor) -> Tensor:
        """Return an activation that is needed later, at a place that has room for it."""
        return self.placement.activations.keep(activation)

    def sum(self, statistic: Tensor) -> Tensor:
        """Sum a statistic in place, over the batches of all processes."""
        if not self.has_own_batches:
            statistic.zero_()
        return self.processes.sum(statistic)


class _CachedPart:
    """The forward of a part that is final. If the part turns out to return just what its last
    layer gives, only that layer runs on the other batches."""

    def __init__(
        self, step: BlockStep, part: nn.Module, last: nn.Module, inputs: dict[int, Tensor]
    ) -> None:
        self._step = step
        self._part = part
        self._forward = part.forward
        self._last = last
        self._inputs = inputs
        self._outputs: dict[int, object] = {}
        self._returns_last = False
        # The Nones that follow the hidden states, if the part returns a tuple.
        self._trailing: tuple[None, ...] | None = None

    def __call__(self, *args: object, **kwargs: object) -> object:
        batch = self._step.batch_index
        if batch is None:
            return self._forward(*args, **kwargs)
        if batch not in self._outputs:
            self._outputs[batch] = map_tensors(self._step.keep, self._compute(batch, args, kwargs))
        device = device_of(self._part)
        return map_tensors(lambda tensor: tensor.to(device, copy=True), self._outputs[batch])

    def _compute(self, batch: int, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        if self._returns_last and batch in self._inputs:
            hidden = self._last(self._inputs.pop(batch).to(device_of(self._part)))
            if self._trailing is None:
                return hidden
            return (hidden, *self._trailing)
        last_outputs: list[Tensor] = []
        with self._last.register_forward_hook(lambda _, __, y: last_outputs.append(y.clone())):
            output = self._forward(*args, **kwargs)
        if last_outputs and self._part is not self._last:
            self._compare(output, last_outputs[0])
        return output

    def _compare(self, output: object, last_output: Tensor) -> None:
        hidden = output
        trailing = None
        if type(output) is tuple:
            hidden = output[0]
            trailing = output[1:]
        if not isinstance(hidden, Tensor) or any(other is not None for other in trailing or ()):
            return
        if torch.equal(hidden, last_output) and hidden.any():
            self._returns_last = True
            self._trailing = trailing
