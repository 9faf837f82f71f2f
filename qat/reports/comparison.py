"""Measures several formats on one model."""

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

_FLOAT_BITS = 16


@dataclass(frozen=True)
class Outcome:
    """The size and the metrics of the model in one format."""

    label: str
    bits: float
    megabytes: float
    """What is not quantized counts as 16 bits."""
    metrics: Metrics


def compare(
    source: SourceModel, placement: Placement, splits: Splits, specs: dict[str, LayerSpec]
) -> tuple[list[Outcome], Sensitivity]:
    """Score the float model, and then each spec rounded to nearest.

    Returns:
        Their outcomes in that order, and each layer's sensitivity to each spec.
    """
    evaluator = Evaluator(source.model, splits.evaluation, source.task, placement)
    parameters = sum(parameter.numel() for parameter in source.model.parameters())
    outcomes = [Outcome("float", _FLOAT_BITS, parameters * _FLOAT_BITS / 8e6, evaluator.score())]
    for label, spec in progress(specs.items(), "Formats"):
        rounded = source.pretrained.open()
        quantized = prepare(rounded, spec).covered
        InputCalibration(rounded, placement, splits.calibration).finish()
        bits: float = _FLOAT_BITS
        if spec.weight:
            bits = spec.weight.bits
        megabytes = (quantized * bits + (parameters - quantized) * _FLOAT_BITS) / 8e6
        outcomes.append(Outcome(label, bits, megabytes, evaluator.score(rounded)))
    with placement.whole(source.model):
        sensitivity = measure_sensitivity(source.model, splits.calibration, list(specs.values()))
    return outcomes, sensitivity
