"""The rows of JSON and JSON Lines files."""

import json
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from qat.data.decoding import open_text

TOO_DEEP = f"JSON may nest less than {sys.getrecursionlimit():,} levels deep"
_HEAD = 2**20  # characters
_FIRST_OBJECT = re.compile(r'[\s\[]*(?=\{\s*")')
_FIRST_KEY = re.compile(r'\{\s*"([^"]*)"\s*:')
_MESSAGE_KEYS = {"role", "from"}


def starts_with_json_row(path: Path, encoding: str, known: Collection[str]) -> bool:
    """Whether a file starts with a message, or with a row that has a `known` column."""
    with open_text(path, encoding) as file:
        head = file.read(_HEAD)
        start = _FIRST_OBJECT.match(head)
        if start is None:
            return False
        head += file.readline()  # a row may be of any length
    names = {*known, "role"}
    try:
        first, _ = json.JSONDecoder().raw_decode(head, start.end())
    except (json.JSONDecodeError, RecursionError):
        # The row is broken, or goes on past the head. Reading it as rows finds out which.
        keys = _FIRST_KEY.findall(head[:_HEAD].lstrip()[:1000])
        return any(key.casefold() in names for key in keys)
    inner = [value[0] for value in first.values() if isinstance(value, list) and value]
    rows = [row for row in [first, *inner] if isinstance(row, dict)]
    return any(key.casefold() in names for row in rows for key in row)


def read_json(
    path: Path, encoding: str, known: Collection[str], counts: Counter[str]
) -> Iterator[tuple[str, object]]:
    """Each row with its place in the file. JSON Lines are read a line at a time."""
    with open_text(path, encoding) as file:
        start = file.tell()
        by_line = _is_json_lines(file, path)
        file.seek(start)
        if not by_line:
            rows = _rows_in(_parse(file.read(), path, 1), path, known, counts)
            for number, row in enumerate(rows, 1):
                yield f"row {number}", row
            return
        for line, text in enumerate(file, 1):
            if text.isspace():
                counts["blank rows"] += 1
                continue
            # Files that were joined keep their byte-order marks.
            yield f"line {line}", _parse(text.removeprefix("\ufeff").rstrip(), path, line)


def _is_json_lines(file: IO[str], path: Path) -> bool:
    """Whether the file is anything but one JSON value. Its suffix is often wrong about that."""
    lines = (line for line in iter(file.readline, "") if not line.isspace())
    first = next(lines, None)
    if first is None:
        return True
    if next(lines, None) is None:
        is_named_so = {".jsonl", ".ndjson"}.intersection(map(str.lower, path.suffixes))
        return bool(is_named_so) and not first.lstrip().startswith("[")
    try:
        json.loads(first)
    except json.JSONDecodeError as error:
        return error.pos < len(first.rstrip())  # otherwise the value goes on in the next line
    except RecursionError:
        pass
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
    """The rows of a list, of an object that holds one, or of an object of columns."""
    if isinstance(contents, list):
        return contents
    if not isinstance(contents, dict):
        return [contents]
    if any(key.casefold() in known and isinstance(contents[key], str) for key in contents):
        return [contents]  # one row, whose lists only annotate its text
    lists = {key: value for key, value in contents.items() if isinstance(value, list) and value}
    nested = [key for key, rows in lists.items() if isinstance(rows[0], dict)]
    if any(lists[key][0].keys() & _MESSAGE_KEYS for key in nested):
        return [contents]  # one conversation
    if len(nested) > 1:
        raise ValueError(f"{path} has several lists of rows ({', '.join(nested)}); keep one")
    if nested:
        if len(contents) > 1:
            counts["fields beside the rows of a JSON file"] += len(contents) - 1
        return lists[nested[0]]
    if lists and len(lists) == len(contents) and len({len(rows) for rows in lists.values()}) == 1:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [contents]
