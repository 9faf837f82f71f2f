"""A run's folder: its settings, its record of finished work, and its lock."""

import glob
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from qat.config.settings import TrainSettings
from qat.storage.saved import RUN_SUBFOLDER
from qat.utils.batches import Inputs
from qat.utils.checksums import unseal
from qat.utils.files import check_version, read_settings, write_json

# Up to version 3 it has no `inputs`, and holds the stages' results, which `work/stages.json` now
# does. Versions 1 and 2 have fewer settings, and 1 no model's fingerprint.
FORMAT, VERSION = "qat-run", 4
RECORD, METRICS = "run.json", "metrics.json"
_HELD_OUT, _TEXT = "held_out.json", "qat-text"
_LOCK = ".lock"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.work = self.path / "work"  # goes when the run ends
        self.model = self.path / RUN_SUBFOLDER
        self.tuned = self.path / "tuned"
        self.tuning, self.tuning_record = self.work / "tune", self.work / "tuning.json"
        self.samples = self.work / "samples.safetensors"
        self.plan = self.path / "plan.json"  # what --target-size has chosen
        self._lock = FileLock(self.path / _LOCK)
        self._created: list[Path] = []

    @classmethod
    def around(cls, path: Path) -> "RunFolder | None":
        """The run that `path` is, or is a part of."""
        return next((f for f in map(cls, (path, path.parent)) if f.read()), None)

    def float_model(self) -> str | None:
        """The name or folder of the model that the run's follows."""
        settings = self.settings()
        if settings.finetune:
            return str(self.tuned)
        return None if settings.from_scratch else settings.model

    def settings(self) -> TrainSettings:
        """Return the run's settings, with paths that hold in the present working directory."""
        settings = recorded_settings(self.read() or {})
        places = {}
        for name, recorded in self.inputs().items():
            if recorded["path"] is None:
                continue
            given = Path(getattr(settings, name))
            beside = os.path.normpath(self.path.resolve() / recorded["path"])
            stays = os.path.normpath(given.absolute()) == beside
            stays |= given.is_absolute() and is_local(str(given))
            if not stays and is_local(beside):
                places[name] = beside
        return settings.model_copy(update=places)

    def started(self) -> datetime:
        """Return when the run began, which is the date that its chat template writes."""
        recorded = (self.read() or {}).get("started")
        if recorded is None:
            return datetime.now()
        return datetime.fromisoformat(recorded)

    def inputs(self) -> dict[str, dict[str, Any]]:
        """Return the `digest`, hub `commit` and `path` of each input, by its setting's name."""
        return dict((self.read() or {}).get("inputs", {}))

    def path_to(self, place: str) -> str | None:
        """Return the path from this folder to a local input. It holds when both move together."""
        if not is_local(place):
            return None
        return os.path.relpath(place, self.path.resolve())

    def read_metrics(self) -> dict[str, Any] | None:
        """Return what `metrics.json` holds, which only a finished run has."""
        if not (self.path / METRICS).is_file():
            return None
        return dict(read_settings(self.path / METRICS, max_bytes=2**28))

    def read(self) -> dict[str, Any] | None:
        if not (self.path / RECORD).is_file():
            return None
        record: dict[str, Any] = read_settings(self.path / RECORD)
        check_version(record, FORMAT, VERSION, self.path / RECORD)
        return record

    def update(self, **entries: object) -> None:
        record = (self.read() or {}) | {"format": FORMAT, "version": VERSION}
        write_json(self.path / RECORD, record | entries)

    def forget(self, *keys: str) -> None:
        record = self.read() or {}
        write_json(self.path / RECORD, {key: record[key] for key in record if key not in keys})

    def write_held_out(self, batches: Sequence[Inputs]) -> None:
        """Only tokens are kept. Images and sound are read again from the data."""
        if any(value.is_floating_point() for batch in batches for value in batch.values()):
            return
        rows = [{key: value.tolist() for key, value in batch.items()} for batch in batches]
        write_json(self.path / _HELD_OUT, {"format": _TEXT, "version": 1, "batches": rows}, None)

    def read_held_out(self) -> list[dict[str, Tensor]] | None:
        if not (self.path / _HELD_OUT).is_file():
            return None
        stored = read_settings(self.path / _HELD_OUT, max_bytes=2**30)
        check_version(stored, _TEXT, 1, self.path / _HELD_OUT)
        return [
            {key: torch.tensor(value) for key, value in row.items()} for row in stored["batches"]
        ]

    def check_available(self, resume: bool) -> None:
        """Refuse a folder that holds anything but a run to `resume`.

        Scraps of a run that was killed before its first record do not count.
        """
        has_run = (self.path / RECORD).is_file()
        if (resume and has_run) or not self.path.exists() or self._is_empty():
            return
        way_out = "a new or empty --output"
        if has_run:
            way_out = f"--resume to go on, or {way_out}"
        raise ValueError(f"{self.path} is in use; pass {way_out}")

    def create(self) -> bool:
        """Make the folder, and return whether it is new. Of several callers, only one finds so."""
        missing = [path for path in (self.path, *self.path.parents) if not path.exists()]
        try:
            self.path.mkdir(parents=True)
        except FileExistsError:
            return False
        self._created = missing
        return True

    def claim(self) -> None:
        """Lock the folder against other runs, until `release` or the end of this process."""
        self.create()
        with suppress(Timeout):
            self._lock.acquire(timeout=0)
        # A refused run removes the lock's file, and a lock on a removed file excludes nobody.
        if not (self._lock.is_locked and (self.path / _LOCK).exists()):
            self._lock.release()
            raise ValueError(f"another run is working in {self.path}")
        self._remove_scraps()

    def tidy(self) -> None:
        """Leave only what a finished run holds."""
        self._remove_scraps()
        shutil.rmtree(self.work, ignore_errors=True)
        unseal(self.plan)

    def release(self) -> None:
        """Unlock the folder. If nothing was written to it, leave no trace of the claim."""
        if not self._lock.is_locked:
            return
        if self._is_empty():
            self._remove_scraps()
            (self.path / _LOCK).unlink(missing_ok=True)
            with suppress(OSError):  # Another run may have its folder in the same new parent.
                for path in self._created:
                    path.rmdir()
        self._lock.release()

    def _is_empty(self) -> bool:
        return self.path.is_dir() and all(map(_scrap, self.path.iterdir()))

    def _remove_scraps(self) -> None:
        for scrap in list(self.path.glob("**/.*.partial")):
            shutil.rmtree(scrap, ignore_errors=True)


def recorded_settings(record: dict[str, Any]) -> TrainSettings:
    implied = {"task": "causal-lm", "shuffle": False}  # by version 1
    return TrainSettings.checked(implied | record["settings"])


def is_local(place: str) -> bool:
    """Return whether `place` names a file or a folder, or is a glob that matches any."""
    return Path(place).exists() or any(glob.iglob(place, recursive=True))  # noqa: PTH207


def _scrap(path: Path) -> bool:
    return path.name == _LOCK or (path.name.startswith(".") and path.name.endswith(".partial"))
