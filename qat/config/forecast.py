"""The forecast of a run's memory, disk and time, and the time that is left as it goes."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from qat.config.base import as_flags
from qat.config.costs import Estimate
from qat.utils.tables import table

logger = logging.getLogger(__name__)


class StageCost(TypedDict):
    """The peak bytes of one stage on the device, and roughly how long it takes."""

    memory: int
    seconds: float


class DryRun(TypedDict):
    """The result of a dry run: a `Forecast` as plain data. Sizes are in bytes."""

    memory: int
    max_memory: int
    disk: int
    export: int | None
    seconds: float
    stages: dict[str, StageCost]
    choices: dict[str, Any]
    resident: bool


@dataclass(frozen=True)
class Forecast:
    """What a run is expected to take. Sizes are in bytes."""

    parts: list[Estimate]
    disk: int
    export: int | None
    limit: int
    """The memory that each process may use."""
    choices: dict[str, Any]
    """The settings that were changed to make the run fit."""
    is_resident: bool = False

    @property
    def memory(self) -> int:
        """The peak over all stages."""
        return max(part.memory for part in self.parts)

    @property
    def closing_seconds(self) -> float:
        """The time after training's last step: one evaluation, saving and the report."""
        seconds = {part.name: part.seconds for part in self.parts}
        return seconds["evaluate"] / (len(seconds) - 1) + self.parts[-1].seconds

    def __str__(self) -> str:
        sentences = [
            f"This needs about {gigabytes(self.memory)} of the {gigabytes(self.limit)} of memory, "
            f"and at most {gigabytes(self.disk)} of disk."
        ]
        if self.is_resident:
            sentences.append("The model stays on the device.")
        else:
            sentences.append("The model is streamed, a block at a time.")
        if self.choices:
            sentences.append(f"Chose {describe_choices(self.choices)}.")
        return " ".join(sentences)

    def as_dict(self) -> DryRun:
        stages = {
            part.name: StageCost(memory=part.memory, seconds=part.seconds) for part in self.parts
        }
        return {
            "memory": self.memory,
            "max_memory": self.limit,
            "disk": self.disk,
            "export": self.export,
            "seconds": sum(part.seconds for part in self.parts),
            "stages": stages,
            "choices": self.choices,
            "resident": self.is_resident,
        }


def forecast_table(forecast: DryRun) -> str:
    """Return the text that `--dry-run` prints."""
    total = StageCost(memory=forecast["memory"], seconds=forecast["seconds"])
    costs = forecast["stages"] | {"all": total}
    rows = [
        (name, gigabytes(cost["memory"]), duration(cost["seconds"])) for name, cost in costs.items()
    ]
    lines = [
        table(("stage", "peak memory", "rough time"), rows),
        "",
        f"Disk: {gigabytes(forecast['disk'])}",
    ]
    if forecast["export"] is not None:
        lines.append(f"Export: {forecast['export'] / 1e6:,.1f} MB")
    return "\n".join(lines)


class Clock:
    """Logs the time that is left, which is the forecast corrected by the pace so far."""

    def __init__(self, forecast: Forecast) -> None:
        seconds = {part.name: part.seconds for part in forecast.parts}
        seconds.pop("sample text", None)  # That is over before the first stage starts.
        # The float model is evaluated once, and so is the result of each stage.
        all_evaluations = seconds.pop("evaluate")
        one_evaluation = all_evaluations / (len(seconds) + 1)
        self._seconds = {name: stage + one_evaluation for name, stage in seconds.items()}
        self._start: float | None = None
        self._left_at_start = 0.0

    def announce(self, stage: str) -> None:
        """Log that `stage` starts, and how long it and the later stages will take."""
        if stage not in self._seconds:
            return
        now = time.perf_counter()
        names = list(self._seconds)
        left = sum(self._seconds[name] for name in names[names.index(stage) :])
        if self._start is None:
            self._start = now
            self._left_at_start = left
        elapsed = now - self._start
        expected = self._left_at_start - left

        # The pace has a prior: a stretch of time in which the forecast was right. A forecast that
        # was made on a busy machine is far too long, so that stretch is no longer than `elapsed`.
        prior = min(self._left_at_start / 10, max(elapsed, 60))
        pace = (elapsed + prior) / (expected + prior)
        logger.info("Starting %s. Time left in all: roughly %s.", stage, duration(left * pace))


def gigabytes(nbytes: float) -> str:
    """Return a size, rounded up, in a form that `--max-memory` reads."""
    return f"{math.ceil(nbytes / 1e8) / 10:.1f}GB"


def duration(seconds: float) -> str:
    """Return a time in seconds, minutes or hours, whichever reads best."""
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def describe_choices(choices: Mapping[str, object]) -> str:
    """Return the flags that give these settings. A micro-batch of None stands for the least."""
    values = {name: 1 if value is None else value for name, value in choices.items()}
    return " ".join(as_flags(values))
