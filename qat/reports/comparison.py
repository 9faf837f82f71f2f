"""Measuring several formats on one model."""

from dataclasses import dataclass

from qat.config.subject import Subject
from qat.conversion.prepare import prepare
from qat.layers import LayerSpec
from qat.methods.observers import freeze_input_scales
from qat.methods.sensitivity import Sensitivity, measure_sensitivity
from qat.tasks.evaluation import Metrics
from qat.utils.progress import progress


@dataclass(frozen=True)
class Outcome:
    label: str
    bits: float
    megabytes: float  # with all that is not quantized in 16 bits
    metrics: Metrics


def compare(subject: Subject, specs: dict[str, LayerSpec]) -> tuple[list[Outcome], Sensitivity]:
    """Float first, then each spec rounded to nearest; and each layer's sensitivity to each."""
    splits, store, model = subject.split(), subject.store, subject.model
    evaluator, total = (
        subject.evaluator(splits.evaluation),
        sum(p.numel() for p in model.parameters()),
    )
    outcomes = [Outcome("float", 16, total * 2 / 1e6, evaluator.score())]
    for label, spec in progress(specs.items(), "Formats"):
        rounded = subject.source.open()
        covered = prepare(rounded, spec).covered
        freeze_input_scales(rounded, store, splits.calibration)
        bits = spec.weight.bits if spec.weight else 16
        size = (covered * bits + (total - covered) * 16) / 8e6
        outcomes.append(Outcome(label, bits, size, evaluator.score(rounded)))
    with store.running(model):
        return outcomes, measure_sensitivity(model, splits.calibration, list(specs.values()))
