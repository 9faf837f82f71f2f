"""This module reads CSV and TSV files as spreadsheets save them.

They may have any separator, a title or notes above the header, and blank rows.
"""

import csv
import re
import statistics
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from qat.data.decoding import check_no_code_fence, open_text

_DECIDING_RECORDS = 200  # these decide the separator and the header
_HEADER_CANDIDATES = 10  # the header is among this many records of full width
_LONGEST_HEADER = 2**16  # characters
_LONGEST_CELL = 2**31 - 1
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?\r?\n?', re.IGNORECASE)  # Excel's first line
_COLUMN_NAME = re.compile(r"\s*[^\W\d][\w-]*( [\w-]+)?\s*")
_SENTENCE = re.compile(r"\S+(\s+\S+){4}|\s\S+[.!]\s*$")  # no column is called so
_NUMBER = re.compile(r"\s*-?\d")


class _Record(NamedTuple):
    """A record holds the cells of one row, and the number of the line on which it starts."""

    line: int
    cells: list[str]

    @property
    def filled_cells(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


@dataclass(frozen=True)
class _Reader:
    """A reader divides a file into records, in one dialect."""

    path: Path
    encoding: str
    separator: str
    quoted: bool = True
    skips_spaces: bool = False

    def records(self) -> Iterator[_Record]:
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        with open_text(self.path, self.encoding) as file:
            first_line = file.readline()
            if _SEPARATOR_HINT.fullmatch(first_line):
                first_line = "\n"
            reader = csv.reader(
                chain([first_line], file),
                delimiter=self.separator,
                quoting=quoting,
                skipinitialspace=self.skips_spaces,
                strict=True,
            )
            while True:
                line = reader.line_num + 1
                # The limit belongs to the whole process, so it is raised only for a moment.
                previous_limit = csv.field_size_limit(_LONGEST_CELL)
                try:
                    cells = next(reader, None)
                except csv.Error as error:
                    raise ValueError(
                        f"{self.path}, line {line}: a quotation is not closed ({error})"
                    ) from None
                finally:
                    csv.field_size_limit(previous_limit)
                if cells is None:
                    return
                yield _Record(line, cells)


class _Score(NamedTuple):
    """A score tells how well a separator suits a file. Earlier fields matter more."""

    has_known_column: bool = False
    has_several_columns: bool = False
    rows_fit_header: bool = False


class _Layout(NamedTuple):
    """A layout is one way to read a file as a table."""

    reader: _Reader
    header: _Record
    score: _Score


def header_separator(path: Path, encoding: str, known: Collection[str]) -> str | None:
    """Return the separator of a file whose first line is a header with a `known` name in it."""
    with open_text(path, encoding) as file:
        line = file.read(_LONGEST_HEADER).lstrip().partition("\n")[0]
    names = {name.strip('"').casefold() for name in re.split("[\t,;]", line)}
    names.discard("")
    if len(names) < 2 or not all(map(str.isidentifier, names)) or names.isdisjoint(known):
        return None
    if "\t" in line:
        return "\t"
    return ","


def read_table(
    path: Path, encoding: str, separator: str, known: Collection[str], counts: Counter[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row after the number of its first line.

    `separator` is used unless another suits better. A row with a `known` name is the header.
    """
    check_no_code_fence(path, encoding)
    layout = _best_layout(path, encoding, separator, known)
    reader = layout.reader
    later_names = layout.header.cells[1:]
    # A space that follows every separator of the header is no part of the cells.
    if later_names and all(name.startswith(" ") for name in later_names if name):
        reader = replace(reader, skips_spaces=True)

    header: list[str] = []
    for line, cells in reader.records():
        stripped = [cell.strip() for cell in cells]
        if not any(stripped):
            counts["blank rows"] += 1
        elif line < layout.header.line:
            counts["lines above a header"] += 1
        elif not header:
            header = stripped
            _check_names_differ(header, f"{path}, line {line}")
        elif stripped == header:
            counts["repeated headers"] += 1
        elif any(stripped[len(header) :]):
            raise ValueError(
                f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}; "
                f"put text that holds {reader.separator!r} in double quotes"
            )
        else:
            yield line, _named_cells(header, cells, counts)


def _check_names_differ(header: list[str], place: str) -> None:
    for name, count in Counter(name.casefold() for name in header if name).items():
        if count > 1:
            raise ValueError(f"{place}: two columns are called {name!r}")


def _named_cells(header: list[str], cells: list[str], counts: Counter[str]) -> dict[str, str]:
    row = {}
    for name, cell in zip(header, cells, strict=False):
        if name:
            row[name] = cell
        elif any(map(str.isalpha, cell)):
            counts["cells in a column without a name"] += 1
    return row


def _best_layout(path: Path, encoding: str, preferred: str, known: Collection[str]) -> _Layout:
    with open_text(path, encoding) as file:
        hint = _SEPARATOR_HINT.fullmatch(file.readline(16))
    separators = list(dict.fromkeys([preferred, ",", ";", "\t", "|"]))
    if hint:
        separators = [hint[1]]
    layouts = [_layout(_Reader(path, encoding, separator), known) for separator in separators]
    return max(layouts, key=lambda layout: layout.score)


def _layout(reader: _Reader, known: Collection[str]) -> _Layout:
    """Find the header under the separator of `reader`, and score the result."""
    # A TSV is often written without quoting, so that a quotation mark in it is only text.
    if reader.separator == "\t" and not _is_quoted(reader):
        reader = replace(reader, quoted=False)
    records, blank_lines = _first_records(reader)
    if not records:
        return _Layout(reader, _Record(0, []), _Score())

    widths = [record.filled_cells for record in records]
    usual_width = Counter(widths).most_common(1)[0][0]
    if _is_header_over_index(records):
        widths[0] = len(records[0].cells)
    full = [record for record, width in zip(records, widths, strict=True) if width >= usual_width]

    known_header = _header_with_known_name(full, known)
    header = known_header or _header_below_notes(reader.path, records, full, blank_lines)
    if header is None:
        header = full[0]
    below = [record for record in records if record.line > header.line]
    score = _Score(
        has_known_column=known_header is not None,
        has_several_columns=len(header.cells) > 1 and usual_width > 1,
        rows_fit_header=all(len(record.cells) <= len(header.cells) for record in below),
    )
    return _Layout(reader, header, score)


def _first_records(reader: _Reader) -> tuple[list[_Record], set[int]]:
    """Return the first records that are not blank, and the numbers of the blank lines."""
    records = []
    blank_lines = set()
    try:
        for record in islice(reader.records(), _DECIDING_RECORDS):
            if record.filled_cells:
                records.append(record)
            else:
                blank_lines.add(record.line)
    except ValueError:
        pass  # the records before the broken one decide, and reading reports it
    return records, blank_lines


def _is_header_over_index(records: list[_Record]) -> bool:
    """Return whether the first record names every column but the first, as pandas and R do."""
    corner, *names = records[0].cells
    if corner.strip() or not names or not all(name.strip() for name in names):
        return False
    # In a header of two rows, the second names the first column.
    return len(records) > 1 and not _looks_like_header(records[1])


def _header_with_known_name(full: list[_Record], known: Collection[str]) -> _Record | None:
    """Return the first of the records of full width that names a `known` column."""
    for record in full[:_HEADER_CANDIDATES]:
        columns = _known_columns(record, known)
        if not columns:
            continue
        if record is full[0] or not _is_row_of_values(record, columns, full, known):
            return record
    return None


def _is_row_of_values(
    record: _Record, columns: set[int], full: list[_Record], known: Collection[str]
) -> bool:
    """Return whether a record's known words are only values, as "user" is in a column of roles.

    They are if no record follows, a sentence stands beside them, or their columns have more such.
    """
    if record is full[-1] or any(_SENTENCE.search(cell) for cell in record.cells):
        return True
    others = [other for other in full[1:] if other.cells != record.cells]
    return any(columns & _known_columns(other, known) for other in others)


def _known_columns(record: _Record, known: Collection[str]) -> set[int]:
    return {index for index, cell in enumerate(record.cells) if cell.strip().casefold() in known}


def _header_below_notes(
    path: Path, records: list[_Record], full: list[_Record], blank_lines: set[int]
) -> _Record | None:
    """Return a header under a blank line, if the notes above it are as wide as the table."""
    for candidate in full[1:_HEADER_CANDIDATES]:
        if candidate.line - 1 not in blank_lines or not _looks_like_header(candidate):
            continue
        rows = [
            record.cells
            for record in records
            if record.line > candidate.line and len(record.cells) == len(candidate.cells)
        ]
        if not rows:
            continue
        if any(all(map(_NUMBER.match, column)) for column in zip(*rows, strict=True)):
            return candidate
        longest_name = max(map(len, candidate.cells))
        typical_longest_cell = statistics.median(max(map(len, row)) for row in rows)
        if typical_longest_cell > 3 * longest_name:
            raise ValueError(
                f"{path}: the header may be line {full[0].line} or line {candidate.line}; remove "
                "what is above it, or name a column with --text-column"
            )
    return None


def _looks_like_header(record: _Record) -> bool:
    return all(_COLUMN_NAME.fullmatch(cell) for cell in record.cells)


def _is_quoted(reader: _Reader) -> bool:
    """Return whether a TSV is quoted. It is not if quoting would join lines that are whole rows."""
    try:
        joined_lines = [
            line for line, cells in reader.records() if any("\n" in cell for cell in cells)
        ]
    except ValueError:
        return False
    if not joined_lines:
        return True
    unquoted = replace(reader, quoted=False).records()
    widths = {len(cells) for line, cells in unquoted if cells and line >= joined_lines[0]}
    # In a single column every line is a whole row, so the quoting that the format defines holds.
    return len(widths) != 1 or widths == {1}
