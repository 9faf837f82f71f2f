"""Finding the work files of a stopped run that are damaged, so that the run makes them again.

What was computed from a damaged file goes with it. Another machine would not make that file again
bit for bit, and the later work would then not fit it.
"""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from qat.methods import METHODS
from qat.runs.folder import RunFolder
from qat.storage.stores import drop_damaged_commits
from qat.utils.checksums import checksum, damaged_files, is_damaged, matches, remove_sealed, seal

logger = logging.getLogger(__name__)


def recover(folder: RunFolder) -> None:
    """Check every work file of a stopped run, and remove what cannot be trusted."""
    _check_samples(folder)
    _check_tuned_model(folder)
    if is_damaged(folder.plan):
        _report([folder.plan])
        _forget_stages(folder)
        remove_sealed(folder.plan)
    _check_stages(folder)
    for phase in (folder.tuning, folder.work):
        _check_training(phase)


def seal_tuned_model(folder: RunFolder) -> None:
    """Record the checksums of `tuned/`. They go in `run.json`, since that folder is the user's."""
    if (folder.read() or {}).get("tuned"):
        return
    seal(folder.tuning_record)
    files = (path for path in sorted(folder.tuned.rglob("*")) if path.is_file())
    folder.update(tuned={str(path.relative_to(folder.tuned)): checksum(path) for path in files})


def _check_samples(folder: RunFolder) -> None:
    if not is_damaged(folder.samples):
        return
    _report([folder.samples])
    _forget_tuning(folder)
    remove_sealed(folder.plan)
    folder.forget("data", "tokens")  # These digests cover the sampled text.
    shutil.rmtree(folder.work)


def _check_tuned_model(folder: RunFolder) -> None:
    recorded = (folder.read() or {}).get("tuned")
    if recorded:
        files = {folder.tuned / name: expected for name, expected in recorded.items()}
        damaged = [path for path, expected in files.items() if not matches(path, expected)]
    else:
        damaged = damaged_files(folder.tuned)
    if is_damaged(folder.tuning_record):
        damaged.append(folder.tuning_record)
    if damaged:
        _report(damaged)
        _forget_tuning(folder)


def _check_stages(folder: RunFolder) -> None:
    record = folder.read() or {}
    kept = {record.get("current"), record.get("best")}
    for name in ("rounded", *METHODS.names):
        stage = folder.work / name
        if name not in kept:
            _report(drop_damaged_commits(stage))
            continue
        damaged = damaged_files(stage)
        if not stage.is_dir():
            damaged = [stage]
        if damaged:  # The stages that this one was made from are no longer stored.
            _report(damaged)
            _forget_stages(folder)
            return


def _check_training(phase: Path) -> None:
    for cache in phase.glob("teacher*"):
        damaged = damaged_files(cache)
        _report(damaged)
        for path in damaged:
            remove_sealed(path)
    for checkpoint in list(phase.glob("step-*")):
        damaged = damaged_files(checkpoint)
        _report(damaged)
        if damaged:
            shutil.rmtree(checkpoint)


def _forget_tuning(folder: RunFolder) -> None:
    """The tuned model is the source of the stages, and their teacher."""
    _forget_stages(folder)
    for cache in list(folder.work.glob("teacher*")):
        shutil.rmtree(cache)
    remove_sealed(folder.tuning_record)
    folder.forget("tuned")


def _forget_stages(folder: RunFolder) -> None:
    for checkpoint in list(folder.work.glob("step-*")):
        shutil.rmtree(checkpoint)
    folder.forget("results", "current", "best")
    for name in ("rounded", *METHODS.names):
        shutil.rmtree(folder.work / name, ignore_errors=True)


def _report(damaged: Sequence[Path]) -> None:
    if damaged:
        logger.warning("%s is damaged, so it and what follows from it are made again.", damaged[0])
