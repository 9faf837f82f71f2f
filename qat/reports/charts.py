"""Draws charts as SVG, to put in a page. Each has a logarithmic y axis."""

import io
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOUR = "#c8401a"
_HELD_OUT_COLOUR = "#1a5fc8"
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
# Labels stay text, whatever signs they hold, and the same chart gives the same bytes.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "qat", "axes.grid": True, "grid.color": "#e4e4e4"}


def scatter(points: Sequence[tuple[float, float, str]], x_label: str, y_label: str) -> str:
    """Return a chart of labelled points, or "" if the y axis can show none of them."""
    visible = [(x, y, label) for x, y, label in points if 0 < y < math.inf]
    if not visible:
        return ""

    def draw(axes: "Axes") -> None:
        axes.margins(0.15)
        for x, y, label in visible:
            axes.plot(x, y, "o", color=_COLOUR)
            axes.annotate(label, (x, y), (6, -3), textcoords="offset points", parse_math=False)

    return _svg(draw, x_label, y_label)


def curve(
    values: Sequence[float], x_label: str, y_label: str, held_out: Sequence[Sequence[float]] = ()
) -> str:
    """Return a chart of each step's value, or "" if the y axis can show none of them.

    `held_out` holds pairs of a step and a value, for a second line.
    """
    if not any(value > 0 for value in values):
        return ""

    def draw(axes: "Axes") -> None:
        axes.plot(range(1, len(values) + 1), values, color=_COLOUR, gid="curve")
        if held_out:
            steps, held_out_values = zip(*held_out, strict=True)
            axes.plot(steps, held_out_values, "o-", color=_HELD_OUT_COLOUR, label="held out")
            axes.legend()

    return _svg(draw, x_label, y_label)


def _svg(draw: Callable[["Axes"], None], x_label: str, y_label: str) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    file = io.StringIO()
    with matplotlib.rc_context(_STYLE):
        figure = Figure((7.5, 3.4), layout="constrained")
        draw(figure.add_subplot(xlabel=x_label, ylabel=y_label, yscale="log"))
        figure.savefig(file, format="svg", metadata=_NO_METADATA)
    document = file.getvalue()
    return document[document.index("<svg") :]  # A page has no use for the XML prolog.
