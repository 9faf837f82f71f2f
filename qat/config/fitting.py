"""Choosing the settings with which a run fits its memory and its disk, or refusing it."""

import importlib.util
import logging
import shutil
from collections.abc import Collection, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from qat.config.costs import Costs, Estimate
from qat.config.forecast import Forecast, describe_choices, gigabytes
from qat.config.options import training_configs
from qat.config.settings import TrainSettings
from qat.config.source import SourceModel
from qat.pipeline.layout import Layout, choose_layout, held_bytes
from qat.training.loop import usual_micro_batch

logger = logging.getLogger(__name__)

# A choice leaves so much room for the estimate's error, if any choice does.
_MARGIN = 1.1
_LEAST_COMPILED_SECONDS = 600  # of training

Choices = dict[str, Any]


def fit(costs: Costs, source: SourceModel) -> tuple[Layout, Forecast]:
    """Return where the model goes, and the forecast with the first choices that fit.

    Raises:
        ValueError: No choice fits the memory, or the disk has too little room.
    """
    settings = costs.settings
    machine = costs.machine
    parts = costs.outside_training()
    _check_stages_fit(settings, parts, machine.memory)
    footprint = costs.footprint()
    layout = choose_layout(machine.device, machine.memory, footprint)
    held = held_bytes(machine.device, layout, footprint)
    parts = [part._replace(memory=min(part.memory + held, machine.memory)) for part in parts]

    free_disk = _free_disk(Path(str(settings.output)))
    choices: Choices = {}
    if settings.trains:
        if not _can_cache_teacher(costs, source, free_disk):
            choices["cache_teacher"] = False
        choices = _fit_training(costs, choices)
        if settings.compile is None and _compiling_pays(costs, choices):
            choices["compile"] = True
        choices = {
            name: value for name, value in choices.items() if value != getattr(settings, name)
        }
    chosen = settings.model_copy(update=choices)
    for config in training_configs(chosen, costs.dtype):
        estimate = costs.training(config)
        if machine.device.type == "cpu" and layout.is_resident:  # There the snapshot counts too.
            estimate = estimate._replace(memory=estimate.memory + footprint.changes)
        parts.insert(0 if config.name == "tune" else -1, estimate)

    forecast = Forecast(
        parts=parts,
        disk=costs.disk(chosen),
        export=costs.export_bytes(),
        limit=machine.memory,
        choices=choices,
        is_resident=layout.is_resident,
    )
    _check_disk(forecast.disk, free_disk, settings.dry_run)
    return layout, forecast


def _compiling_pays(costs: Costs, choices: Choices) -> bool:
    """Return whether training is long, on a GPU, and fits with compiled blocks as it is."""
    machine = costs.machine
    is_split = machine.tp_size > 1 or machine.mode == "shard"
    if not machine.has_gpu or is_split or costs.settings.monitor_every:
        return False
    compiled = costs.settings.model_copy(update=choices | {"compile": True})
    parts = [costs.training(config) for config in training_configs(compiled, costs.dtype)]
    is_long = sum(part.seconds for part in parts) >= _LEAST_COMPILED_SECONDS
    return is_long and all(part.memory * _MARGIN <= machine.memory for part in parts)


def _check_stages_fit(settings: TrainSettings, parts: Sequence[Estimate], limit: int) -> None:
    largest = max(parts, key=lambda part: part.memory)
    if largest.memory <= limit:
        return
    ways_out = [f"--max-memory {gigabytes(largest.memory)}"]
    others_fit = all(part.memory <= limit for part in parts if part is not largest)
    if largest.name in settings.stages and others_fit:
        remaining = [name for name in settings.stages if name != largest.name]
        ways_out.insert(0, f"--stages {','.join(remaining) or 'rtn'}")
    raise _refusal(largest, limit, ways_out)


def _free_disk(output: Path) -> int:
    """Return the free bytes. What a stopped run has written counts, as the estimate covers it."""
    output = output.resolve()
    existing = next(folder for folder in (output, *output.parents) if folder.is_dir())
    written = sum(file.stat().st_size for file in (output / "work").rglob("*") if file.is_file())
    return shutil.disk_usage(existing).free + written


def _check_disk(needed: int, free: int, dry_run: bool) -> None:
    if needed <= free:
        return
    message = (
        f"the run needs about {gigabytes(needed)} of disk, and {gigabytes(free)} is free; make "
        "room, or choose an --output on another disk"
    )
    if not dry_run:
        raise ValueError(message)
    logger.warning("Here, %s.", message)


def _can_cache_teacher(costs: Costs, source: SourceModel, free_disk: int) -> bool:
    settings = costs.settings
    teachers = filter(None, (source.pretrained, source.other_teacher))
    if any(source.task.head(teacher.meta_model()) is None for teacher in teachers):
        return False
    has_begun = any(Path(str(settings.output), "work").rglob("teacher*"))
    nbytes = max(map(costs.teacher_bytes, training_configs(settings, costs.dtype)))
    return has_begun or nbytes <= free_disk / 2


def _fit_training(costs: Costs, fixed: Choices) -> Choices:
    """Return `fixed` with the first settings of training that fit. What the user gave stays."""
    settings = costs.settings
    limit = costs.machine.memory

    def estimate(choices: Choices) -> Estimate:
        configs = training_configs(settings.model_copy(update=choices), costs.dtype)
        return max(map(costs.training, configs), key=lambda part: part.memory)

    def first_to_fit(given: Collection[str]) -> Choices | None:
        candidates = [fixed | choices for choices in _candidates(costs, given)]
        needs = [estimate(choices).memory for choices in candidates]
        for margin in (_MARGIN, 1):
            for choices, need in zip(candidates, needs, strict=True):
                if need * margin <= limit:
                    return choices
        return None

    given = settings.model_fields_set
    choices = first_to_fit(given)
    if choices is not None:
        return choices

    estimates = [estimate(fixed | choices) for choices in _candidates(costs, given)]
    least = min(estimates, key=lambda part: part.memory)
    ways_out = [f"--max-memory {gigabytes(least.memory)}"]
    free_choices = first_to_fit(())
    if free_choices is not None:
        overruled = {
            name: value
            for name, value in free_choices.items()
            if name in given and value != getattr(settings, name)
        }
        ways_out.insert(0, describe_choices(overruled))
    elif settings.methods and not settings.finetune:
        ways_out.insert(0, f"--stages {','.join(settings.methods)}")
    raise _refusal(least, limit, ways_out)


def _candidates(costs: Costs, given: Collection[str]) -> Iterator[Choices]:
    """Yield settings of training, from those that change least to those that change most."""
    settings = costs.settings
    machine = costs.machine
    rows = -(-settings.batch_size // machine.replicas)
    usual = min(usual_micro_batch(settings.seq_len, machine.mode), rows)
    options: dict[str, list[object]] = {
        "trainable": ["all"],
        "optimizer": ["adamw"],
        "activation_checkpointing": [settings.activation_checkpointing, True],
        "micro_batch_size": [
            None,
            *(usual >> halvings for halvings in range(1, usual.bit_length())),
        ],
    }
    if not settings.from_scratch:
        options["trainable"] += ["lora", "scales"]
    if not machine.splits_model and importlib.util.find_spec("torchao") is not None:
        options["optimizer"].append("adamw-8bit")
    for name in ("trainable", "optimizer", "micro_batch_size"):
        if name in given and getattr(settings, name) is not None:
            options[name] = [getattr(settings, name)]
    for values in product(*options.values()):
        yield dict(zip(options, values, strict=True))


def _refusal(part: Estimate, limit: int, ways_out: Sequence[str]) -> ValueError:
    return ValueError(
        f"the step {part.name!r} needs about {gigabytes(part.memory)}, and there is "
        f"{limit / 1e9:.1f}GB; the nearest that would fit is {', or '.join(ways_out)}"
    )
