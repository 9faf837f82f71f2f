"""Draws charts as SVG, to put in a page."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Line = tuple[np.ndarray, np.ndarray]
"""The x and the y of a line's points."""

WIDTH = 7.5  # inches
_PLAIN_SIZE = (5.6, 3.0)  # A chart with one pair of axes stays readable on a phone.
# Fewer points show no trend. A single step's loss is noisy, so its curve needs more.
FEWEST_POINTS = 5
_FEWEST_STEPS = 10
_COLOUR = "#c8401a"
_HELD_OUT_COLOUR = "#1a5fc8"
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
# Labels stay text, whatever signs they hold, and the same chart gives the same bytes.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "qat", "axes.grid": True, "grid.color": "#e4e4e4"}


def scatter(points: Sequence[tuple[float, float, str]], x_label: str, y_label: str) -> str:
    """Return a chart of labelled points, or "" if the y axis can show none of them."""
    visible: dict[tuple[float, float], list[str]] = {}
    for x, y, label in points:
        if 0 < y < math.inf:
            visible.setdefault((x, y), []).append(label)
    if not visible:
        return ""

    def draw(axes: "Axes") -> None:
        axes.margins(0.15)
        for (x, y), labels in visible.items():
            label = "\n".join(labels)
            axes.plot(x, y, "o", color=_COLOUR)
            axes.annotate(label, (x, y), (6, -3), textcoords="offset points", parse_math=False)

    return _svg(draw, x_label, y_label)


def curve(
    values: Sequence[float],
    y_label: str,
    held_out: Sequence[Sequence[float]] = (),
    step_tokens: int | None = None,
) -> str:
    """Return a chart of each step's value, or "" if they are few or the y axis can show none.

    `held_out` holds pairs of a step and a value, for a second line. The x axis counts tokens if
    those of a step are known, and otherwise steps.
    """
    if len(values) < _FEWEST_STEPS or not any(value > 0 for value in values):
        return ""
    unit = step_tokens or 1

    def draw(axes: "Axes") -> None:
        if not 0 < 10 * min(values) < max(values):
            axes.set_yscale("linear")
        steps = np.arange(1, len(values) + 1)
        axes.plot(steps * unit, values, color=_COLOUR, gid="curve", label="each batch")
        if held_out:
            steps, held_out_values = np.array(held_out).T
            axes.plot(steps * unit, held_out_values, "o-", color=_HELD_OUT_COLOUR, label="held out")
            axes.legend()

    return _svg(draw, progress_label(bool(step_tokens)), y_label)


def overlay(lines: Mapping[str, Line], x_label: str, y_label: str) -> str:
    """Return a chart with a line for each label, or "" if none of them has more than a few points.

    The y axis is logarithmic if the values are positive and span more than a factor of ten.
    """
    if all(len(y) < FEWEST_POINTS for _, y in lines.values()):
        return ""
    values = np.concatenate([y for _, y in lines.values()])

    def draw(axes: "Axes") -> None:
        if not 0 < 10 * values.min() < values.max():
            axes.set_yscale("linear")
        handles = [
            axes.plot(*line, **line_style(index))[0] for index, line in enumerate(lines.values())
        ]
        add_legend(axes, handles, list(lines))

    return _svg(draw, x_label, y_label)


def add_legend(owner: Any, handles: Sequence[Any], labels: Sequence[str], **options: Any) -> None:
    """Give axes or a figure a legend, whose labels stay as they are typed."""
    legend = owner.legend(handles, ["label"] * len(labels), **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def progress_label(counts_tokens: bool) -> str:
    """Return the title of an x axis that follows training."""
    if counts_tokens:
        return "training tokens"
    return "step"


def line_style(index: int) -> dict[str, Any]:
    """Return the look of the line with this index, which is the same in all of a page's charts."""
    dashes = ("-", "--", ":")
    return {"color": f"C{index % 10}", "linestyle": dashes[index // 10 % 3], "linewidth": 1.3}


def figure_svg(draw: Callable[["Figure"], None], height: float, width: float = WIDTH) -> str:
    """Return the figure that `draw` fills. Its sizes are in inches."""
    import matplotlib
    from matplotlib.figure import Figure

    file = io.StringIO()
    with matplotlib.rc_context(_STYLE):
        figure = Figure((width, height))
        draw(figure)
        figure.savefig(file, format="svg", metadata=_NO_METADATA)
    document = file.getvalue()
    return document[document.index("<svg") :]  # A page has no use for the XML prolog.


def _svg(draw: Callable[["Axes"], None], x_label: str, y_label: str) -> str:
    def draw_figure(figure: "Figure") -> None:
        from matplotlib.ticker import EngFormatter, MaxNLocator

        figure.set_layout_engine("constrained")
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, yscale="log")
        if x_label == progress_label(counts_tokens=True):
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        elif x_label == progress_label(counts_tokens=False):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        draw(axes)

    width, height = _PLAIN_SIZE
    return figure_svg(draw_figure, height, width)
