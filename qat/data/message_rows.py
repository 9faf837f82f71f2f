"""This module joins rows that each hold one message into chats."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from qat.data.columns import CHATS, SYSTEMS, TOOLS, Cells, as_number, cells_of, column_names
from qat.data.messages import CONTENT_KEYS, ROLES, role_of
from qat.data.sources import Row

_ORDER_COLUMNS = (
    "turn",
    "turn_id",
    "turn_index",
    "turn_number",
    "message_index",
    "position",
    "order",
)
_CHAT_COLUMN = re.compile(
    r".*id|(conv(ersation)?|chat|dialog(ue)?|session|thread|ticket)"
    r"([_ -]?(no|num|number|idx|index|key|name))?"
)
_SPEAKERS = {"user", "assistant"}


def holds_messages(first_rows: Sequence[Cells]) -> bool:
    """Return whether each of these rows is one message of a chat."""
    content_keys = {*CONTENT_KEYS, "tool_calls"}
    if any(content_keys.isdisjoint(cells) for cells in first_rows):
        return False
    roles = [role_of(cells) for cells in first_rows]
    known_roles = sum(role in ROLES for role in roles)
    return _SPEAKERS.issubset(roles) and 2 * known_roles > len(roles)


def chats_of_messages(rows: Iterable[Row], first_rows: Sequence[Cells]) -> Iterator[Row]:
    """Yield a row for each chat, which has the place of the chat's first row."""
    if any(cells.get("parent_id") for cells in first_rows):
        raise ValueError(
            "these messages form a tree by 'parent_id'; save each path through it as a chat"
        )
    id_column = _id_column(first_rows)
    for chat in _grouped(rows, id_column):
        messages = _in_order([cells_of(row) for row in chat])
        cells: Cells = {CHATS[0]: messages}
        for message in messages:
            if id_column is not None:
                message.pop(id_column, None)
            # Each row may repeat the system prompt and the tools of its chat.
            for name in SYSTEMS + TOOLS:
                value = message.pop(name, None)
                if not cells.get(name):
                    cells[name] = value
        yield chat[0]._replace(values=cells)


def _id_column(first_rows: Sequence[Cells]) -> str | None:
    """Return the column of ids that divides the rows into the most groups with both speakers."""
    best_column = None
    most_chats = 0
    for name in column_names(first_rows):
        if name in _ORDER_COLUMNS or "tool" in name or not _CHAT_COLUMN.fullmatch(name):
            continue
        groups = _grouped_by_id((Row("", "", cells) for cells in first_rows), name)
        chats = sum(_SPEAKERS.issubset(role_of(row.values) for row in rows) for rows in groups)
        if 2 * chats > len(groups) and chats > most_chats:
            best_column = name
            most_chats = chats
    return best_column


def _grouped(rows: Iterable[Row], id_column: str | None) -> list[list[Row]]:
    if id_column is None:
        return _grouped_by_start(rows)
    return _grouped_by_id(rows, id_column)


def _grouped_by_id(rows: Iterable[Row], column: str) -> list[list[Row]]:
    """Return the rows of each chat. A spreadsheet may give a chat's id only in its first row."""
    chats: dict[str, list[Row]] = defaultdict(list)
    chat_id = ""
    for row in rows:
        value = cells_of(row).get(column)
        if value not in (None, ""):
            chat_id = str(value)
        chats[chat_id].append(row)
    return list(chats.values())


def _grouped_by_start(rows: Iterable[Row]) -> list[list[Row]]:
    """Return the rows of each chat, where no column names the chats.

    A chat starts at a system prompt, or where the number of the turn falls back to an earlier one.
    """
    chats: list[list[Row]] = []
    previous_role = None
    previous_number = None
    numbers_in_chat: set[float | None] = set()
    for row in rows:
        cells = cells_of(row)
        role = role_of(cells)
        number = _turn_number(cells)
        has_fallen = number is not None and previous_number is not None and number < previous_number
        is_new_system = role == "system" and previous_role != "system"
        if not chats or is_new_system or (has_fallen and number in numbers_in_chat):
            chats.append([])
            numbers_in_chat.clear()
        chats[-1].append(row)
        numbers_in_chat.add(number)
        previous_role = role
        previous_number = number
    return chats


def _turn_number(cells: Cells) -> float | None:
    for name in _ORDER_COLUMNS:
        number = as_number(cells.get(name))
        if number is not None:
            return number
    return None


def _in_order(messages: list[Cells]) -> list[Cells]:
    """Return the messages sorted by their numbers, if all have one, and without those.

    A question and its answer may share a number, and then keep their order. A number that occurs
    twice for one role does not order the chat.
    """
    for name in _ORDER_COLUMNS:
        numbered = []
        for message in messages:
            number = as_number(message.pop(name, None))
            if number is not None:
                numbered.append((number, message))
        distinct_turns = {(number, role_of(message)) for number, message in numbered}
        if len(distinct_turns) == len(messages):
            numbered.sort(key=lambda pair: pair[0])
            messages = [message for _, message in numbered]
    return messages
