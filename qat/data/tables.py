"""CSV and TSV as spreadsheets save them: any separator, a title above the header, blank rows."""

import csv
import re
import statistics
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from qat.data.decoding import open_text

_SAMPLE = 200  # rows that decide the separator and the header
_HINT = re.compile(r'"?sep=(.)"?\r?\n?', re.IGNORECASE)  # Excel's first line
_NAME = re.compile(r"\s*[^\W\d][\w-]*( [\w-]+)?\s*")
_SENTENCE = re.compile(r"\S+(\s+\S+){4}|\s\S+[.!]\s*$")  # no column is called so
_LONGEST_HEADER = 2**16  # characters

Line = tuple[int, list[str]]


def header_separator(path: Path, encoding: str, known: Collection[str]) -> str | None:
    """The separator of a file whose first line is a header with a `known` name in it."""
    with open_text(path, encoding) as file:
        line = file.read(_LONGEST_HEADER).lstrip().partition("\n")[0]
    names = {name.strip('"').casefold() for name in re.split("[\t,;]", line)} - {""}
    if len(names) < 2 or not all(map(str.isidentifier, names)) or names.isdisjoint(known):
        return None
    if "\t" in line:
        return "\t"
    return ","


def read_table(
    path: Path, encoding: str, separator: str, known: Collection[str], counts: Counter[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row with its first line's number. A row that holds a `known` name is the header."""
    csv.field_size_limit(2**31 - 1)
    with open_text(path, encoding) as file:
        start = file.readline(16)
    if start.startswith("```"):
        raise ValueError(f"{path}, line 1: a Markdown code fence; remove the lines with ```")
    hint = _HINT.fullmatch(start)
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
            row = {}
            for name, cell in zip(header, cells, strict=False):
                if name:
                    row[name] = cell
                elif any(map(str.isalpha, cell)):
                    counts["cells in a column without a name"] += 1
            yield line, row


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
    if len(rows[0][1]) > 1 and _is_header_over_index(rows):
        filled[0] = len(rows[0][1])
    full = [row for row, count in zip(rows, filled, strict=True) if count >= usual]
    named = [row for row in full[:10] if _is_named_header(row, full, known)]
    line, header = named[0] if named else _below_notes(path, rows, full, blank) or full[0]
    fits = all(len(cells) <= len(header) for at, cells in rows if at > line)
    return (bool(named), len(header) > 1 and usual > 1, fits), separator, quoting, line


def _is_header_over_index(rows: list[Line]) -> bool:
    """Whether the first row names every column but the first, as pandas and R write a header."""
    corner, *names = rows[0][1]
    if corner.strip() or not all(name.strip() for name in names):
        return False
    # In a header of two rows, the second names the first column.
    return not all(_NAME.fullmatch(cell) for _, cells in rows[1:2] for cell in cells)


def _is_named_header(row: Line, full: list[Line], known: Collection[str]) -> bool:
    """Whether a row names a `known` column. `full` are the rows that are as wide as the table.

    Below another full row, such a word may be only a value, as "user" is in a column of roles. It
    is taken for one if a sentence stands beside it, its column has more such words, or no row
    follows.
    """
    _, cells = row
    columns = [index for index, cell in enumerate(cells) if cell.strip().casefold() in known]
    if not columns or row is full[0]:
        return bool(columns)
    for _, other in full[1:]:
        if other == cells:
            continue
        if any(cell.strip().casefold() in known for i, cell in enumerate(other) if i in columns):
            return False
    return row is not full[-1] and not any(_SENTENCE.search(cell) for cell in cells)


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
    # In a single column every line is a whole row, so the quoting that the format defines holds.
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
