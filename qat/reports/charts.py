"""Charts as SVG, to put in a page."""

import io
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOUR = "#c8401a"
# Labels stay text, whatever signs they hold, and the same chart gives the same bytes.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "qat", "axes.grid": True, "grid.color": "#e4e4e4"}


def scatter(points: Sequence[tuple[float, float, str]], x_label: str, y_label: str) -> str:
    """Labelled points, on a logarithmic y axis."""

    def draw(axes: "Axes") -> None:
        axes.margins(0.15)
        for x, y, label in (point for point in points if 0 < point[1] < math.inf):
            axes.plot(x, y, "o", color=_COLOUR)
            axes.annotate(label, (x, y), (6, -3), textcoords="offset points", parse_math=False)

    return _svg(draw, x_label, y_label) if any(0 < y < math.inf for _, y, _ in points) else ""


def curve(
    values: Sequence[float], x_label: str, y_label: str, held_out: Sequence[Sequence[float]] = ()
) -> str:
    """Values against their number, with some `held_out` points, on a logarithmic y axis."""

    def draw(axes: "Axes") -> None:
        axes.plot(range(1, len(values) + 1), values, color=_COLOUR, gid="curve")
        if held_out:
            axes.plot(*zip(*held_out, strict=True), "o-", color="#1a5fc8", label="held out")
            axes.legend()

    return _svg(draw, x_label, y_label) if any(value > 0 for value in values) else ""


def _svg(draw: Callable[["Axes"], None], x_label: str, y_label: str) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        figure, file = Figure((7.5, 3.4), layout="constrained"), io.StringIO()
        draw(figure.add_subplot(xlabel=x_label, ylabel=y_label, yscale="log"))
        figure.savefig(
            file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return "<svg" + file.getvalue().partition("<svg")[2]
