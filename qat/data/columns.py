"""This module decides, from the first rows of a file, which columns hold the text."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from qat.data.sources import Row

logger = logging.getLogger(__name__)

CHATS = ("messages", "conversations", "conversation", "chat")
TEXTS = ("text", "content", "document", "body", "sentence")
PAIRS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("query", "response"),
    ("input", "output"),
)
# Language models also know these pairs.
INSTRUCTION_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("user", "assistant"),
)
# Language models read these columns beside a pair or a chat.
CONTEXTS = ("context", "passage", "input")
SYSTEMS = ("system", "system_prompt", "system_message")
TOOLS = ("tools", "functions")

DECIDING_ROWS = 1000
"""This many rows at the start of a file decide how all of it is read."""

# These keys of rows and turns describe the data, and are no part of it.
_METADATA = re.compile(
    r"(.*[_ -])?(ids?|uuid|idx|index|identifier|hash|url|source|category|topic|domain|tags?|split"
    r"|subset|dataset|lang|language|licen[sc]e|model|timestamp|date|time|created|version)"
    r"|.*_at|meta|metadata|type|header|country|state|hashed_ip|toxic|redacted|finish_reason"
    r"|skip_prompt_formatting|parallel_tool_calls|annotations|status"
)

Cells = dict[str, Any]


def cells_of(row: Row) -> Cells:
    """Return a row's values by their columns' names in lower case. A bare value is a `text`."""
    if isinstance(row.values, Mapping):
        return normalized(row.values)
    return normalized({"text": row.values})


def normalized(values: Mapping[Any, Any]) -> Cells:
    """Return a copy whose keys are in lower case, and which has None for NaN."""
    return {str(key).strip().casefold(): none_for_nan(value) for key, value in values.items()}


def none_for_nan(value: Any) -> Any:
    """Return None for NaN, which pandas writes for an empty cell."""
    if isinstance(value, float) and math.isnan(value):
        return None
    return value


def first_value(cells: Mapping[str, Any], names: Iterable[str]) -> Any:
    """Return the first of these cells that is not empty, or None."""
    for name in names:
        if cells.get(name):
            return cells[name]
    return None


def as_list(value: Any) -> list[Any]:
    """Return a list as it is, and anything else as a list of one item."""
    if isinstance(value, list):
        return value
    return [value]


def as_number(value: Any) -> float | None:
    """Return the number in a cell, which a table holds as text, or None if there is none."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def text_of(cells: Cells, name: str) -> str:
    """Return the text in the cell `name`, which must be there."""
    if name not in cells:
        raise ValueError(f"this row has no {name!r}")
    return as_text(cells[name], name)


def as_text(value: object, name: str) -> str:
    """Return a cell's value as text. An error calls the cell `name`."""
    if isinstance(value, dict | list | bool):
        raise ValueError(f"{name!r} holds a {type(value).__name__}, not text")
    if none_for_nan(value) is None:
        return ""
    text = str(value).replace("\r\n", "\n")
    check_unicode(text)
    return text


def check_unicode(text: str) -> None:
    """Refuse half a surrogate pair, which JSON can hold and no tokenizer takes."""
    text.encode()


def is_metadata(key: str) -> bool:
    """Return whether a key describes the data, as `id` and `source` do."""
    return _METADATA.fullmatch(key) is not None


def count_unread_cells(cells: Cells, read: Collection[str], left_out: Counter[str]) -> None:
    """Count a row's cells that hold words, and are neither `read` nor known as metadata."""
    for name, value in cells.items():
        if not value or name in read or is_metadata(name):
            continue
        values = [value]
        if isinstance(value, dict):
            values = list(value.values())
        if any(map(_has_words, values)):
            left_out[f"cells of the column {name!r}, which is not read"] += 1


def column_names(rows: Sequence[Cells]) -> list[str]:
    """Return every column of these rows, in the order of first appearance."""
    return list(dict.fromkeys(name for row in rows for name in row))


def known_names(text_column: str | None, prompt_column: str | None) -> set[str]:
    """Return the column names by which a header or a row is told from plain text."""
    names = {name.casefold() for name in (text_column, prompt_column) if name}
    if names:
        return names
    names = {*CHATS, *TEXTS, "input_ids", "chosen", "role"}
    for pair in PAIRS + INSTRUCTION_PAIRS:
        names.update(pair)
    return names


def holds_chats(rows: Sequence[Cells], column: str) -> bool:
    """Return whether a column holds lists of messages."""
    return column in CHATS or any(isinstance(row.get(column), list) for row in rows)


def text_columns(
    rows: Sequence[Cells],
    text_column: str | None,
    prompt_column: str | None,
    pairs: Sequence[tuple[str, str]] = (),
    beside: Callable[[tuple[str, ...], bool], Collection[str]] | None = None,
) -> tuple[str, ...]:
    """Return the name of the text's column, or the names of a prompt's and a completion's.

    A warning names the other columns that hold words. `count_unread_cells` counts their cells.

    Args:
        rows: The first rows of the data.
        text_column: The value of `--text-column`.
        prompt_column: The value of `--prompt-column`.
        pairs: Further pairs of names, which are tried before all others.
        beside: Given the chosen columns and whether they hold chats, it returns the other columns
            that the caller reads.
    """
    names = column_names(rows)
    with_words = [name for name in names if any(_has_words(row.get(name)) for row in rows)]
    if text_column or prompt_column:
        chosen = _named_columns(names, text_column, prompt_column)
    else:
        chosen = _usual_columns(names, with_words, pairs)

    read = set(chosen)
    if beside is not None:
        read.update(beside(chosen, holds_chats(rows, chosen[0])))
    unread = [name for name in with_words if name not in read]
    if unread:
        logger.warning("These columns are not read: %s.", ", ".join(map(repr, unread)))
    return chosen


def _named_columns(
    names: list[str], text_column: str | None, prompt_column: str | None
) -> tuple[str, ...]:
    """Return the columns that the user named, which must be among `names`."""
    if not text_column:
        raise ValueError("--prompt-column needs --text-column, which names the completion")
    chosen = tuple(name.strip().casefold() for name in (prompt_column, text_column) if name)
    for name in chosen:
        if name not in names:
            raise ValueError(f"there is no column {name!r}, only {', '.join(names)}")
    return chosen


def _usual_columns(
    names: list[str], with_words: list[str], pairs: Sequence[tuple[str, str]]
) -> tuple[str, ...]:
    """Return the columns of the first known layout that fits, or else the only one with words."""
    layouts: list[tuple[str, ...]] = list(pairs)
    layouts += [(name,) for name in CHATS]
    layouts.append(("text",))
    layouts += PAIRS
    for layout in layouts:
        if all(name in names for name in layout):
            return layout

    text_names = [name for name in TEXTS if name in names]
    for candidates in (text_names, with_words):
        # A name with a space in it may be the first text of a table that has no header.
        if len(candidates) == 1 and " " not in candidates[0]:
            return (candidates[0],)
    raise ValueError(
        f"it is not clear which column holds the text: {', '.join(with_words or names)}. Name it "
        "with --text-column, and a prompt with --prompt-column; a table needs a header row"
    )


def _has_words(value: object) -> bool:
    if isinstance(value, str):
        return any(map(str.isalpha, value))
    return isinstance(value, list)
