"""CSV and TSV as spreadsheets save them: any separator, a title above the header, blank rows."""

import csv
import logging
import re
import statistics
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from qat.data.decoding import open_text

logger = logging.getLogger(__name__)

_SAMPLE = 200  # rows that decide the separator and the header
_HINT = re.compile(r'"?sep=(.)"?\r?\n?', re.IGNORECASE)  # Excel's first line
_NAME = re.compile(r"\s*[^\W\d][\w-]*( [\w-]+)?\s*")

Line = tuple[int, list[str]]


def read_table(
    path: Path, encoding: str, separator: str, known: Collection[str], counts: Counter[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row with its first line's number. A row that holds a `known` name is the header."""
    csv.field_size_limit(2**31 - 1)
    with open_text(path, encoding) as file:
        hint = _HINT.fullmatch(file.readline(16))
    separators = hint[1] if hint else dict.fromkeys(separator + ",;\t|")
    layouts = [_layout(path, encoding, s, known) for s in separators]
    _, separator, quoting, header_line = max(layouts, key=lambda layout: layout[0])
    first = next((c for n, c in _cells(path, encoding, separator, quoting) if n == header_line), [])
    # A space that follows every separator of the header is no part of the cells.
    spaced = len(first) > 1 and all(cell.startswith(" ") for cell in first[1:] if cell)
    header: list[str] = []
    for line, cells in _cells(path, encoding, separator, quoting, spaced):
        if not any(cell.strip() for cell in cells):
            counts["blank rows"] += 1
        elif line < header_line:
            counts["lines above a header"] += 1
        elif not header:
            header = [cell.strip() for cell in cells]
            names = Counter(name.casefold() for name in header if name)
            if repeated := [name for name, count in names.items() if count > 1]:
                raise ValueError(f"{path}, line {line}: two columns are called {repeated[0]!r}")
        elif [cell.strip() for cell in cells] == header:
            counts["repeated headers"] += 1
        elif any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(
                f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}; "
                f"put text that holds {separator!r} in double quotes"
            )
        else:
            yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _layout(
    path: Path, encoding: str, separator: str, known: Collection[str]
) -> tuple[tuple[bool, bool, bool], str, bool, int]:
    """How well `separator` fits, whether cells are quoted, and the header's line."""
    # A TSV is often written without quoting, so that a quotation mark in it is only text.
    quoting = separator != "\t" or _is_quoted(path, encoding)
    rows, blank = [], set[int]()
    try:
        for line, cells in islice(_cells(path, encoding, separator, quoting), _SAMPLE):
            if any(cell.strip() for cell in cells):
                rows.append((line, cells))
            else:
                blank.add(line)
    except ValueError:
        pass  # the rows before the broken one decide; reading reports it
    if not rows:
        return (False, False, False), separator, quoting, 0
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    usual = Counter(filled).most_common(1)[0][0]
    full = [row for row, count in zip(rows, filled, strict=True) if count >= usual]
    named = [row for row in full[:10] if any(c.strip().casefold() in known for c in row[1])]
    line, header = named[0] if named else _below_notes(path, rows, full, blank) or full[0]
    fits = all(len(cells) <= len(header) for at, cells in rows if at > line)
    return (bool(named), len(header) > 1 and usual > 1, fits), separator, quoting, line


def _below_notes(path: Path, rows: list[Line], full: list[Line], blank: set[int]) -> Line | None:
    """A header under a blank line, above which are notes as wide as the table."""
    for line, cells in full[1:10]:
        below = [row for at, row in rows if at > line and len(row) == len(cells)]
        if line - 1 not in blank or not below or not all(map(_NAME.fullmatch, cells)):
            continue
        if any(
            all(re.match(r"\s*-?\d", cell) for cell in column)
            for column in zip(*below, strict=True)
        ):
            return line, cells
        if statistics.median(max(map(len, row)) for row in below) > 3 * max(map(len, cells)):
            raise ValueError(
                f"{path}: the header may be line {full[0][0]} or line {line}; remove what is above "
                "it, or name a column with --text-column"
            )
    return None


def _is_quoted(path: Path, encoding: str) -> bool:
    """Not if quotation marks would join lines that are whole rows already."""
    try:
        cells = _cells(path, encoding, "\t", quoting=True)
        joined = [line for line, row in cells if any("\n" in cell for cell in row)]
    except ValueError:
        return False
    lines = _cells(path, encoding, "\t", quoting=False) if joined else ()
    widths = {len(row) for line, row in lines if row and line >= joined[0]}
    if widths == {1}:
        logger.warning("%s, line %d: quotation marks join several lines.", path, joined[0])
    return len(widths) != 1 or widths == {1}


def _cells(
    path: Path, encoding: str, separator: str, quoting: bool, spaced: bool = False
) -> Iterator[tuple[int, list[str]]]:
    with open_text(path, encoding) as file:
        style: Any = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
        first = file.readline()
        reader = csv.reader(
            chain(["\n" if _HINT.fullmatch(first) else first], file),
            delimiter=separator,
            quoting=style,
            skipinitialspace=spaced,
            strict=True,
        )
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"{path}, line {line}: a quotation is not closed ({error})") from None
