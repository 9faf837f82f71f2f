"""Giving a run a folder that no other run can work in."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from qat.runs.folder import RunFolder
from qat.training.world import World


@contextmanager
def claimed_folder(
    output: str | None, model: str, world: World, resume: bool = False, dry_run: bool = False
) -> Iterator[RunFolder]:
    """Yield the folder `output`, or a new one that is named after `model`.

    The first process holds its lock from the moment that it is checked. If the block writes nothing
    to a new folder, that is removed again. A dry run only checks.
    """
    claimed: list[RunFolder] = []

    def claim() -> Path:
        folder = _chosen_folder(output, model, dry_run)
        claimed.append(folder)
        folder.check_available(resume)  # No lock is put in a folder that is not ours.
        if not dry_run:
            folder.claim()
            folder.check_available(resume)  # Another run may have come and gone in between.
        return folder.path

    try:
        yield RunFolder(world.on_rank_zero(claim))
    finally:
        for folder in claimed:
            folder.release()


def _chosen_folder(output: str | None, model: str, dry_run: bool) -> RunFolder:
    if output is not None:
        return RunFolder(output)
    stem = f"runs/{Path(model).name}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder, numbers = RunFolder(stem), count(1)
    while folder.path.exists() or not (dry_run or folder.create()):
        folder = RunFolder(f"{stem}-{next(numbers)}")
    return folder
