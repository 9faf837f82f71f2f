"""Counting the bytes that a whole run sends to the stand-in device. It needs its own process."""

import json
from pathlib import Path

import qat
import stand_in


def uploads(runs, result):
    """Writes, for each run's settings, its uploads over the size of its checkpoint.

    A run whose `max_memory` is "least" gets just what its forecast asks for, and so is streamed.
    """
    stand_in.install()
    stand_in.use_kernels(True)
    found = []
    for settings in runs:
        if settings.get("max_memory") == "least":
            settings = settings | {"max_memory": least_memory(settings)}
        is_resident = qat.train(**settings, dry_run=True)["resident"]
        before = stand_in.uploaded
        qat.train(**settings)
        size = sum(path.stat().st_size for path in Path(settings["model"]).glob("*.safetensors"))
        found.append({"resident": is_resident, "ratio": (stand_in.uploaded - before) / size})
    Path(result).write_text(json.dumps(found))


def least_memory(settings):
    """To within 200 KB, by bisection."""
    refused, enough = 600_000_000, 1_600_000_000
    while enough - refused > 200_000:
        middle = (refused + enough) // 2
        try:
            qat.train(**settings | {"max_memory": middle}, dry_run=True)
            enough = middle
        except ValueError:
            refused = middle
    return enough
