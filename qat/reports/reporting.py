"""What a finished run says of itself, beside its figures."""

import logging
import platform
import shlex
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from qat.config.costs import generated_tokens
from qat.config.effort import CHOSEN
from qat.config.settings import TrainSettings, as_flags
from qat.config.subject import Subject
from qat.conversion.modes import quantized_layers
from qat.data.splits import Splits
from qat.methods.sensitivity import Sensitivity, linear_layers, measure_sensitivity
from qat.reports.pages import HELD_OUT

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PACKAGES = "qat-toolkit", "torch", "transformers"
_OF_ONE_ATTEMPT = {"resume", "stop_after"}


def optional(part: str, make: Callable[[], T]) -> T | None:
    """A part of the report, whose failure must not cost a finished run its figures."""
    try:
        return make()
    except Exception as error:
        logger.warning("The report lacks %s: %s: %s", part, type(error).__name__, error)
        return None


def generations(
    models: Mapping[str, "PreTrainedModel"], subject: Subject, splits: Splits
) -> list[dict[str, str]]:
    """For a few held-out prompts, what each model writes; and the `data`'s own answer, if any."""
    task, processor, store = subject.task, subject.processor, subject.store
    prompts = task.prompts(splits.evaluation, processor)
    rows = [{"prompt": p.text} | ({"data": p.answer} if p.answer else {}) for p in prompts]
    tokens = generated_tokens(sum(p.numel() for p in subject.model.parameters()), store)
    for name, model in models.items() if prompts else ():
        with store.running(model):
            for row, text in zip(rows, task.show(model, processor, prompts, tokens), strict=True):
                row[name] = text
    return rows


def sensitivity(model: nn.Module, subject: Subject, splits: Splits) -> Sensitivity | None:
    """What rounding each layer to its format does to the float model."""
    specs = {name: [layer.spec] for name, layer in quantized_layers(model).items()}
    if specs.keys().isdisjoint(linear_layers(subject.model)):
        return None
    with subject.store.running(subject.model):
        return measure_sensitivity(subject.model, list(islice(splits.small_calibration, 2)), specs)


def about(
    settings: TrainSettings, model: nn.Module, splits: Splits, files: list[Path]
) -> dict[str, Any]:
    """What was run."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    fields, chosen = TrainSettings.model_fields, [*CHOSEN, *["qat_steps"] * settings.finetune]
    changed = {
        name: value
        for name, value in settings.record().items()
        if (value != fields[name].default or name in chosen) and name not in _OF_ONE_ATTEMPT
    }
    return {
        "model": settings.model,
        "teacher": settings.teacher,
        "formats": dict(Counter(str(layer.spec) for layer in quantized_layers(model).values())),
        "operands": _operands(model),
        "data": settings.data,
        "eval_data": settings.eval_data,
        "sequences": splits.order.size,
        "held_out": len(splits.validation),
        "batch_size": settings.batch_size,
        "steps": {phase.phase_name: phase.steps for phase in settings.phases},
        "learns": settings.learns,
        "files": {path.name: _size(path) for path in files},
        "versions": versions,
        "command": shlex.join(["qat", "train", *as_flags(changed)]),
    }


def left_out(settings: TrainSettings, subject: Subject, splits: Splits) -> dict[str, int]:
    """Return how much of the user's data the run dropped or did not learn, by a description.

    `splits` are those that the labels are learned from, if any are.
    """
    counts = dict(splits.left_out)
    if settings.learns and settings.data is not None:
        is_learned = len(splits.examples) == splits.order.size and not subject.task.needs_data
        if not is_learned:
            counts[HELD_OUT] = sum(len(subject.task.labels(batch)) for batch in splits.validation)
        steps = max(phase.steps for phase in settings.phases if not phase.distils)
        counts["sequences that the steps did not reach"] = (
            splits.order.size - steps * settings.batch_size
        )
    return {what: count for what, count in counts.items() if count > 0}


def _operands(model: nn.Module) -> list[dict[str, Any]]:
    """The format of each operand, for each set of layers that are alike in those."""
    layers: Counter[tuple[str, str, str]] = Counter()
    for layer in quantized_layers(model).values():
        spec = layer.spec
        for_inputs = str(spec.dx_grad or spec.grad or "float")
        for_weights = str(spec.dw_grad or spec.grad or "float")
        gradients = for_inputs
        if for_weights != for_inputs:
            gradients = f"{for_inputs} in dX and {for_weights} in dW"
        layers[str(spec.weight or "float"), str(spec.input or "float"), gradients] += 1
    return [
        {"layers": count, "weights": weights, "inputs": inputs, "gradients": gradients}
        for (weights, inputs, gradients), count in layers.items()
    ]


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
