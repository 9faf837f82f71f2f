"""Two layouts in which a row is not a text or a chat: a single message, and token ids."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qat.data.columns import CHATS, SYSTEMS, TOOLS, Cells, cells_of
from qat.data.messages import CONTENT_KEYS, ROLE_KEYS, ROLES, role_named
from qat.data.sources import Row
from qat.layers.loss import IGNORED

TOKEN_IDS = "input_ids"
LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
BESIDE_TOKEN_IDS = ("labels", "attention_mask", "position_ids", "seq_lengths", *LOSS_MASKS)

_ORDERS = ("turn", "turn_id", "turn_index", "turn_number", "message_index", "position", "order")
_CHAT_NAME = re.compile(r"(.*id|conversation|chat|dialog(ue)?|session|thread|ticket)")


class Tokenized(NamedTuple):
    """A sample that came as token ids."""

    ids: NDArray[np.int64]
    learned: NDArray[np.bool_]


def holds_messages(deciding: Sequence[Cells]) -> bool:
    """Whether each of these rows is one message of a chat."""
    if not all(cells.keys() & {*CONTENT_KEYS, "tool_calls"} for cells in deciding):
        return False
    roles = [_role(cells) for cells in deciding]
    known = sum(role in ROLES for role in roles)
    return {"user", "assistant"} <= set(roles) and 2 * known > len(roles)


def chats_of_messages(rows: Iterable[Row], deciding: Sequence[Cells]) -> Iterator[Row]:
    """A row for each chat. Without a column that names the chat, a system prompt starts one."""
    if any(cells.get("parent_id") for cells in deciding):
        raise ValueError(
            "these messages form a tree by 'parent_id'; save each path through it as a chat"
        )
    column = _chat_column(deciding)
    chats: dict[object, list[Row]] = defaultdict(list)
    name: object = 0
    previous = None
    for row in rows:
        cells = cells_of(row)
        role = _role(cells)
        if column is not None and cells.get(column) not in (None, ""):
            name = str(cells[column])  # a spreadsheet may name a chat only in its first row
        elif column is None and role == "system" and previous != "system":
            name = len(chats)
        chats[name].append(row._replace(values=cells))
        previous = role
    for members in chats.values():
        messages = _in_order([cells_of(row) for row in members])
        values: Cells = {CHATS[0]: messages}
        for message in messages:
            message.pop(column or "", None)
            for key in (*SYSTEMS, *TOOLS):
                shared = message.pop(key, None)
                values[key] = values.get(key) or shared
        yield members[0]._replace(values=values)


def holds_token_ids(deciding: Sequence[Cells], text_names: Iterable[str]) -> bool:
    """Ids are read in place of a text beside them only if a mask says which are learned."""
    names = {name for cells in deciding for name in cells}
    if TOKEN_IDS not in names:
        return False
    return names.isdisjoint(text_names) or any(_masks(cells) for cells in deciding)


def tokenized(cells: Cells) -> list[Tokenized]:
    """The samples of a row of `input_ids`, which holds several if it was packed."""
    ids = _numbers(cells, TOKEN_IDS)
    if (ids < 0).any():
        raise ValueError(f"{TOKEN_IDS!r} holds {ids.min()}, which is no token")
    learned = np.ones(len(ids), bool)
    for name in _masks(cells):
        mask = _numbers(cells, name, len(ids))
        if name == "labels" and ((mask != IGNORED) & (mask != ids)).any():
            raise ValueError(
                f"each of 'labels' must be {IGNORED} or the token at the same place of "
                f"{TOKEN_IDS!r}, without a shift"
            )
        learned &= mask != (IGNORED if name == "labels" else 0)

    present = np.ones(len(ids), bool)
    if cells.get("attention_mask") is not None:
        present = _numbers(cells, "attention_mask", len(ids)) != 0
    starts = np.empty(0, np.int64)
    if cells.get("seq_lengths") is not None:
        starts = _numbers(cells, "seq_lengths").cumsum()[:-1]
    elif cells.get("position_ids") is not None:
        starts = np.flatnonzero(_numbers(cells, "position_ids", len(ids)) == 0)
    places = (part[present[part]] for part in np.split(np.arange(len(ids)), starts))
    samples = [Tokenized(ids[part], learned[part]) for part in places if len(part)]
    return samples or [Tokenized(ids[:0], learned[:0])]


def _masks(cells: Cells) -> list[str]:
    """The columns that say which tokens are learned. A lone label is a class, and no mask."""
    names = []
    for name in ("labels", *LOSS_MASKS):
        value = cells.get(name)
        if isinstance(value, list) or (isinstance(value, str) and value.startswith("[")):
            names.append(name)
    return names


def _numbers(cells: Cells, name: str, length: int | None = None) -> NDArray[np.int64]:
    value = cells.get(name) or []
    try:
        numbers = np.array(json.loads(value) if isinstance(value, str) else value)
    except (ValueError, RecursionError):
        numbers = np.array(None)
    if numbers.ndim != 1 or numbers.dtype.kind not in "bif" or (numbers % 1 != 0).any():
        raise ValueError(f"{name!r} must hold a list of whole numbers")
    if length not in (None, len(numbers)):
        raise ValueError(f"{name!r} has {len(numbers)} entries for {length} tokens")
    return numbers.astype(np.int64)


def _role(cells: Cells) -> str | None:
    return role_named(next(filter(None, map(cells.get, ROLE_KEYS)), None))


def _chat_column(deciding: Sequence[Cells]) -> str | None:
    """The column of ids that divides the messages into the most groups with both speakers."""
    best, most = None, 0
    for name in dict.fromkeys(name for cells in deciding for name in cells):
        if name in _ORDERS or not _CHAT_NAME.fullmatch(name):
            continue
        speakers: dict[str, set[str | None]] = defaultdict(set)
        group = ""
        for cells in deciding:
            if cells.get(name) not in (None, ""):
                group = str(cells[name])
            speakers[group].add(_role(cells))
        chats = sum({"user", "assistant"} <= roles for roles in speakers.values())
        if 2 * chats > len(speakers) and chats > most and "tool" not in name:
            best, most = name, chats
    return best


def _in_order(messages: list[Cells]) -> list[Cells]:
    """The messages by their numbers, if they have any, and without those."""
    for name in _ORDERS:
        numbers = [str(message.pop(name, None)) for message in messages]
        if all(map(str.isdecimal, numbers)) and len(set(numbers)) == len(numbers):
            places = sorted(range(len(messages)), key=lambda place: int(numbers[place]))
            messages = [messages[place] for place in places]
    return messages
