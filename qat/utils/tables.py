"""Lays out tables of layers and results as plain text."""

import re
from collections.abc import Sequence


def generic_name(name: str) -> str:
    """Replace each index in a module's name by `*`, as in `model.layers.*.mlp`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return the rows in left-aligned columns, under a ruled header."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    lines = []
    for row in [header, rule, *rows]:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)
