"""Draws numerics as SVG, with a panel for each operand. A chart with nothing to show is ""."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from qat.numerics.tables import OPERANDS, Grids
from qat.reports.charts import WIDTH, add_legend, figure_svg, line_style
from qat.utils.tables import generic_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

TITLES = {
    "snr_db": "Signal-to-noise ratio (dB)",
    "underflow": "Share that underflows",
    "clipped": "Share that clips",
    "bias": "Bias",
    "largest": "Largest value",
    "flips": "Share of codes that flip",
    "flips_back": "Share of codes that flip back",
}
_PANELS = ("dx_grad", "dw_grad", "input", "dw_input", "weight", "dx_weight")
_MOST_NAMED_LAYERS = 32  # A map with more names only each kind of layer.
_LONGEST_NAME = 30
_LEGEND_COLUMNS = 3
_FONT_SIZE = 8

Histogram = dict[float, int]


def curves(grids: Mapping[str, Grids], statistic: str) -> str:
    """Return each table's median layer against the steps, in a band that spans its layers."""
    operands = [
        operand
        for operand in _PANELS
        if any(np.isfinite(each.of(operand, statistic)).any() for each in grids.values())
    ]

    def draw(axes: "Axes", operand: str) -> None:
        from matplotlib.ticker import MaxNLocator

        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        for index, each in enumerate(grids.values()):
            values = _finite(each.of(operand, statistic))
            if not values.size:
                continue
            lowest, median, highest = np.nanquantile(values, (0, 0.5, 1), axis=0)
            style = line_style(index)
            axes.plot(each.steps, median, marker=".", markersize=3, **style)
            axes.fill_between(each.steps, lowest, highest, color=style["color"], alpha=0.12, lw=0)
        if statistic == "largest":
            axes.set_yscale("log")
            axes.minorticks_off()

    return _panels(operands, draw, list(grids), "step")


def codes(tables: Mapping[str, pa.Table]) -> str:
    """Return how the values spread over the levels, which are scaled to end at 1."""

    def scaled(histogram: Histogram) -> Histogram:
        largest = max(map(abs, histogram))
        return {level / largest: count for level, count in histogram.items()}

    return _histograms(tables, "code_levels", "code_counts", "level, over the largest", scaled)


def scales(tables: Mapping[str, pa.Table]) -> str:
    """Return how the values spread over the exponents of their scales."""
    return _histograms(tables, "scale_exponents", "scale_counts", "log2 of the scale", dict)


def limits(grids: Sequence[Grids], statistic: str) -> tuple[float, float] | None:
    """Return the ends of a scale of colours for a statistic, or None if it has no values."""
    values = np.concatenate(
        [_mapped(each, operand, statistic).ravel() for each in grids for operand in OPERANDS]
    )
    values = values[np.isfinite(values)]
    if not len(values):
        return None
    if statistic == "bias":
        return -np.abs(values).max(), np.abs(values).max()
    return values.min(), values.max()


def maps(grids: Grids, statistic: str, ends: tuple[float, float] | None) -> str:
    """Return a map of the layers against the steps for each operand. Darker is worse."""
    values = {operand: _mapped(grids, operand, statistic) for operand in _PANELS}
    values = {operand: grid for operand, grid in values.items() if not np.isnan(grid).all()}
    if ends is None or not values:
        return ""
    groups = _layer_groups(grids.layers)
    order = [index for _, indices in groups for index in indices]
    sizes = np.array([len(indices) for _, indices in groups])
    ticks = dict(zip(sizes.cumsum() - (sizes + 1) / 2, (name for name, _ in groups), strict=True))
    borders = sizes.cumsum()[:-1] - 0.5
    map_height = float(np.clip(0.15 * len(order), 0.6, 5))
    height = map_height + 1.1
    left = (0.2 + 0.068 * max(map(len, ticks.values()))) / WIDTH

    def draw(figure: "Figure") -> None:
        from matplotlib import colormaps

        name = {"snr_db": "magma", "bias": "RdBu"}.get(statistic, "magma_r")
        colours = colormaps[name].with_extremes(bad="#d8d8d8")
        margins = {"left": left, "right": 0.98, "top": 1 - 0.25 / height, "bottom": 0.85 / height}
        panels = figure.subplots(1, len(values), squeeze=False, gridspec_kw=margins)[0]
        last = len(grids.steps) - 1
        for axes, (operand, grid) in zip(panels, values.items(), strict=True):
            cells = np.clip(grid[order], *ends)  # This gives an infinity its colour too.
            image = axes.imshow(cells, colours, aspect="auto", interpolation="none", clim=ends)
            axes.grid(False)
            for border in borders:
                axes.axhline(border, color="white", linewidth=1.5)
            axes.set_title(operand, fontsize=_FONT_SIZE + 1)
            axes.set_xticks(
                sorted({0, last}), map(str, sorted({grids.steps[0], grids.steps[last]}))
            )
            axes.get_xticklabels()[-1].set_horizontalalignment("right")
            axes.set_yticks([])
            axes.tick_params(labelsize=_FONT_SIZE)
        panels[0].set_yticks(list(ticks), list(ticks.values()), parse_math=False)
        figure.text(left - 0.01, 0.66 / height, "step", ha="right", fontsize=_FONT_SIZE)
        bar_axes = figure.add_axes((left, 0.4 / height, 0.98 - left, 0.1 / height))
        bar = figure.colorbar(image, bar_axes, orientation="horizontal")
        label = TITLES[statistic]
        if statistic == "largest":
            label += " (log10)"
        bar.set_label(label, fontsize=_FONT_SIZE, labelpad=1)
        bar_axes.tick_params(labelsize=_FONT_SIZE)

    return figure_svg(draw, height)


def _mapped(grids: Grids, operand: str, statistic: str) -> np.ndarray:
    values = grids.of(operand, statistic)
    if statistic == "largest":
        return np.log10(values)
    return values


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.nan)


def _layer_groups(layers: Sequence[str]) -> list[tuple[str, list[int]]]:
    """Return each name to write beside a map, with the layers that it stands for.

    Many layers are grouped by their kind, with the first block at the top of each group.
    """
    groups: dict[str, list[int]] = {}
    for index, name in enumerate(layers):
        if len(layers) > _MOST_NAMED_LAYERS:
            name = generic_name(name)
        groups.setdefault(name, []).append(index)
    return [(_shortened(name), indices) for name, indices in groups.items()]


def _shortened(name: str) -> str:
    """Drop a name's first parts until it fits beside a map."""
    name = name.removeprefix("model.")
    while len(name) > _LONGEST_NAME and "." in name:
        name = name.partition(".")[2]
    return name


def _histograms(
    tables: Mapping[str, pa.Table],
    bins: str,
    counts: str,
    x_label: str,
    transform: Callable[[Histogram], Histogram],
) -> str:
    by_table = [_last_histograms(table, bins, counts) for table in tables.values()]
    operands = [operand for operand in _PANELS if any(operand in each for each in by_table)]

    def draw(axes: "Axes", operand: str) -> None:
        for index, histograms in enumerate(by_table):
            if operand in histograms:
                x, y = np.array(sorted(transform(histograms[operand]).items())).T
                axes.plot(x, y / y.sum(), marker=".", markersize=4, **line_style(index))
        axes.set_ylim(bottom=0)
        axes.locator_params("x", nbins=5)

    return _panels(operands, draw, list(tables), x_label)


def _last_histograms(table: pa.Table, bins: str, counts: str) -> dict[str, Histogram]:
    """Sum each operand's last histograms, over the layers that have its most common format."""
    measured = table.filter(pc.field("count").is_valid())
    last_step = pc.max(measured["step"])
    rows = measured.filter(pc.field("step") == last_step).to_pylist()
    histograms = {}
    for operand in OPERANDS:
        own = [row for row in rows if row["operand"] == operand]
        if not own:
            continue
        ((usual_format, _),) = Counter(row["format"] for row in own).most_common(1)
        histogram: Histogram = {}
        for row in own:
            if row["format"] == usual_format:
                for value, count in zip(row[bins], row[counts], strict=True):
                    histogram[value] = histogram.get(value, 0) + count
        histograms[operand] = histogram
    return histograms


def _panels(
    operands: Sequence[str],
    draw_panel: Callable[["Axes", str], None],
    labels: Sequence[str],
    x_label: str,
) -> str:
    """Return two panels in each row, under a legend if there are several labels."""
    if not operands:
        return ""
    rows = (len(operands) + 1) // 2
    legend_height = 0.0
    if len(labels) > 1:
        legend_height = 0.1 + 0.2 * len(range(0, len(labels), _LEGEND_COLUMNS))
    height = 1.85 * rows + 0.25 + legend_height

    def draw(figure: "Figure") -> None:
        from matplotlib.lines import Line2D

        margins: dict[str, Any] = {"left": 0.08, "right": 0.98, "hspace": 0.42, "wspace": 0.2}
        margins.update(top=1 - (0.27 + legend_height) / height, bottom=0.45 / height)
        grid = figure.add_gridspec(rows, 2, **margins)
        for place, operand in zip(itertools.product(range(rows), range(2)), operands, strict=False):
            axes = figure.add_subplot(grid[place])
            axes.set_title(operand, fontsize=_FONT_SIZE + 1)
            axes.tick_params(labelsize=_FONT_SIZE)
            draw_panel(axes, operand)
        figure.supxlabel(x_label, fontsize=_FONT_SIZE + 1)
        if legend_height:
            handles = [Line2D([], [], **line_style(index)) for index in range(len(labels))]
            options = {"ncols": _LEGEND_COLUMNS, "frameon": False, "fontsize": _FONT_SIZE + 1}
            add_legend(figure, handles, labels, loc="upper center", **options)

    return figure_svg(draw, height)
