"""`BlockwiseStage`: a stage that treats one block at a time, and the runner behind it."""

import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import ClassVar, cast

import torch
from torch import nn

from qat.conversion.modes import check_prepared, evaluating, in_float, quantizers
from qat.pipeline.activations import ActivationCache, BlockCall
from qat.pipeline.block_step import BlockStep
from qat.pipeline.placement import InPlace, Placement
from qat.pipeline.replay_cache import ReplayCache, blocks_in_running_order
from qat.pipeline.sequential_cache import SequentialCache, is_one_stack
from qat.pipeline.stage import (
    NO_CHECKPOINTS,
    BlockCheckpoints,
    Calibration,
    CalibrationData,
    Stage,
    StageLog,
)
from qat.storage.codes import move_onto_grid
from qat.structure.families import find
from qat.structure.sizes import Cost, Sizes
from qat.structure.stacks import NotAStack, head_of, shared_parameters
from qat.utils.batches import Batch, even_batches
from qat.utils.devices import calibration_autocast
from qat.utils.progress import progress

logger = logging.getLogger(__name__)

_WRONG_TEACHER = "the teacher must be the float original of this model"


@dataclass(frozen=True)
class StageOptions:
    """What the block-wise stages are told. Those without a note are the flags of the same names."""

    fisher_tokens: int = 0
    smoothing: float | None = None
    rotation: int = 0
    share_scales: bool = True
    reconstruct_steps: int = 32
    trainable: str = "all"
    mixed_precision: str | None = None
    """None leaves autocast as the caller has it."""
    teacher: nn.Module | None = None
    """The float original of the model."""
    calibrates_inputs: bool = False
    """Whether a stage that drops the frozen scales of inputs freezes them again."""
    keeps_block_outputs: bool = True
    """Whether each block must go on giving the teacher's outputs, as `reconstruct` needs."""
    has_successor: bool = False
    """Whether another block-wise stage follows."""
    then_trains: bool = False
    """Whether training follows. If nothing does, only the codes of the weights are kept."""


class BlockwiseStage(Stage):
    """A way to treat one block. The runner brings its activations, and saves and resumes it."""

    must_precede: ClassVar[tuple[str, ...]] = ()
    """The stages whose work this one would undo. Running it after them is an error."""
    keeps_function: ClassVar[bool] = False
    """Whether the float model's outputs stay the same. Such a stage gets no quantized inputs, reads
    only the small calibration set, and starts again if it was interrupted."""
    needs_teacher: ClassVar[bool] = False
    """Whether the float outputs come from the original model, not from the block as it is."""
    batch_tokens: ClassVar[int] = 2048

    def __init__(self, options: StageOptions) -> None:
        self.options = options
        self.counts: Counter[str] = Counter()
        """For the run's report."""
        # Such a stage changes no output by itself, and pays off through the rounding that follows.
        self.validated_with_next = self.keeps_function and options.has_successor

    def run(
        self,
        model: nn.Module,
        data: CalibrationData,
        placement: Placement,
        checkpoints: BlockCheckpoints = NO_CHECKPOINTS,
    ) -> StageLog:
        self.check(model)
        _check_order(model, self)
        batches = data.calibration
        if self.keeps_function:
            batches = data.small_calibration
        with torch.no_grad():
            _Runner(self, model, placement, batches, checkpoints).run()
        return StageLog(dict(self.counts))

    def run_in_place(
        self, model: nn.Module, batches: Iterable[Batch], device: torch.device | str | None = None
    ) -> None:
        """Run on a model that its owner holds in memory, as the public functions do."""
        batches = even_batches(batches, self.batch_tokens)
        self.run(model, Calibration(batches, batches), InPlace(device))

    def check(self, model: nn.Module) -> None:
        """Raise before any work. `NotApplicable` has a run skip this stage."""
        check_prepared(model)

    def begin(self, model: nn.Module, placement: Placement, batches: Sequence[Batch]) -> None:
        """Called before any block has changed, with the batches of all processes."""

    @abstractmethod
    def apply(self, step: BlockStep) -> None:
        """Change `step.block` in place. Gradients are off."""

    def skip(self, block: nn.Module) -> None:
        """Called in place of `apply` for a block that an earlier attempt has treated."""

    def after_block(self) -> None:
        """Called once a block is final, while it is still loaded."""

    def outer_modules(self, model: nn.Module) -> list[str]:
        """Return the names of modules, such as the head, that get one turn after the last block."""
        return []

    def apply_to_outer(self, model: nn.Module, step: BlockStep) -> None:
        """Change all of `outer_modules`. The step has the head's inputs, if that is among them."""

    def finish(self, model: nn.Module) -> None:
        """Called after the last block."""

    def cost(self, sizes: Sizes, tokens: int) -> Cost:
        """Return what one block takes, beyond its weights and the activations that are kept."""
        running = 8 * sizes.features * min(tokens, self.batch_tokens)
        return Cost(running + 8 * sizes.matrix, 4 * sizes.block * tokens)


class _Runner:
    """Loads each block, applies a stage to it, commits it and lets it go."""

    def __init__(
        self,
        stage: BlockwiseStage,
        model: nn.Module,
        placement: Placement,
        batches: Sequence[Batch],
        checkpoints: BlockCheckpoints,
    ) -> None:
        self._stage = stage
        self._model = model
        self._placement = placement
        self._checkpoints = checkpoints
        self._teacher = None
        if stage.needs_teacher:
            self._teacher = stage.options.teacher
        self._shared = shared_parameters(model)
        self._all_batches = even_batches(batches, stage.batch_tokens)
        processes = placement.processes
        self._own_batches = self._all_batches[processes.rank :: processes.size]

    def run(self) -> None:
        stage = self._stage
        model = self._model
        if stage.keeps_function:
            self._checkpoints.discard_blocks()
        stored = self._checkpoints.stored_blocks()
        if stored:
            logger.info("Going on after block %d.", stored)
        with evaluating(model), evaluating(self._teacher or model):
            with self._autocast():
                stage.begin(model, self._placement, self._all_batches)
                self._start_caches()
            names = self._float_cache.names
            for index in progress(range(len(names)), stage.name):
                if index < stored:
                    self._replay_block(index)
                else:
                    self._treat_block(index)
            outer = stage.outer_modules(model)
            if outer and stored > len(names):
                self._checkpoints.restore_block(len(names), outer)
            elif outer:
                self._treat_outer(outer)
            treated = nn.ModuleList(model.get_submodule(name) for name in names)
            for quantizer in set(quantizers(treated)):
                quantizer.history += (stage.name,)
            stage.finish(model)

    def _autocast(self) -> AbstractContextManager[object]:
        device = self._placement.device_for(self._model)
        return calibration_autocast(device, self._stage.options.mixed_precision)

    def _start_caches(self) -> None:
        batches = self._own_batches or self._all_batches[:1]
        self._quantized_cache: ActivationCache | None = None
        if self._stage.keeps_function:
            with in_float(self._model):
                self._float_cache = _cache_for(self._model, self._placement, batches)
        else:
            self._float_cache = _cache_for(self._model, self._placement, batches)
            self._quantized_cache = self._float_cache.fork()
        if self._teacher is not None:
            self._float_cache = _cache_like(
                self._float_cache, self._teacher, self._placement, batches
            )

    def _treat_block(self, index: int) -> None:
        names = self._float_cache.names
        with self._autocast():
            step = self._step_for(index)
        block = step.block
        histories = {quantizer: quantizer.history for quantizer in quantizers(block)}
        with self._placement.loaded(block, then=self._following(index), writable=True):
            with self._autocast(), step.exit_stack:
                if step.name not in names[:index]:
                    self._stage.apply(step)
                    self._agree_on(block)
                if not step.float_outputs:
                    step.run_float()
                if self._quantized_cache is not None:
                    self._quantized_cache.advance(block, step.each_quantized())
            self._stage.after_block()
            self._commit(step)
        for quantizer, history in histories.items():
            quantizer.cache.clear()
            quantizer.history = history  # Loading a state dict clears it.
        self._checkpoints.block_finished([step.name])

    def _replay_block(self, index: int) -> None:
        """Compute the outputs of a finished block again, which is why they need not be stored."""
        with self._autocast():
            step = self._step_for(index)
            if not step.float_outputs:
                with self._placement.loaded(step.block):
                    step.run_float()
            self._checkpoints.restore_block(index, [step.name])
            self._stage.skip(step.block)
            if self._quantized_cache is not None:
                with self._placement.loaded(step.block, then=self._following(index)):
                    self._quantized_cache.advance(step.block, step.quantized_inputs)

    def _step_for(self, index: int) -> BlockStep:
        """Return a block's step with its inputs, and with the teacher's outputs if there is one."""
        name = self._float_cache.names[index]
        quantized_inputs = []
        if self._quantized_cache is not None:
            quantized_inputs = self._quantized_cache.calls(index)
        block = self._model.get_submodule(name)
        step = self._step(name, block, self._float_cache.calls(index), quantized_inputs)
        if self._teacher is not None:
            original = self._teacher.get_submodule(name)
            with self._placement.loaded(original, then=block):
                step.float_outputs = self._float_cache.advance(original, step.float_inputs)
        return step

    def _treat_outer(self, names: Sequence[str]) -> None:
        modules = nn.ModuleList(self._model.get_submodule(name) for name in names)
        float_inputs: list[BlockCall] = []
        quantized_inputs: list[BlockCall] = []
        with self._autocast():
            for name, module in zip(names, modules, strict=True):
                if module is head_of(self._model):
                    quantized_cache = self._quantized_cache or self._float_cache
                    float_inputs = self._float_cache.calls_after_blocks(name)
                    quantized_inputs = quantized_cache.calls_after_blocks(name)
        step = self._step(" and ".join(names), modules, float_inputs, quantized_inputs)
        with self._placement.loaded(modules, writable=True):
            with self._autocast():
                self._stage.apply_to_outer(self._model, step)
            self._agree_on(modules)
            self._commit(step)
        self._checkpoints.block_finished(names)

    def _step(
        self,
        name: str,
        block: nn.Module,
        float_inputs: list[BlockCall],
        quantized_inputs: list[BlockCall],
    ) -> BlockStep:
        return BlockStep(
            name=name,
            block=block,
            placement=self._placement,
            float_cache=self._float_cache,
            float_inputs=float_inputs,
            quantized_inputs=quantized_inputs,
            has_own_batches=bool(self._own_batches),
        )

    def _following(self, index: int) -> nn.Module | None:
        names = self._float_cache.names
        if index + 1 == len(names):
            return None
        return self._model.get_submodule(names[index + 1])

    def _agree_on(self, block: nn.Module) -> None:
        """All processes solve the same problem, but two machines may differ in a last bit."""
        for tensor in block.state_dict().values():
            self._placement.processes.broadcast(tensor)

    def _commit(self, step: BlockStep) -> None:
        """Keep the block: as its codes, if nothing is left that would need its master weights."""
        codes = {}
        options = self._stage.options
        is_last = not (options.has_successor or options.then_trains)
        runs_again = self._float_cache.names.count(step.name) > 1
        if self._placement.stores_codes and self._stage.leaves_codes and is_last and not runs_again:
            codes = move_onto_grid(step.block, self._shared)
        self._placement.commit(step.block, step.edits, codes)


def _check_order(model: nn.Module, stage: BlockwiseStage) -> None:
    """Refuse a stage that would undo the work of one that the model has been through."""
    done = {name for quantizer in quantizers(model) for name in quantizer.history}
    if any(quantizer.block_ranges is not None for quantizer in quantizers(model)):
        done.add("initialise")  # A state dict holds the searched scales, but no history.
    for name in stage.must_precede:
        if name in done:
            raise ValueError(
                f"{stage.name} must come before {name}, whose work it would undo; start again "
                "from the float model"
            )


def _cache_for(model: nn.Module, placement: Placement, batches: Sequence[Batch]) -> ActivationCache:
    """Return the cheap cache if the model is a plain stack, and otherwise the general one."""
    if is_one_stack(model):
        with suppress(NotAStack):
            return SequentialCache(model, placement, batches)
    names = blocks_in_running_order(model, placement, batches[0])
    return ReplayCache(model, placement, batches, names)


def _cache_like(
    cache: ActivationCache, teacher: nn.Module, placement: Placement, batches: Sequence[Batch]
) -> ActivationCache:
    """Return a cache that takes the same way through the teacher."""
    if any(find(teacher, name) is None for name in cache.names):
        raise ValueError(_WRONG_TEACHER)
    if not isinstance(cache, SequentialCache):
        return ReplayCache(teacher, placement, batches, cache.names)
    stack = cast(nn.ModuleList, teacher.get_submodule(cache.names[0].rpartition(".")[0]))
    if len(stack) != len(cache.names):
        raise ValueError(_WRONG_TEACHER)
    return SequentialCache(teacher, placement, batches, stack)
