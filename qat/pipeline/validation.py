"""Scoring the model after each stage, on all of a run's held-out data in one pass."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import cast

from torch import nn

from qat.data.splits import Splits
from qat.pipeline.evaluator import Evaluator
from qat.pipeline.placement import Placement
from qat.pipeline.stage import Scores
from qat.tasks.base import Task
from qat.tasks.evaluation import Metrics, distance
from qat.utils.batches import Inputs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Criterion:
    """Which figure decides whether a stage stays."""

    distils: bool = True
    """Whether that is the distance to a model, or else the perplexity of the labels."""
    teacher: nn.Module | None = None
    """That model, if it is not the float original."""
    general_share: float = 0.0
    """The share of the KL on general text in the figure."""
    has_reference: bool = True
    """False where training starts from random weights, so that no float model is to be matched."""


class Validator:
    """Decides on `splits.validation`, and reports on `splits.evaluation` and on `general` text."""

    def __init__(
        self,
        reference: nn.Module,
        task: Task,
        placement: Placement,
        splits: Splits,
        general: Sequence[Inputs],
        criterion: Criterion,
    ) -> None:
        self._reference = reference
        self._criterion = criterion
        # Two of the three may be the same batches, which then run once.
        self._parts = {"validation": splits.validation, "evaluation": splits.evaluation}
        if general:
            self._parts["general"] = general
        self._distinct = list({id(part): part for part in self._parts.values()}.values())
        batches = [batch for part in self._distinct for batch in part]
        self._evaluator = Evaluator(reference, batches, task, placement)
        self._against_teacher = None
        if criterion.teacher is not None:
            self._against_teacher = Evaluator(criterion.teacher, splits.validation, task, placement)

    def __call__(self, stage: str, model: nn.Module) -> Scores:
        scores = self.score(model)
        name, value = distance(scores.figures)
        if value is None:
            name = "perplexity"
            value = scores.figures[name]
        logger.info("After %s: %s %.4g.", stage.replace("rounded", "rounding"), name, value)
        return scores

    def score(self, model: nn.Module | None = None) -> Scores:
        """Return the figures of `model`, or of the float reference itself."""
        criterion = self._criterion
        metrics = self._metrics(model)
        figures = asdict(metrics["evaluation"])
        if not criterion.has_reference:
            figures |= dict.fromkeys(("kl", "kl_error", "top1", "top1_error"))
        if "general" in metrics:
            figures["kl_own_text"] = metrics["general"].kl

        if self._against_teacher is not None:
            validation = _distance(self._against_teacher.score(model or self._reference))
            figures["teacher_kl"] = validation
        elif not criterion.distils:
            validation = cast(float, metrics["validation"].perplexity)
        else:
            validation = _distance(metrics["validation"])
            if "general" in metrics:
                share = criterion.general_share
                validation = (1 - share) * validation + share * _distance(metrics["general"])
        return Scores(validation, figures)

    def _metrics(self, model: nn.Module | None) -> dict[str, Metrics]:
        scored = self._evaluator.score_parts(model, [len(part) for part in self._distinct])
        by_part = dict(zip(map(id, self._distinct), scored, strict=True))
        return {name: by_part[id(part)] for name, part in self._parts.items()}


def _distance(metrics: Metrics) -> float:
    return cast(float, distance(vars(metrics))[1])
