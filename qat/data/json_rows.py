"""This module reads the rows of JSON and JSON Lines files."""

import json
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from qat.data.decoding import check_no_code_fence, open_text

TOO_DEEP = f"JSON may nest less than {sys.getrecursionlimit():,} levels deep"

_HEAD_CHARACTERS = 2**20
_BEFORE_FIRST_OBJECT = re.compile(r'[\s\[]*(?=\{\s*")')
_FIRST_KEY = re.compile(r'\{\s*"([^"]*)"\s*:')
_MESSAGE_KEYS = {"role", "from"}


def starts_with_json_row(path: Path, encoding: str, known: Collection[str]) -> bool:
    """Return whether a file starts with a message, or with a row that has a `known` column."""
    with open_text(path, encoding) as file:
        head = file.read(_HEAD_CHARACTERS)
        start = _BEFORE_FIRST_OBJECT.match(head)
        if start is None:
            return False
        head += file.readline()  # a row may be of any length

    try:
        first_row, _ = json.JSONDecoder().raw_decode(head, start.end())
    except (json.JSONDecodeError, RecursionError):
        # The row is broken, or goes on past the head. Reading it as rows finds out which.
        keys = _FIRST_KEY.findall(head[:_HEAD_CHARACTERS].lstrip()[:1000])
    else:
        keys = list(first_row)
        for value in first_row.values():
            if _is_list_of_objects(value):
                keys.extend(value[0])
    names = {*known, "role"}
    return any(key.casefold() in names for key in keys)


def read_json(
    path: Path, encoding: str, known: Collection[str], counts: Counter[str]
) -> Iterator[tuple[str, object]]:
    """Yield each row after its place in the file. JSON Lines are read a line at a time."""
    check_no_code_fence(path, encoding)
    with open_text(path, encoding) as file:
        start = file.tell()
        is_json_lines = _is_json_lines(file, path)
        file.seek(start)
        if not is_json_lines:
            contents = _parse(file.read(), path, first_line=1)
            for number, row in enumerate(_rows_in(contents, path, known, counts), 1):
                yield f"row {number}", row
            return
        for line, text in enumerate(file, 1):
            if text.isspace():
                counts["blank rows"] += 1
                continue
            # Files that were joined keep their byte-order marks.
            yield f"line {line}", _parse(text.removeprefix("\ufeff").rstrip(), path, line)


def _is_json_lines(file: IO[str], path: Path) -> bool:
    """Return whether a file is anything but one JSON value. Its suffix is often wrong on that."""
    lines = (line for line in iter(file.readline, "") if not line.isspace())
    first_line = next(lines, None)
    if first_line is None:
        return True
    if next(lines, None) is None:
        has_suffix = any(suffix.lower() in (".jsonl", ".ndjson") for suffix in path.suffixes)
        return has_suffix and not first_line.lstrip().startswith("[")
    try:
        json.loads(first_line)
    except json.JSONDecodeError as error:
        continues_in_next_line = error.pos >= len(first_line.rstrip())
        return not continues_in_next_line
    except RecursionError:
        pass  # reading the line reports it
    return True


def _parse(text: str, path: Path, first_line: int) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"{path}, line {line}: broken JSON ({error.msg})") from None
    except RecursionError:
        raise ValueError(f"{path}, line {first_line}: broken JSON ({TOO_DEEP})") from None


def _rows_in(
    contents: object, path: Path, known: Collection[str], counts: Counter[str]
) -> list[object]:
    """Return the rows of a list, of an object that holds one, or of an object of columns."""
    if isinstance(contents, list):
        return contents
    if not isinstance(contents, dict):
        return [contents]
    if any(key.casefold() in known and isinstance(contents[key], str) for key in contents):
        return [contents]  # it is one row, whose lists only annotate its text

    row_keys = [key for key, value in contents.items() if _is_list_of_objects(value)]
    if any(contents[key][0].keys() & _MESSAGE_KEYS for key in row_keys):
        return [contents]  # it is one chat
    if len(row_keys) > 1:
        raise ValueError(f"{path} has several lists of rows ({', '.join(row_keys)}); keep one")
    if row_keys:
        if len(contents) > 1:
            counts["fields beside the rows of a JSON file"] += len(contents) - 1
        rows: list[object] = contents[row_keys[0]]
        return rows

    columns = list(contents.values())
    are_lists = all(isinstance(column, list) and column for column in columns)
    if are_lists and len({len(column) for column in columns}) == 1:
        return [dict(zip(contents, row, strict=True)) for row in zip(*columns, strict=True)]
    return [contents]


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], dict)
