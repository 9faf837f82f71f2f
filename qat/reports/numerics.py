"""The part of a page that shows numerics: what went out of range, curves, maps and histograms."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from qat.numerics.findings import Finding, find_anomalies
from qat.numerics.tables import SCHEMA, Grids
from qat.reports import numerics_charts
from qat.reports.charts import FEWEST_POINTS
from qat.reports.numerics_charts import TITLES

_OVERLAID = ("snr_db", "underflow", "clipped", "bias", "largest")
_MAPPED = (*_OVERLAID, "flips", "flips_back")


@dataclass(frozen=True)
class NumericsSection:
    """What the template `numerics.html` shows."""

    findings: dict[str, list[Finding]]
    """By label, for the tables that have any."""
    figures: list[tuple[str, str]]
    """Pairs of a title and an SVG."""
    open_figures: int
    """So many of the first figures are unfolded."""


def numerics_section(given: Mapping[str, pa.Table | None]) -> NumericsSection | None:
    """Return the section for some labelled tables, or None if all are empty.

    One table gets a map of each statistic. Several get overlaid curves, and a map of each's SNR.
    """
    if not any(given.values()):
        return None
    # A run without numerics still takes its colour, so that the page's charts agree on those.
    tables = {label: table or SCHEMA.empty_table() for label, table in given.items()}
    grids = {label: Grids(table) for label, table in tables.items()}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Cells may be NaN.
        first = [(TITLES["snr_db"], numerics_charts.curves(grids, "snr_db"))]
        if len(grids) == 1:
            (only,) = grids.values()
            if len(only.steps) < FEWEST_POINTS:  # The map shows so few measurements better.
                first.clear()
            limits = {name: numerics_charts.limits([only], name) for name in _MAPPED}
            snr_map, *others = [
                (f"{TITLES[name]}, by layer", numerics_charts.maps(only, name, limits[name]))
                for name in _MAPPED
            ]
            first.append(snr_map)
        else:
            shared = numerics_charts.limits(list(grids.values()), "snr_db")
            for label, each in grids.items():
                snr_map_svg = numerics_charts.maps(each, "snr_db", shared)
                first.append((f"{label}: {TITLES['snr_db']}, by layer", snr_map_svg))
            others = [(TITLES[name], numerics_charts.curves(grids, name)) for name in _OVERLAID[1:]]
        others.append(("Codes at the last measurement", numerics_charts.codes(tables)))
        others.append(("Scales at the last measurement", numerics_charts.scales(tables)))

    first = [(title, svg) for title, svg in first if svg]
    others = [(title, svg) for title, svg in others if svg]
    findings = {label: find_anomalies(table) for label, table in tables.items()}
    findings = {label: found for label, found in findings.items() if found}
    return NumericsSection(findings, first + others, len(first))
