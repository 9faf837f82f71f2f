"""Measuring several formats on one model."""

from dataclasses import dataclass

from qat.config.source import SourceModel
from qat.conversion.prepare import prepare
from qat.data.splits import Splits
from qat.layers import LayerSpec
from qat.methods.observers import InputCalibration
from qat.methods.sensitivity import Sensitivity, measure_sensitivity
from qat.pipeline.evaluator import Evaluator
from qat.pipeline.placement import Placement
from qat.tasks.evaluation import Metrics
from qat.utils.progress import progress


@dataclass(frozen=True)
class Outcome:
    label: str
    bits: float
    megabytes: float  # with all that is not quantized in 16 bits
    metrics: Metrics


def compare(
    source: SourceModel, placement: Placement, splits: Splits, specs: dict[str, LayerSpec]
) -> tuple[list[Outcome], Sensitivity]:
    """Score the float model and each spec, rounded to nearest; and each layer's sensitivity."""
    evaluator = Evaluator(source.model, splits.evaluation, source.task, placement)
    total = sum(parameter.numel() for parameter in source.model.parameters())
    outcomes = [Outcome("float", 16, total * 2 / 1e6, evaluator.score())]
    for label, spec in progress(specs.items(), "Formats"):
        rounded = source.pretrained.open()
        covered = prepare(rounded, spec).covered
        InputCalibration(rounded, placement, splits.calibration).finish()
        bits = spec.weight.bits if spec.weight else 16
        megabytes = (covered * bits + (total - covered) * 16) / 8e6
        outcomes.append(Outcome(label, bits, megabytes, evaluator.score(rounded)))
    with placement.whole(source.model):
        return outcomes, measure_sensitivity(source.model, splits.calibration, list(specs.values()))
