"""Finding the work files of a stopped run that are damaged, so that the run makes them again.

What was computed from a damaged file goes with it. Another machine would not make that file again
bit for bit, and the later work would then not fit it.
"""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from qat.methods import METHODS
from qat.pipeline.checkpoints import PROGRESS, Progress
from qat.pipeline.stage import Scores, StageResult
from qat.runs.continuing import EarlierRun
from qat.runs.folder import RunFolder
from qat.storage.saved import WEIGHTS
from qat.utils.checksums import checksum, damaged_files, is_damaged, matches, remove_sealed, seal

logger = logging.getLogger(__name__)

_STAGES = ("rounded", EarlierRun.name, *METHODS.names, "train")


def recover(folder: RunFolder) -> None:
    """Check every work file of a stopped run, and remove what cannot be trusted."""
    _migrate_results(folder)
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
    if folder.record().get("tuned"):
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
    recorded = folder.record().get("tuned")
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


def _migrate_results(folder: RunFolder) -> None:
    """Move the stages' results out of `run.json`, which held them up to version 3."""
    record = folder.record()
    if "results" not in record:
        return
    results = []
    for name, entry in record["results"].items():
        if "skipped" in entry:
            results.append(StageResult(name, kept=False, skipped=entry["skipped"]))
        elif name not in ("float", "source", "train"):  # Those are measured again.
            figures = dict(entry)
            seconds = figures.pop("seconds", 0.0)
            kept = figures.pop("kept", True)
            scores = Scores(figures.pop("validation"), figures)
            results.append(StageResult(name, seconds, scores=scores, kept=kept))
    Progress(results, record["current"], record["best"]).write(folder.work)
    folder.forget("results", "current", "best")
    for activations in list(folder.work.glob("*/outputs-*")):
        remove_sealed(activations)


def _check_stages(folder: RunFolder) -> None:
    """Remove damaged stages. If one was kept, all go, since those before it are not stored."""
    if is_damaged(folder.work / PROGRESS):
        _report([folder.work / PROGRESS])
        _forget_stages(folder)
    progress = Progress.read(folder.work)
    if progress.saved is not None:
        if not matches(folder.model / WEIGHTS, progress.saved):
            _report([folder.model / WEIGHTS])
            _forget_stages(folder)
        return
    for name in _STAGES:
        stage = folder.work / name
        damaged = damaged_files(stage)
        is_kept = name in (progress.current, progress.best)
        if is_kept and not stage.is_dir():
            damaged = [stage]
        _report(damaged)
        if damaged and is_kept:
            _forget_stages(folder)
            return
        if damaged:
            shutil.rmtree(stage)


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
    """Have the run tune again. The stages go too, since they build on the tuned model."""
    _forget_stages(folder)
    for cache in list(folder.work.glob("teacher*")):
        shutil.rmtree(cache)
    remove_sealed(folder.tuning_record)
    folder.forget("tuned")


def _forget_stages(folder: RunFolder) -> None:
    for checkpoint in list(folder.work.glob("step-*")):
        shutil.rmtree(checkpoint)
    remove_sealed(folder.work / PROGRESS)
    for name in _STAGES:
        shutil.rmtree(folder.work / name, ignore_errors=True)


def _report(damaged: Sequence[Path]) -> None:
    if damaged:
        logger.warning("%s is damaged, so it and what follows from it are made again.", damaged[0])
