"""A run's folder: its settings, its record of finished work, and its lock."""

import shutil
import time
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from qat.runs.settings import TrainSettings
from qat.utils.batches import Inputs
from qat.utils.files import check_version, read_settings, write_json

FORMAT, VERSION = "qat-run", 3  # earlier ones have fewer settings, and 1 no model's fingerprint
RECORD, METRICS = "run.json", "metrics.json"
_HELD_OUT, _TEXT = "held_out.json", "qat-text"
# These may differ when a run is resumed. They decide how the work is done, not what it is.
# The first few stay as they were unless they are given again.
_LASTING = {
    "checkpoint_every",
    "eval_every",
    "log_with",
    "micro_batch_size",
    "activation_checkpointing",
    "policies",
    "low_bit_products",
    "cache_teacher",
    "max_memory",
}
_FREE = _LASTING | {
    "device",
    "output",
    "resume",
    "stop_after",
    "backend",
    "parallel",
    "tp_size",
    "dry_run",
}


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.work = self.path / "work"  # goes when the run ends
        self.tuned = self.path / "tuned"
        self.tuning, self.tuning_record = self.work / "tune", self.work / "tuning.json"
        self._lock = FileLock(self.path / ".lock")

    @classmethod
    def around(cls, path: Path) -> "RunFolder | None":
        """The run that `path` is, or is a part of."""
        return next((f for f in map(cls, (path, path.parent)) if f.read()), None)

    def float_model(self) -> str | None:
        """The name or folder of the model that the run's follows."""
        settings = recorded_settings(self.read() or {})
        if settings.finetune:
            return str(self.tuned)
        return None if settings.from_scratch else settings.model

    def read(self) -> dict[str, Any] | None:
        if not (self.path / RECORD).is_file():
            return None
        record: dict[str, Any] = read_settings(self.path / RECORD)
        check_version(record, FORMAT, VERSION, self.path / RECORD)
        return record

    def update(self, **entries: object) -> None:
        record = (self.read() or {}) | {"format": FORMAT, "version": VERSION}
        write_json(self.path / RECORD, record | entries)

    def check_unchanged(self, **fingerprints: object) -> None:
        record = self.read() or {}
        for name, found in fingerprints.items():
            if record.get(name, found) != found:
                raise ValueError(f"the {name} has changed since the run in {self.path} began")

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

    def check_unused(self) -> None:
        """Scraps of a run that was killed before its first record do not count."""
        if self.path.exists() and (
            self.path.is_file() or not all(map(_scrap, self.path.iterdir()))
        ):
            way_out = "--resume to go on, or " if (self.path / RECORD).exists() else ""
            raise ValueError(f"{self.path} is in use; pass {way_out}a new or empty --output")

    def claim(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise ValueError(f"another run is working in {self.path}") from None
        self._remove_scraps()

    def tidy(self) -> None:
        """Leave only what a finished run holds."""
        self._remove_scraps()
        shutil.rmtree(self.work, ignore_errors=True)

    def release(self) -> None:
        self._lock.release()

    def _remove_scraps(self) -> None:
        for scrap in list(self.path.glob("**/.*.partial")):
            shutil.rmtree(scrap, ignore_errors=True)


def new_name(model: str) -> str:
    name = f"runs/{Path(model).name}-{time.strftime('%Y%m%d-%H%M%S')}"
    return next(free for n in count() if not Path(free := name + f"-{n}" * bool(n)).exists())


def recorded_settings(record: dict[str, Any]) -> TrainSettings:
    implied = {"task": "causal-lm", "shuffle": False}  # by version 1
    return TrainSettings.checked(implied | record["settings"])


def settle(settings: TrainSettings) -> TrainSettings:
    """The settings with their folder named and checked. A resumed run gets its recorded ones."""
    if settings.output is None:
        settings = settings.model_copy(update={"output": new_name(settings.model)})
    folder = RunFolder(str(settings.output))
    record = folder.read() if settings.resume else None
    if record is None:
        folder.check_unused()
        return settings.with_length()
    given = settings.model_dump(exclude_unset=True)
    if given.get("mixed_precision") == "auto":
        del given["mixed_precision"]
    before = recorded_settings(record).record()
    recorded = {k: v for k, v in before.items() if k not in _FREE}
    differences = [
        f"--{name.replace('_', '-')} was {recorded[name]}, not {value}"
        for name, value in given.items()
        if recorded.get(name, value) != value
    ]
    if differences:
        raise ValueError(f"cannot resume {folder.path}: {'; '.join(differences)}")
    return TrainSettings.checked(recorded | {k: before[k] for k in _LASTING} | given)


def _scrap(path: Path) -> bool:
    return path.name == ".lock" or (path.name.startswith(".") and path.name.endswith(".partial"))
