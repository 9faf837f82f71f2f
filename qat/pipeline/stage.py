"""`Stage`: one step from a float model to a good quantized one, and what it leaves on record."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import nn

from qat.pipeline.placement import Placement
from qat.utils.batches import Batch


class CalibrationData(Protocol):
    """What a stage may read. A run's `Splits` are such data."""

    @property
    def calibration(self) -> Sequence[Batch]: ...

    @property
    def small_calibration(self) -> Sequence[Batch]:
        """Enough for the ranges of activations, and for the energy of their channels."""


@dataclass(frozen=True)
class Calibration:
    """Calibration data that is given by hand."""

    calibration: Sequence[Batch]
    small_calibration: Sequence[Batch]


class BlockCheckpoints:
    """Lets a stage that works block by block go on where it stopped. This one stores nothing."""

    def stored_blocks(self) -> int:
        """Return how many blocks an earlier attempt at this stage has finished."""
        return 0

    def restore_block(self, index: int, names: Sequence[str]) -> None:
        """Give the named modules what that attempt has made of them."""

    def discard_blocks(self) -> None:
        """Forget that attempt."""

    def block_finished(self, names: Sequence[str]) -> None:
        """Note that the next block, which consists of these modules, is committed and unloaded."""

    def save(self) -> None:
        """Store all finished work now. Every process must call this."""


NO_CHECKPOINTS = BlockCheckpoints()


@dataclass(frozen=True)
class StageLog:
    """What a stage says of its own work."""

    counts: dict[str, int] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)
    """The loss of each optimizer step."""
    held_out: list[list[float]] = field(default_factory=list)
    """Pairs of a step and the held-out loss there."""
    seconds: float | None = None
    """Its time over all attempts, if it keeps that itself."""


class NotApplicable(ValueError):
    """A stage cannot treat a model of this kind, and has changed nothing. A run skips it."""


class Stage(ABC):
    """Input calibration, smoothing, GPTQ, fine-tuning and distillation are all stages."""

    name: str
    validated_with_next: bool = False
    """Whether it pays off only through the next stage, so that the two stay or go together."""
    can_be_undone: bool = True
    leaves_codes: bool = False
    """Whether the master weights that it leaves say no more than their codes, unless they train."""

    @abstractmethod
    def run(
        self,
        model: nn.Module,
        data: CalibrationData,
        placement: Placement,
        checkpoints: BlockCheckpoints = NO_CHECKPOINTS,
    ) -> StageLog:
        """Change `model` in place. Every process calls this."""


@dataclass(frozen=True)
class Scores:
    """A model's figures on held-out data."""

    validation: float
    """The one that decides whether a stage stays. Lower is better."""
    figures: Mapping[str, Any]
    """The task's metrics by name, for the report."""

    def as_dict(self) -> dict[str, Any]:
        return {**self.figures, "validation": self.validation}


@dataclass(frozen=True)
class StageResult:
    """The outcome of one stage."""

    name: str
    seconds: float = 0.0
    log: StageLog = field(default_factory=StageLog)
    scores: Scores | None = None
    kept: bool = True
    skipped: str | None = None
    """Why it did not run, if so."""

    def as_dict(self) -> dict[str, Any]:
        """Return the stage's entry in `metrics.json`."""
        if self.skipped is not None:
            return {"skipped": self.skipped}
        entry = {}
        if self.scores is not None:
            entry = self.scores.as_dict()
        return entry | {"seconds": round(self.seconds, 1), "kept": self.kept} | self.log.counts


def final_result(results: Sequence[StageResult]) -> StageResult:
    """Return the result of the stage that has left the model as it is."""
    return next(result for result in reversed(results) if result.kept)
