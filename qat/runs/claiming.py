"""Gives a run a folder that no other run can work in."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qat.runs.folder import RunFolder
from qat.training.world import World


@contextmanager
def claimed_folder(
    output: str | None, model: str, world: World, resume: bool = False, dry_run: bool = False
) -> Iterator[RunFolder]:
    """Yield the folder `output`, or a new one that is named after `model`.

    Rank 0 holds its lock from the moment at which it is checked. If the block writes nothing
    to a new folder, that is removed again. A dry run only checks.
    """
    claimed: list[RunFolder] = []  # It stays empty on the other ranks.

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
    """Return the folder `output`, or make one under runs/ with a name that nobody else has."""
    if output is not None:
        return RunFolder(output)
    stem = f"runs/{Path(model).name}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder = RunFolder(stem)
    number = 0
    while True:
        if not folder.path.exists() and (dry_run or folder.create()):
            return folder
        number += 1
        folder = RunFolder(f"{stem}-{number}")
