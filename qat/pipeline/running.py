"""`run_stages`: the one loop that runs stages, validates them, and undoes those that do harm."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import nn

from qat.conversion.manifest import describe, restore, restore_history
from qat.pipeline.blockwise import BlockwiseStage
from qat.pipeline.checkpoints import Progress, StageCheckpoints
from qat.pipeline.packing import keep_codes_only
from qat.pipeline.placement import Placement
from qat.pipeline.stage import (
    NO_CHECKPOINTS,
    CalibrationData,
    NotApplicable,
    Scores,
    Stage,
    StageResult,
    final_result,
)
from qat.storage.stage import Snapshot
from qat.storage.weights import clear_ranges, weights_of
from qat.structure.stacks import NotAStack
from qat.utils.devices import release_memory

logger = logging.getLogger(__name__)

Validate = Callable[[str, nn.Module], Scores]
"""From the name of a stage and the model after it, to that model's figures on held-out data."""


def run_stages(
    model: nn.Module,
    stages: Sequence[Stage],
    data: CalibrationData,
    placement: Placement,
    *,
    validate: Validate | None = None,
    checkpoints: StageCheckpoints | None = None,
    on_start: Callable[[str], None] | None = None,
) -> list[StageResult]:
    """Run the stages over one model, in their order. Every process calls this.

    Args:
        model: A prepared model. It is changed in place, and rank 0's is the result.
        stages: What to run.
        data: What they calibrate on.
        placement: Where the model is.
        validate: With it, a stage that makes the model worse is undone. Rank 0 calls it.
        checkpoints: With them, finished work is saved from time to time, and is not done again.
        on_start: It is told the name of each stage that starts.
    """
    pipeline = _Pipeline(model, data, placement, validate, checkpoints)
    finished = {result.name for result in pipeline.progress.results}
    for stage in stages:
        if stage.name in finished:
            continue
        if on_start is not None:
            on_start(stage.name)
        pipeline.run(stage, is_last=stage is stages[-1])

    results = pipeline.progress.results
    if results and placement.processes.is_rank_zero and pipeline.progress.saved is None:
        last_kept = final_result(results).name
        if any(stage.leaves_codes for stage in stages if stage.name == last_kept):
            keep_codes_only(model, placement)
    return results


class _Pipeline:
    """The model between stages, with snapshots of its current and its best state."""

    def __init__(
        self,
        model: nn.Module,
        data: CalibrationData,
        placement: Placement,
        validate: Validate | None,
        checkpoints: StageCheckpoints | None,
    ) -> None:
        self._model = model
        self._data = data
        self._placement = placement
        self._validate = validate
        self._checkpoints = checkpoints
        self.progress = Progress()
        self._snapshots: dict[str, Snapshot] = {}
        if checkpoints is not None:
            self.progress = checkpoints.progress
            self._snapshots = checkpoints.snapshots
        if self.progress.current is not None:
            self._restore(self.progress.current)

    def run(self, stage: Stage, is_last: bool) -> None:
        """Run one stage, validate it, and keep or undo it."""
        checkpoints = self._checkpoints
        self._move_snapshots_to_host()
        if checkpoints is not None:
            checkpoints.stage_started(stage.name)
        release_memory()
        result = self._attempt(stage)
        release_memory()
        if self._validate is not None and result.skipped is None:
            validate = self._validate
            processes = self._placement.processes
            scores = processes.on_rank_zero(lambda: validate(stage.name, self._model))
            result = replace(result, scores=scores)
        # A training loop leaves a whole model on rank 0 alone.
        if self._placement.processes.is_rank_zero or not is_last:
            self._keep_or_undo(stage, result)
        if checkpoints is not None:
            checkpoints.stage_finished()
            if not is_last:
                checkpoints.save_if_due()

    def _attempt(self, stage: Stage) -> StageResult:
        """Run a stage. One that does not apply to this model is recorded as skipped."""
        start = time.perf_counter()
        try:
            checkpoints = self._checkpoints or NO_CHECKPOINTS
            log = stage.run(self._model, self._data, self._placement, checkpoints)
        except (NotApplicable, NotAStack) as error:
            if isinstance(error, NotAStack):  # It may have come after some blocks were changed.
                previous = self.progress.current
                if previous not in self._snapshots or not isinstance(stage, BlockwiseStage):
                    raise
                assert previous is not None
                self._restore(previous)
            logger.warning("Skipping %s: %s.", stage.name, error)
            return StageResult(stage.name, kept=False, skipped=str(error))
        return StageResult(stage.name, log.seconds or time.perf_counter() - start, log)

    def _keep_or_undo(self, stage: Stage, result: StageResult) -> None:
        progress = self.progress
        is_best = result.skipped is None and not self._does_harm(stage, result)
        if is_best or (result.skipped is None and stage.validated_with_next):
            if self._validate is not None or self._checkpoints is not None:
                self._snapshots[stage.name] = Snapshot(
                    describe(self._model), weights_of(self._model)
                )
            progress.results.append(result)
            progress.current = stage.name
            if is_best:
                progress.best = stage.name
        else:
            self._undo(result)
        for name in self._snapshots.keys() - {progress.current, progress.best}:
            del self._snapshots[name]

    def _does_harm(self, stage: Stage, result: StageResult) -> bool:
        best = self._best_scores()
        if best is None or result.scores is None or not stage.can_be_undone:
            return False
        return not result.scores.validation <= best.validation  # A NaN does harm too.

    def _undo(self, result: StageResult) -> None:
        """Go back to the best stage, past any that was waiting to be validated with this one."""
        progress = self.progress
        best = self._best_scores()
        if result.scores is not None and best is not None:
            logger.warning(
                "The %s stage made things worse on held-out data (%.4g, from %.4g), so it is "
                "undone.",
                result.name,
                result.scores.validation,
                best.validation,
            )
        if progress.current != progress.best:
            names = [earlier.name for earlier in progress.results]
            waiting = names.index(str(progress.current))
            progress.results[waiting] = replace(progress.results[waiting], kept=False)
        progress.results.append(replace(result, kept=False))
        progress.current = progress.best
        if progress.best in self._snapshots:
            self._restore(progress.best)

    def _best_scores(self) -> Scores | None:
        for result in self.progress.results:
            if result.name == self.progress.best:
                return result.scores
        return None

    def _move_snapshots_to_host(self) -> None:
        """A snapshot shares the model's tensors until another stage is about to change them."""
        name = self.progress.current
        if name not in self._snapshots:
            return
        snapshot = self._snapshots[name]
        weights = {key: self._placement.preserved(value) for key, value in snapshot.weights.items()}
        self._snapshots[name] = Snapshot(snapshot.formats, weights)

    def _restore(self, name: str) -> None:
        snapshot = self._snapshots[name]
        restore(self._model, snapshot.formats)
        clear_ranges(self._model)
        self._placement.restore(self._model, snapshot.weights)
        restore_history(self._model, snapshot.formats)
