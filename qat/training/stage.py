"""`Training`: end-to-end training as a stage. Fine-tuning and distillation are both this."""

import gc
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from torch import Tensor, nn

from qat.conversion.modes import set_fastforward, set_low_bit_products
from qat.data.splits import Order, Splits
from qat.fusion.policies import unfuse
from qat.methods.adapters import merge_adapters
from qat.methods.observers import InputCalibration
from qat.methods.spreading import spread_placed_latents
from qat.pipeline.placement import Placement
from qat.pipeline.stage import NO_CHECKPOINTS, BlockCheckpoints, CalibrationData, Stage, StageLog
from qat.storage.weights import resting_copy
from qat.tasks.base import Task
from qat.training.checkpoints import Checkpoints
from qat.training.loop import Loop, TrainingOptions, make_trainable, schedule_for
from qat.training.teacher import TeacherCache
from qat.training.terms import Listed, Term
from qat.training.token_rows import ROWS, merge_token_rows
from qat.training.untrained import UntrainedRows, find_untrained_rows
from qat.training.world import World
from qat.utils.devices import release_memory
from qat.utils.scratch import Scratch, spare_host_memory

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

StepLimit = Callable[[int, Callable[[], float]], int]
"""From the planned steps and a function that times one step's passes, to the steps to take."""


@dataclass(frozen=True)
class TrainingConfig:
    """One stage of training, with nothing left to choose."""

    name: str
    options: TrainingOptions
    batch_size: int
    distils: bool
    """Whether the loss on the data is the KL to the teacher, in place of that on the labels."""
    has_other_teacher: bool = False
    """Whether the teacher is another model than the float one. The KL to it then always counts."""
    retain: float = 0.0
    """The weight of the KL to the teacher on the model's own text."""
    cache_teacher: bool = False
    low_bit_products: bool = False
    from_scratch: bool = False
    memory: int = 0
    """About what it takes on the device."""

    @property
    def retained_rows(self) -> int:
        """The rows of the model's own text in each step."""
        if not self.retain:
            return 0
        return max(self.batch_size // 2, 1)

    @property
    def taught_rows(self) -> int:
        """The rows of each step on which the teacher runs."""
        if self.distils or self.has_other_teacher:
            return self.batch_size + self.retained_rows
        return self.retained_rows


@dataclass(frozen=True)
class TrainingInputs:
    """What a stage of training learns from."""

    task: Task
    splits: Splits
    float_model: "PreTrainedModel"
    """The model that the student was made from."""
    teacher: nn.Module
    retained: Splits | None = None
    """The model's own text, with `retain`."""
    processor: "PreTrainedTokenizerBase | None" = None


class Training(Stage):
    """Trains the model end to end. Only rank 0 holds the whole trained model afterwards.

    Args:
        config: How to train.
        inputs: What to train on.
        world: The processes.
        work: The folder for checkpoints and the teacher's cache. Without one, none are written.
        step_limit: It may shorten the training, before the first step.
    """

    def __init__(
        self,
        config: TrainingConfig,
        inputs: TrainingInputs,
        world: World,
        work: Path | None = None,
        step_limit: StepLimit | None = None,
    ) -> None:
        self.name = config.name
        self.can_be_undone = not config.from_scratch
        self.leaves_codes = config.options.trainable == "scales"
        self._config = config
        self._inputs = inputs
        self._world = world
        self._work = work
        self._step_limit = step_limit

    def run(
        self,
        model: nn.Module,
        data: CalibrationData,
        placement: Placement,
        checkpoints: BlockCheckpoints = NO_CHECKPOINTS,
    ) -> StageLog:
        config = self._config
        world = self._world
        start = time.perf_counter()
        terms = self._terms(placement)
        held_out = self._held_out_term(placement)
        caching_seconds = time.perf_counter() - start

        steps = None
        if self._work is not None:  # A step's checkpoint builds on the stages before.
            steps = Checkpoints(self._work, world, before_save=checkpoints.save)
        untrained = world.on_rank_zero(lambda: self._untrained_rows(steps))
        options = replace(config.options, untrained_rows=untrained)
        if not config.distils:
            spread_placed_latents(model, placement)
        schedule = schedule_for(model, options)
        student, teacher = self._models_to_train(model, placement)
        loop = Loop(self._inputs.task, student, teacher, terms, options, world, steps, held_out)
        if self._step_limit is not None:
            loop.shorten(self._step_limit(options.steps, loop.time_passes))
        loop.run()
        if not world.splits_model:
            for statistic in loop.statistics.values():  # Each process has seen its own examples.
                world.sum(statistic).div_(world.size)
        log = StageLog({}, loop.losses, loop.scores, caching_seconds + loop.seconds)
        del loop, student, teacher, terms, held_out
        gc.collect()  # The parallel engines hold the optimizer's state in cycles.
        release_memory()

        if schedule is not None:  # The loop may have had a copy, or no step left to take.
            schedule.apply(options.steps - 1)
        if world.is_rank_zero:
            if world.splits_model:
                _load_trained(model, options, cast(Checkpoints, steps))
            _merge(model, options)
            placement.reclaim(model)
            if config.from_scratch:  # The ranges grow in training, and can be frozen only now.
                InputCalibration(model, placement, data.small_calibration).finish()
        return log

    def _models_to_train(
        self, model: nn.Module, placement: Placement
    ) -> tuple["PreTrainedModel", nn.Module | None]:
        """Return the student, and the teacher if it runs beside it."""
        config = self._config
        splits_model = self._world.splits_model
        placement.release(model, to_host=splits_model)
        student = model
        if splits_model:  # Sharding takes a model apart for good.
            student = resting_copy(model)
        teacher = None
        if config.taught_rows and not config.cache_teacher:
            teacher = resting_copy(self._inputs.teacher)
            placement.release(teacher, to_host=splits_model)
        placement.make_room(config.memory)
        release_memory()
        set_low_bit_products(student, config.low_bit_products)
        return cast("PreTrainedModel", student), teacher

    def _untrained_rows(self, steps: Checkpoints | None) -> UntrainedRows:
        """Return the rows that must train for the model to learn the tokens of the data."""
        inputs = self._inputs
        if self._config.distils or self._config.from_scratch or steps is None:
            return UntrainedRows()
        trained = steps.trained()
        if trained and not any(name.endswith(ROWS) for name in trained):
            return UntrainedRows()  # A stopped run goes on with the parameters that it began with.
        tokenizer = getattr(inputs.processor, "tokenizer", inputs.processor)
        added = getattr(tokenizer, "added_tokens_decoder", ())
        untrained = find_untrained_rows(inputs.float_model, inputs.splits.learned_tokens, added)
        tokens = sorted({*untrained.embedding, *untrained.head})
        if tokens and tokenizer is not None:
            logger.info(
                "Also training the untrained rows of %d of the data's tokens, such as %s.",
                len(tokens),
                ", ".join(map(repr, tokenizer.convert_ids_to_tokens(tokens[:5]))),
            )
        return untrained

    def _terms(self, placement: Placement) -> list[Term]:
        config = self._config
        splits = self._inputs.splits
        on_data = Term(splits.examples, splits.order, config.batch_size)
        terms = []
        if not config.distils:
            terms.append(on_data)
        if config.distils or config.has_other_teacher:
            terms.append(self._distilling(on_data, "teacher", placement))
        retained = self._inputs.retained
        if retained is not None:
            term = Term(
                retained.examples, retained.order, config.retained_rows, weight=config.retain
            )
            terms.append(self._distilling(term, "teacher-retained", placement))
        return terms

    def _held_out_term(self, placement: Placement) -> Term | None:
        if self._config.options.eval_every is None:
            return None
        batches = Listed(self._inputs.splits.evaluation)
        term = Term(batches, Order(np.arange(len(batches)), 0), len(batches))
        if self._config.distils:
            return self._distilling(term, "teacher-held-out", placement)
        return term

    def _distilling(self, term: Term, cache_name: str, placement: Placement) -> Term:
        """Return the term with the KL to the teacher as its loss."""
        config = self._config
        if not config.cache_teacher:
            return replace(term, distils=True)
        assert self._work is not None
        is_source = not config.has_other_teacher
        cache = TeacherCache(
            self._inputs.teacher, self._inputs.task, self._work / cache_name, is_source
        )
        rows = term.order.take(0, min(config.options.steps * term.size, term.order.size))
        cache.fill(term.examples, rows, placement, config.options.mixed_precision)
        return replace(term, distils=True, cache=cache)


def _load_trained(model: nn.Module, options: TrainingOptions, steps: Checkpoints) -> None:
    """Fill a whole model from the last checkpoint, to which each process has written its part."""
    scratch = Scratch(host_limit=spare_host_memory())
    for parameter in model.parameters():
        parameter.data = scratch.keep(parameter.data.float().clone())
    make_trainable(cast("PreTrainedModel", model), options, steps.trained())
    trained: dict[str, Tensor] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            trained[f"value/{name}"] = parameter.detach()
    steps.load(cast(Path, steps.latest()), trained)


def _merge(model: nn.Module, options: TrainingOptions) -> None:
    """Undo all that the loop has added to a model, and keep what that has learned."""
    unfuse(model)
    set_fastforward(model, False)
    set_low_bit_products(model, False)
    merge_adapters(model)
    merge_token_rows(model.eval(), options.frozen_dtype)
    release_memory()
