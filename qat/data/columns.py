"""Deciding which columns hold the text, from many rows."""

from collections.abc import Mapping, Sequence
from typing import Any

from qat.data.sources import Row

CHATS = ("messages", "conversations", "conversation", "chat")
PAIRS = (("prompt", "completion"), ("prompt", "response"), ("question", "answer"))
TEXTS = ("text", "content", "document", "body", "sentence")
DECIDING_ROWS = 1000

Cells = dict[str, Any]


def cells_of(row: Row) -> Cells:
    """By the columns' names in lower case."""
    values = row.values if isinstance(row.values, Mapping) else {"text": row.values}
    return {str(key).strip().casefold(): value for key, value in values.items()}


def known_names(text_column: str | None, prompt_column: str | None) -> set[str]:
    given = {name.casefold() for name in (text_column, prompt_column) if name}
    return given or {*CHATS, *TEXTS, *(name for pair in PAIRS for name in pair)}


def text_columns(
    rows: Sequence[Cells],
    text_column: str | None,
    prompt_column: str | None,
    pairs: Sequence[tuple[str, str]] = (),
) -> tuple[str, ...]:
    """One name, or a prompt's and a completion's. `pairs` are more names that go together."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    if prompt_column and not text_column:
        raise ValueError("--prompt-column needs --text-column, which names the completion")
    if text_column:
        given = [name.strip().casefold() for name in (prompt_column, text_column) if name]
        if missing := [name for name in given if name not in names]:
            raise ValueError(f"there is no column {missing[0]!r}, only {', '.join(names)}")
        return tuple(given)
    options = [*pairs, *((name,) for name in CHATS), ("text",), *PAIRS]
    if found := next((option for option in options if set(option) <= set(names)), None):
        return found
    wordy = [name for name in names if any(_is_wordy(row.get(name)) for row in rows)]
    for candidates in ([name for name in TEXTS if name in names], wordy):
        if len(candidates) == 1 and " " not in candidates[0]:
            return (candidates[0],)
    raise ValueError(
        f"it is not clear which column holds the text: {', '.join(wordy or names)}. Name it "
        "with --text-column, and a prompt with --prompt-column; a table needs a header row"
    )


def text_of(cells: Cells, name: str) -> str:
    if name not in cells:
        raise ValueError(f"this row has no {name!r}")
    if isinstance(value := cells[name], dict | list | bool):
        raise ValueError(f"{name!r} holds a {type(value).__name__}, not text")
    text = "" if value is None else str(value).replace("\r\n", "\n")
    text.encode()  # JSON can hold half a surrogate pair, which no tokenizer takes
    return text


def _is_wordy(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and any(map(str.isalpha, value)))
