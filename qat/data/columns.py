"""Deciding which columns hold the text, from many rows."""

import logging
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from qat.data.sources import Row

logger = logging.getLogger(__name__)

CHATS = ("messages", "conversations", "conversation", "chat")
PAIRS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("query", "response"),
    ("input", "output"),
)
# More pairs, for language models, which also read the columns below beside a pair or a chat.
REQUESTS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("user", "assistant"),
)
CONTEXTS = ("context", "passage", "input")
SYSTEMS, TOOLS = ("system", "system_prompt", "system_message"), ("tools", "functions")
TEXTS = ("text", "content", "document", "body", "sentence")
DECIDING_ROWS = 1000

# Keys of rows and turns that describe the data, and are no part of it.
_METADATA = re.compile(
    r"(.*[_ -])?(ids?|uuid|idx|index|identifier|hash|url|source|category|topic|domain|tags?|split"
    r"|subset|dataset|lang|language|licen[sc]e|model|timestamp|date|time|created|version)"
    r"|.*_at|meta|metadata|type|header|country|state|hashed_ip|toxic|redacted|finish_reason"
    r"|skip_prompt_formatting|parallel_tool_calls|annotations|status"
)

Cells = dict[str, Any]


def cells_of(row: Row) -> Cells:
    """By the columns' names in lower case."""
    values = row.values if isinstance(row.values, Mapping) else {"text": row.values}
    return {str(key).strip().casefold(): none_for_nan(value) for key, value in values.items()}


def none_for_nan(value: Any) -> Any:
    """pandas writes NaN for an empty cell."""
    if isinstance(value, float) and math.isnan(value):
        return None
    return value


def is_metadata(key: str) -> bool:
    return _METADATA.fullmatch(key) is not None


def unread_columns(cells: Cells, read: Collection[str]) -> list[str]:
    """The columns of a row that hold words, and are neither `read` nor known as metadata."""
    others = (name for name in cells if name not in read and not is_metadata(name))
    return [name for name in others if cells[name] and _is_wordy(cells[name])]


def known_names(text_column: str | None, prompt_column: str | None) -> set[str]:
    given = {name.casefold() for name in (text_column, prompt_column) if name}
    paired = (name for pair in (*PAIRS, *REQUESTS) for name in pair)
    return given or {*CHATS, *TEXTS, *paired, "input_ids", "chosen", "role"}


def text_columns(
    rows: Sequence[Cells],
    text_column: str | None,
    prompt_column: str | None,
    pairs: Sequence[tuple[str, str]] = (),
    beside: Callable[[tuple[str, ...], bool], Collection[str]] = lambda *_: (),
) -> tuple[str, ...]:
    """One name, or a prompt's and a completion's. `pairs` are more names that go together.

    Other columns with words in them are named in the log, but for those that the caller reads
    `beside` the chosen ones, given these and whether they hold chats.
    """
    names = list(dict.fromkeys(name for row in rows for name in row))
    wordy = [name for name in names if any(_is_wordy(row.get(name)) for row in rows)]
    chosen = _choose(names, wordy, text_column, prompt_column, pairs)
    is_chat = chosen[0] in CHATS or any(isinstance(row.get(chosen[0]), list) for row in rows)
    if unread := [name for name in wordy if name not in (*chosen, *beside(chosen, is_chat))]:
        logger.warning("These columns are not read: %s.", ", ".join(map(repr, unread)))
    return chosen


def _choose(
    names: list[str],
    wordy: list[str],
    text_column: str | None,
    prompt_column: str | None,
    pairs: Sequence[tuple[str, str]],
) -> tuple[str, ...]:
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
    value = none_for_nan(cells[name])
    if isinstance(value, dict | list | bool):
        raise ValueError(f"{name!r} holds a {type(value).__name__}, not text")
    text = "" if value is None else str(value).replace("\r\n", "\n")
    text.encode()  # JSON can hold half a surrogate pair, which no tokenizer takes
    return text


def _is_wordy(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and any(map(str.isalpha, value)))
