"""Gathers what a run's report holds beside its figures: generations, sensitivity and settings."""

import logging
import platform
import shlex
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from torch import nn

from qat.config.base import as_flags
from qat.config.effort import CHOSEN
from qat.config.resolve import RunConfig
from qat.config.settings import TrainSettings
from qat.config.source import SourceModel
from qat.conversion.modes import quantized_layers
from qat.data.repeats import find_repeats
from qat.data.splits import Splits
from qat.exporters.exporting import exporter_for, packed_bytes
from qat.layers import LayerSpec
from qat.methods.sensitivity import Sensitivity, linear_layers, measure_sensitivity
from qat.pipeline.managed import Managed
from qat.reports.metrics import OWN_FOLDERS, About, Operands
from qat.reports.verdict import HELD_OUT
from qat.storage.processors import load_processor
from qat.tasks import TASKS
from qat.tasks.causal_lm import CausalLM
from qat.utils.devices import calibration_autocast

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PACKAGES = "qat-toolkit", "torch", "transformers"
# The least and the most tokens of one generation.
_GENERATED_TOKENS = (24, 256)
# A CPU that upcasts the model again for each token may upcast this many weights for a generation.
_UPCAST_BUDGET = 2**34
# These settings belong to one attempt at a run, and not to the command that repeats it.
_OF_ONE_ATTEMPT = {"resume", "stop_after"}


def optional(part: str, make: Callable[[], T]) -> T | None:
    """Return a part of the report, or None if making it fails, which must not fail the run."""
    try:
        return make()
    except Exception as error:
        logger.warning("The report lacks %s: %s: %s", part, type(error).__name__, error)
        return None


def generations(
    models: Mapping[str, "PreTrainedModel"], source: SourceModel, placement: Managed, splits: Splits
) -> list[dict[str, str]]:
    """Return what each model writes after a few held-out prompts, and the `data`'s own answers.

    There are none unless the device holds each model, since every token would upload it again.
    """
    prompts = source.task.prompts(splits.evaluation, source.processor)
    if not prompts or not all(map(placement.holds, models.values())):
        return []
    rows = []
    for prompt in prompts:
        row = {"prompt": prompt.text}
        if prompt.answer:
            row["data"] = prompt.answer
        rows.append(row)
    tokens = affordable_tokens(source.model, placement)
    for name, model in models.items():
        with placement.whole(model):
            texts = source.task.show(model, source.processor, prompts, tokens)
        for row, text in zip(rows, texts, strict=True):
            row[name] = text
    return rows


def affordable_tokens(model: nn.Module, placement: Managed) -> int:
    """Return the most tokens to generate in a row. A CPU that upcasts each block again gets few."""
    least, most = _GENERATED_TOKENS
    if placement.device.type != "cpu" or placement.upcasts_whole(model):
        return most
    weights = sum(parameter.numel() for parameter in model.parameters())
    return min(max(_UPCAST_BUDGET // weights, least), most)


def sensitivity(
    model: nn.Module, source: SourceModel, placement: Managed, splits: Splits, precision: str
) -> Sensitivity | None:
    """Return the KL from rounding each layer alone, if the device holds the float model."""
    specs = {name: [layer.spec] for name, layer in quantized_layers(model).items()}
    if specs.keys().isdisjoint(linear_layers(source.model)) or not placement.holds(source.model):
        return None
    with placement.whole(source.model), calibration_autocast(placement.device, precision):
        return measure_sensitivity(source.model, list(islice(splits.small_calibration, 2)), specs)


def about(config: RunConfig, model: nn.Module, splits: Splits, files: list[Path]) -> About:
    """Return what was run, and the sizes of the `files` that it wrote."""
    settings = config.settings
    is_language_model = issubclass(TASKS[str(settings.task)], CausalLM)
    repeats = None
    if settings.data is not None:
        repeats = optional("the search for repeated data", lambda: find_repeats(splits))
    targets = None
    if is_language_model and all(path.name in OWN_FOLDERS for path in files):
        targets = optional("the choice of an export", lambda: _targets(settings, model, files[0]))
    quantized_weights, quantized_bytes = _quantized_sizes(model)
    return {
        "model": settings.model,
        "teacher": settings.teacher,
        "continue_from": settings.continue_from,
        "task": str(settings.task),
        "trust_remote_code": settings.trust_remote_code,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "quantized_weights": quantized_weights,
        "bits": 8 * quantized_bytes / max(quantized_weights, 1),
        "formats": dict(Counter(str(layer.spec) for layer in quantized_layers(model).values())),
        "operands": _operands(model),
        "schedule": _schedule(config),
        "data": settings.data,
        "eval_data": settings.eval_data,
        "sequences": splits.order.size,
        "held_out": len(splits.validation),
        "repeats": repeats,
        "batch_size": settings.batch_size,
        "steps": {phase.name: phase.options.steps for phase in config.training_configs},
        "learns": settings.learns,
        "distils": settings.distils,
        "files": {path.name: _bytes_in(path) for path in files},
        "possible_exports": targets or [],
        "versions": _versions(),
        "command": _command(settings),
    }


def left_out(config: RunConfig, source: SourceModel, splits: Splits) -> dict[str, int]:
    """Return how much of the user's data the run dropped or did not learn, by a description.

    `splits` are those from which the labels are learned, if the run learns any.
    """
    settings = config.settings
    counts = dict(splits.left_out)
    if settings.learns and settings.data is not None:
        learns_every_row = len(splits.examples) == splits.order.size and not source.task.needs_data
        if not learns_every_row:
            counts[HELD_OUT] = sum(len(source.task.labels(batch)) for batch in splits.validation)
        steps = max(phase.options.steps for phase in config.training_configs if not phase.distils)
        reached = steps * settings.batch_size
        counts["sequences that the steps did not reach"] = splits.order.size - reached
    return {what: count for what, count in counts.items() if count > 0}


def _quantized_sizes(model: nn.Module) -> tuple[int, int]:
    """Return the number of quantized weights, and the bytes of their codes and scales."""
    sizes = {}  # A tied weight counts once.
    for layer in quantized_layers(model).values():
        for name, weight in layer.named_parameters(recurse=False):
            if layer.spec.weight and name in layer.weight_names():
                sizes[weight] = packed_bytes(weight, layer.spec.weight)
    return sum(weight.numel() for weight in sizes), sum(sizes.values())


def _targets(settings: TrainSettings, model: nn.Module, saved: Path) -> list[str]:
    """Return those of the common runtimes that can hold a language model, which lies in `saved`."""
    tokenizer = load_processor(str(saved), "AutoTokenizer", settings.trust_remote_code)
    targets = []
    for target in ("gguf", "vllm"):
        with suppress(ValueError):  # Its library is not installed.
            if not exporter_for(target).problems(model, tokenizer):
                targets.append(target)
    return targets


def _schedule(config: RunConfig) -> list[str]:
    """Return a line for each of the first specs and for each change, if the formats changed."""
    if config.training is None or config.training.options.scheduled_plan is None:
        return []
    options = config.training.options
    records = config.formats["layers"].values()
    specs = Counter(str(LayerSpec.from_dict(record["spec"])) for record in records)
    lines = [f"from step 1, {count} layers: {spec}" for spec, count in specs.items()]
    for change in config.training.options.scheduled_plan.schedule:
        values = ", ".join(f"{name}={value}" for name, value in change.settings)
        step = change.steps_before(options.steps) + 1
        lines.append(f"from step {step}, in {change.pattern}: {values}")
    return lines


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def _command(settings: TrainSettings) -> str:
    """Return a command that repeats the run."""
    # These are given even at their defaults, since `--effort` would otherwise choose them anew.
    always_given = set(CHOSEN)
    if settings.finetune:
        always_given.add("qat_steps")
    values = {}
    for name, value in settings.record().items():
        is_default = value == TrainSettings.model_fields[name].default
        if name in always_given or not (is_default or name in _OF_ONE_ATTEMPT):
            values[name] = value
    return shlex.join(["qat", "train", *as_flags(values)])


def _operands(model: nn.Module) -> list[Operands]:
    """Return the format of each operand, for each set of layers that are alike in those."""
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
        Operands(layers=count, weights=weights, inputs=inputs, gradients=gradients)
        for (weights, inputs, gradients), count in layers.items()
    ]


def _bytes_in(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
