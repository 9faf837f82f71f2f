"""Reads what runs have left for `qat compare` to lay side by side."""

import os
from collections.abc import Sequence
from pathlib import Path

from qat.numerics.tables import RUN_FILE, read_table
from qat.reports.metrics import loss_name
from qat.reports.side_by_side import Trace
from qat.runs.folder import RunFolder


def read_traces(places: Sequence[str]) -> dict[str, Trace]:
    """Return the trace at each place, under the part of its path that tells it from the others."""
    paths = [Path(os.path.abspath(place)) for place in places]  # noqa: PTH100
    if len(set(paths)) < len(paths):
        raise ValueError("a run is given twice")
    common = os.path.commonpath([path.parent for path in paths])
    traces = {}
    for place, path in zip(places, paths, strict=True):
        label = path.relative_to(common).as_posix()
        if label.removesuffix(".parquet") not in traces:
            label = label.removesuffix(".parquet")
        traces[label] = read_trace(Path(place))
    return traces


def read_trace(path: Path) -> Trace:
    """Read a run's folder or a monitor's file. An unfinished run has only its numerics."""
    if not path.is_dir():
        return Trace(read_table(path))
    folder = RunFolder(path)
    numerics = None
    if (path / RUN_FILE).is_file():
        numerics = read_table(path / RUN_FILE)
    metrics = folder.read_metrics()
    if metrics is not None and "trained" not in metrics:
        metrics = None  # It is another program's file of that name.
    if metrics is None and numerics is None and folder.read() is None:
        raise ValueError(f"{path} is not the folder of a run; give a model as --model")
    if metrics is None and numerics is None:
        raise ValueError(f"{path} has not finished, and has no numerics; --resume it")
    if metrics is None:
        return Trace(numerics)
    return Trace(
        numerics=numerics,
        figures=metrics["trained"],
        losses=metrics.get("losses", []),
        held_out=metrics.get("held_out", []),
        loss_name=loss_name(metrics),
        step_tokens=metrics.get("step_tokens"),
    )
