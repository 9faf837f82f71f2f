"""`RunLog`: the monitor of a training loop that can be resumed, and can repeat a step."""

import logging
import shlex
from collections.abc import Callable
from pathlib import Path

import pyarrow.compute as pc
from torch import nn

from qat.conversion.modes import quantizers
from qat.numerics.findings import where_it_broke
from qat.numerics.monitoring import Monitor
from qat.numerics.tables import read_table, tracker_figures, write_table
from qat.utils.processes import Processes

logger = logging.getLogger(__name__)


class RunLog:
    """Keeps a loop's numerics in a file. Every process makes the same calls, and rank 0 writes.

    Args:
        model: The model, before it is divided among the processes. It may have no quantized layer.
        every: The steps between measurements. With None, only a step that diverges is measured.
        path: The file, if there is to be one.
        processes: Those that train.
    """

    def __init__(
        self, model: nn.Module, every: int | None, path: Path | None, processes: Processes
    ) -> None:
        self._monitor = None
        if quantizers(model):
            self._monitor = Monitor(model, every)
        self._path = path
        self._processes = processes
        self._step = 0

    def restore(self, done: int) -> None:
        """Take over what an earlier attempt has measured in the steps that are `done`."""
        if self._monitor is None or self._path is None or not self._path.is_file():
            return
        try:
            self._monitor.extend(read_table(self._path).filter(pc.field("step") <= done))
        except ValueError as error:
            logger.warning("The earlier numerics are lost: %s", error)

    def begin_step(self, done: int) -> None:
        """Measure the step that follows `done` finished ones, if it is due."""
        self._step = done + 1
        if self._monitor is not None:
            self._monitor.begin_step(self._step)

    def end_step(self, is_skipped: bool) -> dict[str, float]:
        """Return the step's figures for trackers. One that a loss scaler skips is not recorded."""
        if self._monitor is None:
            return {}
        if is_skipped:
            self._monitor.drop_step()
        rows = self._monitor.end_step()
        if not len(rows):
            return {}
        return tracker_figures(rows)

    def explain(self, backward: Callable[[], object]) -> str:
        """End a step that has diverged, and return sentences that say where, or "".

        Unless the step was being measured, `backward` is called to compute its gradients again.
        """
        if self._monitor is None:
            return ""
        if not len(self._monitor.end_step()):
            self._monitor.begin_step(self._step, force=True)
            backward()
            self._monitor.end_step()
        self.save()
        explanation = where_it_broke(self._monitor.table)
        if self._path is None:
            return explanation
        command = shlex.join(["qat", "compare", str(self._path.parent)])
        return f"{explanation} `{command}` shows the numerics.".lstrip()

    def save(self) -> None:
        """Write the file; or, if nothing is measured, remove that of an earlier attempt."""
        if self._monitor is None or self._path is None or not self._processes.is_rank_zero:
            return
        table = self._monitor.table
        if len(table):
            write_table(self._path, table)
        else:
            self._path.unlink(missing_ok=True)
