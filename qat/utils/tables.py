"""Tables as plain text."""

import re
from collections.abc import Sequence


def generic_name(name: str) -> str:
    """`name` with `*` for each index."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
