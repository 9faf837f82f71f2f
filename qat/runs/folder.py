"""A run's folder: where each file lies, reading and writing its records, and its lock."""

import glob
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Unpack

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from qat.config.settings import TrainSettings
from qat.reports.metrics import RunMetrics
from qat.runs.record import FORMAT, VERSION, RecordedInput, RunRecord, recorded_settings
from qat.storage.saved import RUN_SUBFOLDER
from qat.utils.batches import Inputs
from qat.utils.checksums import unseal
from qat.utils.files import MAX_RECORD_BYTES, check_version, read_settings, write_json

RECORD = "run.json"
METRICS = "metrics.json"
_HELD_OUT = "held_out.json"
_HELD_OUT_FORMAT, _HELD_OUT_VERSION = "qat-text", 1
_LOCK = ".lock"


class RunFolder:
    """The paths in a run's folder, and access to its records. Making one touches no file."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.model = self.path / RUN_SUBFOLDER
        self.tuned = self.path / "tuned"
        """The float model after `--finetune`."""
        self.plan = self.path / "plan.json"
        """The formats that `--target-size` has chosen."""
        self.work = self.path / "work"
        """What only resuming needs. It is removed when the run ends."""
        self.tuning = self.work / "tune"
        self.tuning_record = self.work / "tuning.json"
        self.samples = self.work / "samples.safetensors"
        self._lock = FileLock(self.path / _LOCK)
        self._created_folders: list[Path] = []

    @classmethod
    def around(cls, path: Path) -> "RunFolder | None":
        """Return the run whose folder is `path` or the parent of `path`, if there is one."""
        for folder in (cls(path), cls(path.parent)):
            if folder.read():
                return folder
        return None

    def float_model(self) -> str | None:
        """Return the name or folder of the float model that the run's model approximates."""
        settings = self.settings()
        if settings.finetune:
            return str(self.tuned)
        if settings.from_scratch:
            return None
        return settings.model

    def settings(self) -> TrainSettings:
        """Return the run's settings, with paths that hold in the present working directory."""
        settings = recorded_settings(self.record())
        new_places = {}
        for name, recorded in self.inputs().items():
            if recorded["path"] is None:
                continue
            as_given = Path(getattr(settings, name))
            if as_given.is_absolute() and is_local(str(as_given)):
                continue
            from_folder = os.path.normpath(self.path.resolve() / recorded["path"])
            if from_folder != os.path.normpath(as_given.absolute()) and is_local(from_folder):
                new_places[name] = from_folder
        return settings.model_copy(update=new_places)

    def started(self) -> datetime:
        """Return when the run began, which is the date that its chat template writes."""
        recorded = self.record().get("started")
        if recorded is None:
            return datetime.now()
        return datetime.fromisoformat(recorded)

    def inputs(self) -> dict[str, RecordedInput]:
        """Return what is recorded of each input, by the name of its setting."""
        return self.record().get("inputs", {})

    def path_to(self, place: str) -> str | None:
        """Return the path from this folder to a local input. It holds when both move together."""
        if not is_local(place):
            return None
        return os.path.relpath(place, self.path.resolve())

    def read_metrics(self) -> RunMetrics | None:
        """Return what `metrics.json` holds, which only a finished run has."""
        path = self.path / METRICS
        if not path.is_file():
            return None
        metrics: RunMetrics = read_settings(path, max_bytes=MAX_RECORD_BYTES)
        return metrics

    def read(self) -> RunRecord | None:
        """Return what `run.json` holds, or None if no run has been recorded here."""
        path = self.path / RECORD
        if not path.is_file():
            return None
        record: RunRecord = read_settings(path)
        check_version(record, FORMAT, VERSION, path)
        return record

    def record(self) -> RunRecord:
        """Return what `run.json` holds, or an empty record if there is no such file."""
        return self.read() or {}

    def update(self, **entries: Unpack[RunRecord]) -> None:
        """Add or replace entries of `run.json`, which then has today's version."""
        record = self.record()
        record["format"] = FORMAT
        record["version"] = VERSION
        write_json(self.path / RECORD, record | entries)

    def forget(self, *keys: str) -> None:
        """Remove entries of `run.json`."""
        remaining = {key: value for key, value in self.record().items() if key not in keys}
        write_json(self.path / RECORD, remaining)

    def write_held_out(self, batches: Sequence[Inputs]) -> None:
        """Store the evaluation batches if they are tokens. Images and sound are read again."""
        if any(value.is_floating_point() for batch in batches for value in batch.values()):
            return
        rows = [{key: value.tolist() for key, value in batch.items()} for batch in batches]
        contents = {"format": _HELD_OUT_FORMAT, "version": _HELD_OUT_VERSION, "batches": rows}
        write_json(self.path / _HELD_OUT, contents, indent=None)

    def read_held_out(self) -> list[dict[str, Tensor]] | None:
        """Return the batches on which the run was scored, if they are stored."""
        path = self.path / _HELD_OUT
        if not path.is_file():
            return None
        stored = read_settings(path, max_bytes=2**30)
        check_version(stored, _HELD_OUT_FORMAT, _HELD_OUT_VERSION, path)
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
        """Make the folder, and return whether it is new. Of several callers, one gets True."""
        missing = [path for path in (self.path, *self.path.parents) if not path.exists()]
        try:
            self.path.mkdir(parents=True)
        except FileExistsError:
            return False
        self._created_folders = missing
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
                for path in self._created_folders:
                    path.rmdir()
        self._lock.release()

    def _is_empty(self) -> bool:
        return self.path.is_dir() and all(map(_is_scrap, self.path.iterdir()))

    def _remove_scraps(self) -> None:
        for scrap in list(self.path.glob("**/.*.partial")):
            shutil.rmtree(scrap, ignore_errors=True)


def is_local(place: str) -> bool:
    """Return whether `place` names a file or a folder, or is a glob that matches any."""
    return Path(place).exists() or any(glob.iglob(place, recursive=True))  # noqa: PTH207


def _is_scrap(path: Path) -> bool:
    """Return whether this is the lock's file, or the draft of a write that was killed."""
    return path.name == _LOCK or (path.name.startswith(".") and path.name.endswith(".partial"))
