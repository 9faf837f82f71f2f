"""Measures several formats on one model."""

import logging
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor, nn

from qat.config.source import SourceModel
from qat.conversion.prepare import prepare
from qat.data.splits import Splits
from qat.layers import LayerSpec
from qat.layers.loss import UNLABELLED
from qat.methods.observers import InputCalibration
from qat.methods.sensitivity import Sensitivity, measure_sensitivity
from qat.numerics.gradients import GradientError, float_gradients, gradient_errors
from qat.pipeline.evaluator import Evaluator
from qat.pipeline.placement import Placement
from qat.tasks.evaluation import Metrics
from qat.training.randomness import forked_generators, seed_generators
from qat.utils.batches import each_batch
from qat.utils.progress import progress

logger = logging.getLogger(__name__)

FORMAT, VERSION = "qat-comparison", 1
_FLOAT_BITS = 16


@dataclass(frozen=True)
class Outcome:
    """The size and the metrics of the model in one format."""

    label: str
    bits: float
    megabytes: float
    """What is not quantized counts as 16 bits."""
    metrics: Metrics
    gradients: dict[str, GradientError] = field(default_factory=dict)
    """The error of each layer's gradient, if any of the compared formats is one for training."""

    def figures(self) -> dict[str, Any]:
        """Return the metrics, and the median over the layers of each figure of the gradients."""
        figures = dict(vars(self.metrics))
        if self.gradients:
            for name in ("cosine", "bias", "variance", "backward_cosine"):
                by_layer = [getattr(error, name) for error in self.gradients.values()]
                figures[f"gradient_{name}"] = statistics.median(by_layer)
        return figures


@dataclass(frozen=True)
class GradientOptions:
    """How gradients are compared."""

    batches: int
    draws: int
    """The passes over those batches, for a format that rounds stochastically."""
    seed: int


def compare(
    source: SourceModel,
    placement: Placement,
    splits: Splits,
    specs: dict[str, LayerSpec],
    options: GradientOptions,
) -> tuple[list[Outcome], Sensitivity]:
    """Score the float model, and then each spec rounded to nearest.

    Returns:
        Their outcomes in that order, and each layer's sensitivity to each spec.
    """
    evaluator = Evaluator(source.model, splits.evaluation, source.task, placement)
    gradients = None
    if any(spec.rounds_in_backward for spec in specs.values()):
        gradients = _GradientComparison(source, placement, splits, options)
    parameters = sum(parameter.numel() for parameter in source.model.parameters())
    outcomes = [Outcome("float", _FLOAT_BITS, parameters * _FLOAT_BITS / 8e6, evaluator.score())]
    device = placement.device_for(source.model)
    for label, spec in progress(specs.items(), "Formats"):
        rounded = source.pretrained.open()
        quantized = prepare(rounded, spec).covered
        bits: float = _FLOAT_BITS
        if spec.weight:
            bits = spec.weight.bits
        megabytes = (quantized * bits + (parameters - quantized) * _FLOAT_BITS) / 8e6
        with forked_generators(device):
            seed_generators(options.seed, device)
            errors = {}
            if gradients is not None:  # This comes first, so that inputs' scales are dynamic.
                errors = gradients.errors(rounded)
            InputCalibration(rounded, placement, splits.calibration).finish()
            outcomes.append(Outcome(label, bits, megabytes, evaluator.score(rounded), errors))
    with placement.whole(source.model):
        sensitivity = measure_sensitivity(source.model, splits.calibration, list(specs.values()))
    return outcomes, sensitivity


def comparison_record(
    model: str, outcomes: Sequence[Outcome], sensitivity: Sensitivity
) -> dict[str, Any]:
    """Return all that `compare` has found, as the contents of a JSON file."""
    rows = []
    for index, outcome in enumerate(outcomes):
        layers = {name: asdict(error) for name, error in outcome.gradients.items()}
        if index:  # The first is the float model.
            for name, costs in sensitivity.costs.items():
                layers.setdefault(name, {})["kl"] = float(costs[index - 1])
        sizes = {"bits": outcome.bits, "megabytes": outcome.megabytes}
        rows.append({"label": outcome.label, **sizes, **outcome.figures(), "layers": layers})
    return {
        "format": FORMAT,
        "version": VERSION,
        "model": model,
        "formats": rows,
        "outliers": sensitivity.outliers,
    }


class _GradientComparison:
    """Compares the gradients of the loss on the labels, and computes the float ones only once."""

    def __init__(
        self, source: SourceModel, placement: Placement, splits: Splits, options: GradientOptions
    ) -> None:
        self._task = source.task
        self._placement = placement
        self._draws = options.draws
        self._batches = list(islice(splits.calibration, options.batches))
        self._expected: dict[str, Tensor] = {}
        self._has_labels = all(UNLABELLED not in self._task.labels(each) for each in self._batches)
        if not self._has_labels:
            logger.warning("The data has no labels, and so no loss whose gradients to compare.")

    def errors(self, model: nn.Module) -> dict[str, GradientError]:
        if not self._has_labels:
            return {}
        losses = partial(self._losses, model)
        with self._placement.whole(model):
            if not self._expected:
                self._expected = float_gradients(model, losses)
            return gradient_errors(model, losses, self._expected, self._draws)

    def _losses(self, model: nn.Module) -> Iterator[Tensor]:
        for batch in each_batch(self._batches, self._placement.device_for(model)):
            yield self._task.loss(model, batch)
