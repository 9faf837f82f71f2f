"""Finds the operands whose numerics have left their usual range.

An operand is compared with its own last measurements in the same format, and with the same operand
of the other layers. The statistics are local to a layer, so a bad format marks only its own layer.

Among thousands of operands, an odd batch always takes a few past a limit. So that counts only if it
lasts to the next measurement, or goes twice as far, or comes with a NaN or an infinity.
"""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from qat.numerics.tables import FORWARD, GRADIENTS, OPERANDS, Grids

_WINDOW = 8  # An operand's usual value is the median of at most so many earlier measurements,
_FEWEST_EARLIER = 2  # and of at least so many.
_FEWEST_LAYERS = 3
_SNR_DROP_DB = 6.0  # This is one bit.
_LOWEST_GRADIENT_SNR_DB = 6.0
_GROWTH = 16.0
_SHARE_RISES = {"underflow": 0.25, "clipped": 0.1}
_NAMED = 3  # A message names so many operands.
_NOT_FINITE = "is not finite"


class Diverged(ValueError):
    """A loss or its gradient is no longer finite."""


@dataclass(frozen=True)
class Finding:
    """The first step at which one operand of one layer was out of its usual range."""

    step: int
    layer: str
    operand: str
    format: str
    problem: str

    def __str__(self) -> str:
        return f"step {self.step}: {self.operand} of {self.layer} ({self.format}) {self.problem}"


class _Check(NamedTuple):
    """One test of an operand. Each array has a row for each layer and a column for each step."""

    excess: np.ndarray
    """How far the value has strayed, where 1 is the limit."""
    value: np.ndarray
    usual: np.ndarray
    template: str


def find_anomalies(table: pa.Table, since: int = 0) -> list[Finding]:
    """Return each operand's first anomaly from step `since` on, in the order of their computation.

    A NaN spreads to all that follows it, so only the first operand that holds one is returned.
    """
    if not len(table):
        return []
    grids = Grids(table)
    findings: list[Finding] = []
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Cells may be NaN.
        largest = np.concatenate([grids.of(operand, "largest") for operand in OPERANDS])
        is_broken = (largest == math.inf).any(0)
        is_decisive = is_broken | _at_next_step(is_broken) | (len(grids.steps) == 1)
        for operand in OPERANDS:
            findings += _operand_findings(grids, operand, since, is_decisive)

    positions = {layer: index for index, layer in enumerate(grids.layers)}

    def time_of(finding: Finding) -> tuple[int, bool, int]:
        if finding.operand in FORWARD:
            return finding.step, False, positions[finding.layer]
        return finding.step, True, -positions[finding.layer]

    findings.sort(key=time_of)
    spread = set([finding for finding in findings if finding.problem == _NOT_FINITE][1:])
    return [finding for finding in findings if finding not in spread]


def where_it_broke(table: pa.Table) -> str:
    """Return sentences that name what went wrong first in a table's last measurements, or ""."""
    steps = np.unique(table["step"].to_numpy())
    if not len(steps):
        return ""
    findings = find_anomalies(table, since=steps[-_WINDOW:][0])
    unusual = [str(finding) for finding in findings if finding.problem != _NOT_FINITE]
    sentences = []
    if unusual:
        sentences.append(f"First out of their usual range: {'; '.join(unusual[:_NAMED])}.")
    for finding in findings:
        if finding.problem == _NOT_FINITE:
            sentences.append(
                f"The first operand that is not finite is {finding.operand} of {finding.layer} "
                f"({finding.format}), at step {finding.step}."
            )
    return " ".join(sentences)


def _operand_findings(
    grids: Grids, operand: str, since: int, is_decisive: np.ndarray
) -> Iterator[Finding]:
    """Yield each layer's first anomaly, and its first value that is not finite.

    At the steps that `is_decisive` marks, an anomaly need not last.
    """
    formats = grids.format_indices(operand)
    is_judged = (grids.of(operand, "reused") == 0) & (grids.steps >= since)
    is_infinite = grids.of(operand, "largest") == math.inf

    def finding(cell: tuple[int, int], problem: str) -> Finding:
        qtype = grids.formats[int(formats[cell])]
        return Finding(int(grids.steps[cell[1]]), grids.layers[cell[0]], operand, qtype, problem)

    checks = list(_checks(grids, operand, formats))
    excess = np.stack([check.excess for check in checks])
    is_beyond = excess > 1
    fails = (is_beyond & (_at_next_step(is_beyond) | is_decisive)) | (excess > 2)
    for cell in _first_in_each_row(fails.any(0) & is_judged & ~is_infinite):
        check = checks[fails[:, cell[0], cell[1]].argmax()]
        yield finding(cell, check.template.format(value=check.value[cell], usual=check.usual[cell]))
    for cell in _first_in_each_row(is_infinite & is_judged):
        yield finding(cell, _NOT_FINITE)


def _checks(grids: Grids, operand: str, formats: np.ndarray) -> Iterator[_Check]:
    largest = grids.of(operand, "largest")
    usual = _usual(largest, formats)
    growth = np.where(usual > 0, np.emath.logn(_GROWTH, largest / usual), 0)
    yield _Check(growth, largest, usual, "reaches {value:.3g}, up from {usual:.3g}")

    snr = grids.of(operand, "snr_db")
    has_snr = "has an SNR of {value:.1f} dB"
    snr = np.where(np.isfinite(snr), snr, np.nan)  # An operand that rounds exactly sets no norm.
    usual = _usual(snr, formats)
    yield _Check((usual - snr) / _SNR_DROP_DB, snr, usual, has_snr + ", down from {usual:.1f}")
    across = np.broadcast_to(_median(snr, 0, _FEWEST_LAYERS), snr.shape)
    template = has_snr + ", against {usual:.1f} in most layers"
    yield _Check((across - snr) / _SNR_DROP_DB, snr, across, template)
    if operand in GRADIENTS:
        yield _Check(1 + (_LOWEST_GRADIENT_SNR_DB - snr) / _SNR_DROP_DB, snr, snr, has_snr)

    for name, rise in _SHARE_RISES.items():
        share = grids.of(operand, name)
        usual = _usual(share, formats)
        template = "has {value:.0%} " + name + ", up from {usual:.0%}"
        yield _Check((share - usual) / rise, share, usual, template)


def _at_next_step(flags: np.ndarray) -> np.ndarray:
    """Return for each step the flag of the one after it, and False for the last."""
    return np.concatenate((flags[..., 1:], np.zeros_like(flags[..., :1])), -1)


def _first_in_each_row(flags: np.ndarray) -> list[tuple[int, int]]:
    return [(int(row), int(flags[row].argmax())) for row in np.flatnonzero(flags.any(1))]


def _usual(values: np.ndarray, formats: np.ndarray) -> np.ndarray:
    """Return for each cell the median of the layer's last measurements in the cell's format."""
    earlier = _windows(values)
    earlier = np.where(_windows(formats) == formats[..., None], earlier, np.nan)
    return _median(earlier, -1, _FEWEST_EARLIER)


def _windows(grid: np.ndarray) -> np.ndarray:
    """Return [layers, steps, window]: the cells before each cell."""
    padded = np.pad(grid[:, :-1], ((0, 0), (_WINDOW, 0)), constant_values=np.nan)
    return sliding_window_view(padded, _WINDOW, axis=1)


def _median(values: np.ndarray, axis: int, fewest: int) -> np.ndarray:
    """Return the median of the values that are not NaN, or NaN where there are too few."""
    is_enough = (~np.isnan(values)).sum(axis) >= fewest
    return np.where(is_enough, np.nanmedian(values, axis), np.nan)
