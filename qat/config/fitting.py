"""Choosing the settings with which a run fits its memory and its disk, and saying what it costs."""

import importlib.util
import logging
import math
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qat.config.costs import Costs, Estimate
from qat.config.settings import TrainSettings, as_flags
from qat.config.subject import Subject
from qat.training.loop import usual_micro_batch
from qat.training.world import World
from qat.utils.tables import table

if TYPE_CHECKING:
    from transformers import PreTrainedModel


logger = logging.getLogger(__name__)

_MARGIN = 1.1  # a choice leaves so much room for the estimate's error, if any choice does


@dataclass(frozen=True)
class Forecast:
    parts: list[Estimate]
    disk: int
    export: int | None
    limit: int
    choices: dict[str, Any]
    """The settings that were changed to make it fit."""

    @property
    def memory(self) -> int:
        return max(part.memory for part in self.parts)

    def __str__(self) -> str:
        memory, limit, disk = map(gigabytes, (self.memory, self.limit, self.disk))
        chose = f" Chose {_flags(self.choices)}." if self.choices else ""
        return f"This needs about {memory} of the {limit} of memory, and {disk} of disk.{chose}"

    def as_dict(self) -> dict[str, Any]:
        return {
            "memory": self.memory,
            "max_memory": self.limit,
            "disk": self.disk,
            "export": self.export,
            "seconds": sum(part.seconds for part in self.parts),
            "stages": {p.name: {"memory": p.memory, "seconds": p.seconds} for p in self.parts},
            "choices": self.choices,
        }


def fit(
    settings: TrainSettings, subject: Subject, outline: "PreTrainedModel", world: World
) -> Forecast:
    """The forecast with the first choices that fit. Raises if none does."""
    costs, limit = Costs(settings, subject, outline, world), subject.store.memory
    path = Path(str(settings.output)).resolve()
    room = shutil.disk_usage(next(p for p in (path, *path.parents) if p.is_dir())).free
    room += sum(file.stat().st_size for file in (path / "work").rglob("*") if file.is_file())

    parts = [*costs.before_training(), costs.saving()]
    if (largest := max(parts, key=lambda part: part.memory)).memory > limit:
        without = [name for name in settings.stages if name != largest.name]
        rest = max(part.memory for part in parts if part is not largest)
        helps = without != settings.stages and rest <= limit
        way_out = f"--stages {','.join(without) or 'rtn'}, or " * helps
        raise _refusal(largest, limit, f"{way_out}--max-memory {gigabytes(largest.memory)}")
    chosen = settings
    if settings.phases:
        too_large = max(map(costs.teacher_bytes, settings.phases)) > room / 2
        too_large &= not any((path / "work").rglob("teacher*"))
        teachers = filter(None, (subject.source, subject.teacher_source))
        if too_large or any(subject.task.head(t.meta_model()) is None for t in teachers):
            chosen = settings.model_copy(update={"cache_teacher": False})
        chosen = _fit_training(chosen, settings.model_fields_set, costs, limit)
        for phase in chosen.phases:
            parts.insert(0 if phase.finetune else -1, costs.training(phase))
    choices = {name: value for name, value in chosen if value != getattr(settings, name)}
    forecast = Forecast(parts, costs.disk(chosen), costs.export_bytes(), limit, choices)
    if forecast.disk > room:
        message = (
            f"the run needs about {gigabytes(forecast.disk)} of disk, and {gigabytes(room)} is "
            "free; make room, or choose an --output on another disk"
        )
        if not settings.dry_run:
            raise ValueError(message)
        logger.warning("Here, %s.", message)
    return forecast


def forecast_table(forecast: Mapping[str, Any]) -> str:
    """Of what `Forecast.as_dict` gives."""
    parts = {**forecast["stages"], "all": forecast}
    rows = [(name, gigabytes(p["memory"]), duration(p["seconds"])) for name, p in parts.items()]
    lines = [
        table(("stage", "peak memory", "rough time"), rows),
        "",
        f"Disk: {gigabytes(forecast['disk'])}",
    ]
    if forecast["export"] is not None:
        lines.append(f"Export: {forecast['export'] / 1e6:,.1f} MB")
    return "\n".join(lines)


class Clock:
    """Tells the time left, and corrects the forecast by the pace so far."""

    def __init__(self, forecast: Forecast) -> None:
        self._parts = {part.name: part.seconds for part in forecast.parts}
        # Every stage is followed by its share of the evaluation.
        self._parts.pop("sample text", None)
        evaluation = self._parts.pop("evaluate") / (len(self._parts) + 1)
        self._parts = {name: seconds + evaluation for name, seconds in self._parts.items()}
        self._first: tuple[float, float] | None = None

    def announce(self, stage: str) -> None:
        names, now = list(self._parts), time.perf_counter()
        left = sum(self._parts[name] for name in names[names.index(stage) :])
        self._first = start, at_start = self._first or (now, left)
        # The forecast counts as if it had held for a while. On a machine that was busy when it was
        # made, it is far too long, so that while is no longer than what has been seen since.
        held = min(at_start / 10, max(now - start, 60))
        pace = (now - start + held) / (at_start - left + held)
        logger.info("Starting %s. Time left in all: roughly %s.", stage, duration(left * pace))


def gigabytes(nbytes: float) -> str:
    """Rounded up, and as `--max-memory` reads it."""
    return f"{math.ceil(nbytes / 1e8) / 10:.1f}GB"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _fit_training(
    settings: TrainSettings, named: set[str], costs: Costs, limit: int
) -> TrainSettings:
    def most(candidate: TrainSettings) -> Estimate:
        return max(map(costs.training, candidate.phases), key=lambda estimate: estimate.memory)

    def first_to_fit(fixed: set[str]) -> TrainSettings | None:
        needs = [(s, most(s).memory) for s in _candidates(settings, fixed, costs)]
        return next((s for m in (_MARGIN, 1) for s, need in needs if need * m <= limit), None)

    if chosen := first_to_fit(named):
        return chosen
    least = min(map(most, _candidates(settings, named, costs)), key=lambda e: e.memory)
    ways_out = [f"--max-memory {gigabytes(least.memory)}"]
    if other := first_to_fit(set()):
        ways_out.insert(
            0, _flags({k: v for k, v in other if k in named and v != getattr(settings, k)})
        )
    elif settings.methods and not settings.finetune:
        ways_out.insert(0, f"--stages {','.join(settings.methods)}")
    raise _refusal(least, limit, ", or ".join(ways_out))


def _candidates(settings: TrainSettings, named: set[str], costs: Costs) -> Iterator[TrainSettings]:
    """From what changes least to what changes most. What was `named` stays."""
    world = costs.world
    usual = usual_micro_batch(settings.seq_len, world.mode)
    usual = min(usual, -(-settings.batch_size // costs.replicas))
    has_8_bits = not world.splits_model and importlib.util.find_spec("torchao") is not None
    options: dict[str, Sequence[object]] = {
        "trainable": ["all"] if settings.from_scratch else ["all", "lora", "scales"],
        "optimizer": ["adamw", "adamw-8bit"][: 1 + has_8_bits],
        "activation_checkpointing": [settings.activation_checkpointing, True],
        "micro_batch_size": [None, *(usual >> n for n in range(1, usual.bit_length()))],
    }
    for name in named & options.keys() - {"activation_checkpointing"}:
        options[name] = [getattr(settings, name)] if getattr(settings, name) else options[name]
    for values in product(*options.values()):
        yield settings.model_copy(update=dict(zip(options, values, strict=True)))


def _flags(settings: Mapping[str, object]) -> str:
    return " ".join(as_flags({k: 1 if v is None else v for k, v in settings.items()}))


def _refusal(part: Estimate, limit: int, way_out: str) -> ValueError:
    return ValueError(
        f"the step {part.name!r} needs about {gigabytes(part.memory)}, and there is "
        f"{limit / 1e9:.1f}GB; the nearest that would fit is {way_out}"
    )
