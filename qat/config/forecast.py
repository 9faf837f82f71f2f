"""What a run says that it will take, and the time that is left as it goes."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qat.config.costs import Estimate
from qat.config.settings import as_flags
from qat.utils.tables import table

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Forecast:
    parts: list[Estimate]
    disk: int
    export: int | None
    limit: int
    choices: dict[str, Any]
    """The settings that were changed to make it fit."""
    is_resident: bool = False

    @property
    def memory(self) -> int:
        return max(part.memory for part in self.parts)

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

    def as_dict(self) -> dict[str, Any]:
        return {
            "memory": self.memory,
            "max_memory": self.limit,
            "disk": self.disk,
            "export": self.export,
            "seconds": sum(part.seconds for part in self.parts),
            "stages": {p.name: {"memory": p.memory, "seconds": p.seconds} for p in self.parts},
            "choices": self.choices,
            "resident": self.is_resident,
        }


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
        if stage not in self._parts:
            return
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


def describe_choices(choices: Mapping[str, object]) -> str:
    """Return the flags that give these settings. A micro-batch of None stands for the least."""
    return " ".join(
        as_flags({name: 1 if value is None else value for name, value in choices.items()})
    )
