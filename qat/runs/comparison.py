"""Measuring several formats on one model."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from qat.utils.batches import Batch
from qat.methods.sensitivity import Harm, measure_harm
from qat.methods.observers import calibrate_inputs
from qat.conversion.prepare import prepare
from qat.conversion.modes import sharing_copy
from qat.tasks.evaluation import Metrics, Yardstick
from qat.layers import LayerSpec
from qat.utils.progress import progress


@dataclass(frozen=True)
class Outcome:
    label: str
    bits: float
    megabytes: float  # with all that is not quantized in 16 bits
    metrics: Metrics


def compare(
    model: nn.Module,
    calibration: Sequence[Batch],
    evaluation: Sequence[Batch],
    specs: dict[str, LayerSpec],
) -> tuple[list[Outcome], Harm]:
    """Float first, then each spec rounded to nearest; and each spec's harm to each layer."""
    yardstick, total = Yardstick(model, evaluation), sum(p.numel() for p in model.parameters())
    outcomes = [Outcome("float", 16, total * 2 / 1e6, yardstick.score())]
    for label, spec in progress(specs.items(), "Formats"):
        rounded = sharing_copy(model)
        covered = prepare(rounded, spec).covered
        calibrate_inputs(rounded, calibration)
        bits = spec.weight.bits if spec.weight else 16
        size = (covered * bits + (total - covered) * 16) / 8e6
        outcomes.append(Outcome(label, bits, size, yardstick.score(rounded)))
    return outcomes, measure_harm(model, calibration, list(specs.values()))
