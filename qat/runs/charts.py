"""Tables and charts as HTML and SVG. Every text that passes through here is escaped."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from html import escape

from qat.utils.tables import generic_name

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _PAD = 720, 320, 64, 44, 16


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{row(header, 'th')}{''.join(row(cells, 'td') for cells in rows)}</table>"


def scatter(points: Sequence[tuple[float, float, str]], x_label: str, y_label: str) -> str:
    """Labelled points, on a logarithmic y axis."""
    points = sorted((p for p in points if 0 < p[1] < math.inf), key=lambda p: -p[1])
    if not points:
        return ""
    frame, place = _axes([p[0] for p in points], [p[1] for p in points], x_label, y_label, 0.25)
    marks, taken = [], []  # type: ignore[var-annotated]
    for x, y, label in points:
        left, top = place(x, y)
        line = max([top, *(t + 13 for at, t in taken if abs(at - left) < 110)])
        taken.append((left, line))
        marks.append(f'<circle cx="{left:.1f}" cy="{top:.1f}" r="4"/>')
        marks.append(f'<text x="{left + 8:.1f}" y="{line + 4:.1f}">{escape(label)}</text>')
    return frame.format(marks="".join(marks))


def curve(values: Sequence[float], x_label: str, y_label: str) -> str:
    """Values against their number, on a logarithmic y axis. Long runs are averaged in spans."""
    span = math.ceil(len(values) / 400) or 1
    parts = ((start, values[start : start + span]) for start in range(0, len(values), span))
    points = [(start + 1, sum(part) / len(part)) for start, part in parts if sum(part) > 0]
    if not points:
        return ""
    frame, place = _axes([p[0] for p in points], [p[1] for p in points], x_label, y_label, 0.02)
    path = " ".join("{:.1f},{:.1f}".format(*place(*point)) for point in points)
    return frame.format(marks=f'<polyline points="{path}"/>')


def heat_map(values: Mapping[str, float], lowest: float, highest: float) -> str:
    """A row for each kind of layer and a column for each block; darker is larger."""
    rows: dict[str, dict[int, str]] = {}
    for name in values:
        index = re.search(r"(?<![^.])\d+(?![^.])", name)
        kind = generic_name(name).partition("*.")[2] or name
        cells = rows.setdefault(kind, {})
        cells[max(int(index[0]) if index else 0, max(cells, default=-1) + 1)] = name
    columns = range(max((max(cells) for cells in rows.values()), default=-1) + 1)
    lowest = max(lowest, highest * 1e-4, 1e-30)

    def cell(name: str | None) -> str:
        if name is None:
            return "<td></td>"
        share = math.log(max(values[name], lowest) / lowest) / math.log(max(highest / lowest, 1.01))
        title = escape(f"{name}: {values[name]:.3g}")
        return f'<td title="{title}" style="background:hsl(14 85% {97 - 67 * share:.0f}%)"></td>'

    head = "".join(f"<th>{index if index % 5 == 0 else ''}</th>" for index in columns)
    body = "".join(
        f"<tr><th>{escape(kind)}</th>{''.join(cell(cells.get(i)) for i in columns)}</tr>"
        for kind, cells in rows.items()
    )
    scale = (
        f"From {lowest:.2g} (lightest) to {highest:.2g} (darkest); point at a cell for its value."
    )
    return f'<table class="heat"><tr><th>block</th>{head}</tr>{body}</table><small>{scale}</small>'


def _axes(
    xs: Sequence[float], ys: Sequence[float], x_label: str, y_label: str, room: float
) -> tuple[str, Callable[[float, float], tuple[float, float]]]:
    reach = (max(xs) - min(xs)) or 1
    x0, x1 = min(xs) - 0.04 * reach, max(xs) + room * reach
    y0, y1 = math.log(min(ys) / 1.3), math.log(max(ys) * 1.3)

    def place(x: float, y: float) -> tuple[float, float]:
        left = _LEFT + (x - x0) / (x1 - x0) * (_WIDTH - _LEFT - _PAD)
        return left, _PAD + (y1 - math.log(y)) / (y1 - y0) * (_HEIGHT - _BOTTOM - _PAD)

    parts, floor = [], _HEIGHT - _BOTTOM
    for y in _log_ticks(math.exp(y0), math.exp(y1)):
        top = place(x0, y)[1]
        parts.append(f'<line x1="{_LEFT}" x2="{_WIDTH - _PAD}" y1="{top:.1f}" y2="{top:.1f}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{top + 4:.1f}" text-anchor="end">{y:g}</text>')
    for x in _ticks(x0, x1):
        left = place(x, ys[0])[0]
        parts.append(f'<text x="{left:.1f}" y="{floor + 16}" text-anchor="middle">{x:g}</text>')
    middle = 'text-anchor="middle"'
    parts.append(f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 6}" {middle}>{escape(x_label)}</text>')
    turned = f'transform="translate(12 {floor / 2}) rotate(-90)"'
    parts.append(f"<text {turned} {middle}>{escape(y_label)}</text>")
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(parts)}{{marks}}</svg>',
        place,
    )


def _ticks(low: float, high: float) -> list[float]:
    """A few evenly spaced, round numbers in this range."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 7))
    step = next(unit * n for n in (1, 2, 5, 10) if (high - low) / (unit * n) <= 7)
    return [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    if high < 8 * low:
        return _ticks(low, high)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    factors = (1, 2, 5) if high < 1000 * low else (1,)
    return [y for p in powers for n in factors if low <= (y := n * 10.0**p) <= high]
