"""Lays runs side by side: a table of their results, their overlaid curves, and their numerics."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from qat.numerics.findings import find_anomalies
from qat.numerics.monitoring import Monitor
from qat.numerics.tables import OPERANDS, read_table
from qat.reports import charts
from qat.reports.numerics import numerics_section
from qat.reports.pages import write_page
from qat.reports.tables import Table, metrics_table
from qat.utils.files import PathLike

_SMOOTHED_POINTS = 100  # A curve with more steps shows the means of so many runs of them.


@dataclass(frozen=True)
class Trace:
    """What a run has left to compare. One that was only monitored has no more than `numerics`."""

    numerics: pa.Table | None = None
    figures: Mapping[str, Any] = field(default_factory=dict)
    """The trained model's metrics."""
    losses: Sequence[float] = ()
    held_out: Sequence[Sequence[float]] = ()
    loss_name: str = "loss"
    step_tokens: int | None = None


def report_numerics(path: PathLike, logs: Mapping[str, Monitor | PathLike]) -> None:
    """Write a page that shows the numerics of one or more training loops, side by side.

    Args:
        path: The HTML file, which is replaced if it exists.
        logs: By a label for each, the logs of `monitor`, or the files to which they were saved.

    Raises:
        ValueError: There is no log, or one is empty or unreadable.
    """
    if not isinstance(logs, Mapping) or not logs:
        raise ValueError("logs maps a label to each log, as in {'nvfp4': log}")
    traces = {}
    for label, log in logs.items():
        if isinstance(log, Monitor):
            table = log.table
        elif isinstance(log, str | os.PathLike):
            table = read_table(log)
        else:
            raise ValueError(f"{label} must be the log of qat.monitor or its file, not {log!r}")
        if not len(table):
            raise ValueError(f"{label} holds no measurement")
        traces[str(label)] = Trace(table)
    write_side_by_side_page(Path(path), traces, traces_table(traces))


def traces_table(traces: Mapping[str, Trace]) -> Table:
    """Return a row for each run: its metrics, or if no run has any, each operand's median SNR."""
    if any(trace.figures for trace in traces.values()):
        header, rows = metrics_table({label: trace.figures for label, trace in traces.items()})
        return ["run", *header[1:]], rows
    rows = []
    for label, trace in traces.items():
        snrs = [_median_snr(trace.numerics, operand) for operand in OPERANDS]
        rows.append([label, *[_decibels(snr) for snr in snrs]])
    return ["median SNR", *OPERANDS], rows


def traces_record(traces: Mapping[str, Trace]) -> list[dict[str, Any]]:
    """Return each run's metrics, median SNRs and findings as plain data."""
    records = []
    for label, trace in traces.items():
        findings = []
        if trace.numerics is not None:
            findings = [vars(finding) for finding in find_anomalies(trace.numerics)]
        snrs = {operand: _median_snr(trace.numerics, operand) for operand in OPERANDS}
        records.append({"label": label, **trace.figures, "snr_db": snrs, "findings": findings})
    return records


def write_side_by_side_page(
    path: Path,
    traces: Mapping[str, Trace],
    table: Table,
    notes: Sequence[str] = (),
    baseline: str | None = None,
) -> None:
    """Write the page, under `table` and `notes`. A `baseline` adds each curve's gap to that one."""
    # Each run keeps its colour in all charts, so one without curves still takes its place.
    counts_tokens = all(trace.step_tokens for trace in traces.values() if len(trace.losses))
    x_label = charts.progress_label(counts_tokens)
    y_label = " or ".join(sorted({each.loss_name for each in traces.values() if len(each.losses)}))
    losses = {}
    held_out = {}
    for label, trace in traces.items():
        unit = 1
        if counts_tokens:
            unit = trace.step_tokens or 1
        steps, values = _smoothed(trace.losses)
        losses[label] = (steps * unit, values)
        steps, values = np.array(trace.held_out).reshape(-1, 2).T
        held_out[label] = (steps * unit, values)

    curves = {f"Training {y_label}": charts.overlay(losses, x_label, y_label)}
    if baseline is not None:
        _, expected = losses[baseline]
        gaps = {}
        for label, (x, values) in losses.items():
            gaps[label] = (x[:0], values[:0])
            if len(values) == len(expected):
                gaps[label] = (x, values - expected)
        curves[f"Gap to {baseline}"] = charts.overlay(gaps, x_label, y_label)
    curves[f"Held-out {y_label}"] = charts.overlay(held_out, x_label, y_label)
    tables = {label: trace.numerics for label, trace in traces.items()}
    write_page(
        path,
        "side_by_side.html",
        title=f"Formats for training: {', '.join(traces)}",
        table=table,
        notes=notes,
        charts=curves,
        numerics=numerics_section(tables),
    )


def _smoothed(losses: Sequence[float]) -> charts.Line:
    """Return the steps and the losses, as means over neighbouring steps if there are many."""
    values = np.array(losses, dtype=float)
    if not len(values):
        return values, values
    parts = np.array_split(np.arange(len(values)), min(len(values), _SMOOTHED_POINTS))
    steps = np.array([part.mean() + 1 for part in parts])
    return steps, np.array([values[part].mean() for part in parts])


def _median_snr(table: pa.Table | None, operand: str) -> float | None:
    """Return an operand's median over the layers and the steps, or None if it is not rounded."""
    if table is None:
        return None
    snrs = table.filter(pc.field("operand") == operand)["snr_db"].drop_null().to_numpy()
    if not len(snrs):
        return None
    median = float(np.median(snrs))
    if math.isinf(median):
        return None
    return median


def _decibels(snr: float | None) -> str:
    if snr is None:
        return "-"
    return f"{snr:.1f} dB"
