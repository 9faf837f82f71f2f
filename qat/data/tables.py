"""CSV and TSV as spreadsheets save them: any separator, a title above the header, blank rows."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from qat.data.decoding import open_text

_SAMPLE = 200  # rows that decide the separator and the header


def read_table(
    path: Path, encoding: str, separator: str, known: Collection[str], counts: Counter[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row with its first line's number. A row that holds a `known` name is the header."""
    csv.field_size_limit(2**31 - 1)
    layouts = [_layout(path, encoding, s, known) for s in dict.fromkeys(separator + ",;\t|")]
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
    quoting = separator != "\t" or _parses(path, encoding, separator)
    rows = []
    try:
        for line, cells in islice(_cells(path, encoding, separator, quoting), _SAMPLE):
            if any(cell.strip() for cell in cells):
                rows.append((line, cells))
    except ValueError:
        pass  # the rows before the broken one decide; reading reports it
    if not rows:
        return (False, False, False), separator, quoting, 0
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    usual = Counter(filled).most_common(1)[0][0]
    full = [row for row, count in zip(rows, filled, strict=True) if count >= usual]
    named = [row for row in full[:10] if any(c.strip().casefold() in known for c in row[1])]
    line, header = (named or full)[0]
    fits = all(len(cells) <= len(header) for at, cells in rows if at > line)
    return (bool(named), len(header) > 1 and usual > 1, fits), separator, quoting, line


def _parses(path: Path, encoding: str, separator: str) -> bool:
    try:
        for _ in _cells(path, encoding, separator, quoting=True):
            pass
    except ValueError:
        return False
    return True


def _cells(
    path: Path, encoding: str, separator: str, quoting: bool, spaced: bool = False
) -> Iterator[tuple[int, list[str]]]:
    with open_text(path, encoding) as file:
        style: Any = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
        reader = csv.reader(
            file, delimiter=separator, quoting=style, skipinitialspace=spaced, strict=True
        )
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"{path}, line {line}: a quotation is not closed ({error})") from None
