"""Saving the state of `run_stages` on a timer, and going on from it.

Only weights are stored, each in the least room that is exact. Activations are computed again.
"""

import logging
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from qat.pipeline.placement import Placement
from qat.pipeline.stage import BlockCheckpoints, Scores, StageLog, StageResult
from qat.storage.saved import WEIGHTS
from qat.storage.stage import (
    Snapshot,
    count_blocks,
    read_block,
    read_stage,
    write_block,
    write_stage,
)
from qat.storage.weights import Weights, clear_ranges, weights_of
from qat.utils.checksums import checksum, seal, unseal
from qat.utils.files import check_version, read_settings, write_json
from qat.utils.staging import unwinding_on_sigterm

logger = logging.getLogger(__name__)

FORMAT, VERSION = "qat-progress", 1
PROGRESS = "stages.json"


@dataclass
class Progress:
    """How far a run has come."""

    results: list[StageResult] = field(default_factory=list)
    current: str | None = None
    """The stage that the next builds on."""
    best: str | None = None
    """The stage to go back to, if the next does harm."""
    saved: str | None = None
    """Once the stages are over: the checksum of the saved model, which replaces their folders."""

    @staticmethod
    def read(folder: Path) -> "Progress":
        """Return what a run's work folder records."""
        path = folder / PROGRESS
        if not path.is_file():
            return Progress()
        record = read_settings(path, max_bytes=2**28)
        check_version(record, FORMAT, VERSION, path)
        results = [_result_from(entry) for entry in record["results"]]
        return Progress(results, record["current"], record["best"], record["saved"])

    def write(self, folder: Path) -> None:
        """Replace the record in a run's work folder."""
        unseal(folder / PROGRESS)  # After a kill, the old checksum would condemn the new record.
        write_json(folder / PROGRESS, {"format": FORMAT, "version": VERSION, **asdict(self)})
        seal(folder / PROGRESS)


class StageCheckpoints(BlockCheckpoints):
    """Stores the finished stages and blocks of a run when a timer runs out, and reads them back.

    Rank 0 writes. A run that ends before the timer does writes nothing but its saved model.

    Args:
        folder: Where each stage gets a folder.
        model: The converted model, still with the weights of its source.
        placement: Where that model is.
        interval: The seconds between two saves.
        saved_model: Where the run saves its result.
    """

    def __init__(
        self,
        folder: Path,
        model: nn.Module,
        placement: Placement,
        interval: float,
        saved_model: Path,
    ) -> None:
        self._folder = folder
        self._model = model
        self._placement = placement
        self._processes = placement.processes
        self._interval = interval
        self._saved_model = saved_model
        self._source = weights_of(model)
        self._last_save = time.monotonic()

        self.progress = self._processes.on_rank_zero(lambda: Progress.read(folder))
        self.snapshots: dict[str, Snapshot] = {}
        """The model after the current stage, and after the best one."""
        for name in {self.progress.current, self.progress.best}:
            if name is not None:
                self.snapshots[name] = self._read_snapshot(name)
        self._processes.wait()  # Rank 0 may remove those files as soon as it goes on.
        self._stored_stages = set(self.snapshots)
        self._stage: str | None = None
        # The finished blocks of that stage, each as the names of its modules.
        self._blocks: list[Sequence[str]] = []
        self._stored_blocks = 0

    def stage_started(self, name: str) -> None:
        """Look for the blocks of an earlier attempt at the stage. Every process must call this."""
        self._stage = name
        self._blocks = []
        self._stored_blocks = self._processes.on_rank_zero(
            lambda: count_blocks(self._folder / name)
        )

    def stage_finished(self) -> None:
        """Note that `progress` and `snapshots` now cover the stage."""
        self._stage = None
        self._blocks = []
        self._stored_blocks = 0

    def stored_blocks(self) -> int:
        return self._stored_blocks

    def restore_block(self, index: int, names: Sequence[str]) -> None:
        for name in names:
            clear_ranges(self._model.get_submodule(name))
        weights = read_block(self._stage_folder(), index, self._source)
        self._placement.restore(self._model, weights)
        self._blocks.append(names)

    def discard_blocks(self) -> None:
        self._processes.on_rank_zero(
            lambda: shutil.rmtree(self._stage_folder(), ignore_errors=True)
        )
        self._stored_blocks = 0

    def block_finished(self, names: Sequence[str]) -> None:
        self._blocks.append(names)
        self.save_if_due()

    def save_if_due(self) -> None:
        """Save if the timer has run out, or the host's memory. Every process must call this."""
        is_late = time.monotonic() - self._last_save >= self._interval
        is_due = self._placement.needs_files() or is_late
        if self._processes.on_rank_zero(lambda: is_due):
            self.save()

    def save(self) -> None:
        self._processes.on_rank_zero(self._write)
        # From here on the files take the place of host memory, which all processes then share.
        for name in self.snapshots.keys() - self._stored_stages:
            self.snapshots[name] = self._read_snapshot(name)
            self._stored_stages.add(name)
            if name == self.progress.current and self._stage is None:
                self._placement.use_files(self._model, self.snapshots[name].weights)
        for index in range(self._stored_blocks, len(self._blocks)):
            weights = read_block(self._stage_folder(), index, self._source)
            self._placement.use_files(self._model, weights)
        self._stored_blocks = max(self._stored_blocks, len(self._blocks))
        self._last_save = time.monotonic()

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Store all finished work if the block ends in an error, Ctrl-C or SIGTERM."""
        with unwinding_on_sigterm():
            try:
                yield
            except BaseException:
                if self._processes.is_rank_zero:
                    self._write_if_possible()
                raise

    def model_saved(self) -> None:
        """Let the saved model stand for all the stages. Only rank 0 calls this."""
        self.progress.saved = checksum(self._saved_model / WEIGHTS)
        self.progress.best = self.progress.current
        self.progress.write(self._folder)
        self.snapshots.clear()
        self._remove_other_stages()

    def _stage_folder(self) -> Path:
        assert self._stage is not None
        return self._folder / self._stage

    def _read_snapshot(self, name: str) -> Snapshot:
        if self.progress.saved is not None:
            return read_stage(self._saved_model, self._source)
        return read_stage(self._folder / name, self._source)

    def _write(self) -> None:
        """Write all that is finished and not yet stored, each file after those it builds on."""
        for name in self.snapshots.keys() - self._stored_stages:
            write_stage(self._folder / name, self.snapshots[name], self._source)
        self.progress.write(self._folder)
        self._remove_other_stages()
        for index in range(self._stored_blocks, len(self._blocks)):
            weights: Weights = {}
            for name in self._blocks[index]:
                weights |= weights_of(self._model, name)
            write_block(self._stage_folder(), index, weights, self._source)

    def _write_if_possible(self) -> None:
        try:
            self._write()
        except Exception as error:  # The disk may be full, or the device lost.
            logger.warning("The work since the last checkpoint could not be saved: %s", error)

    def _remove_other_stages(self) -> None:
        """Remove the folders of the finished stages that are neither current nor best."""
        for result in self.progress.results:
            if result.name not in self.snapshots:
                shutil.rmtree(self._folder / result.name, ignore_errors=True)


def _result_from(entry: dict[str, Any]) -> StageResult:
    scores = None
    if entry["scores"] is not None:
        scores = Scores(**entry["scores"])
    log = StageLog(**entry["log"])
    return StageResult(
        entry["name"], entry["seconds"], log, scores, entry["kept"], entry["skipped"]
    )
