"""What a row means: a text, a prompt and its completion, or a chat; and which part is learned."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from qat.data.columns import (
    CHATS,
    CONTEXTS,
    DECIDING_ROWS,
    REQUESTS,
    SYSTEMS,
    TOOLS,
    Cells,
    cells_of,
    known_names,
    text_columns,
    text_of,
    unread_columns,
)
from qat.data.layouts import (
    BESIDE_TOKEN_IDS,
    TOKEN_IDS,
    Tokenized,
    chats_of_messages,
    holds_messages,
    holds_token_ids,
    tokenized,
)
from qat.data.marks import RowMarks, check_not_preferences, check_part
from qat.data.messages import Message, chat_of, introduced, plain_messages, tools_of
from qat.data.rendering import Renderer
from qat.data.sources import Row, naming
from qat.data.templates import Chat, Sample

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


logger = logging.getLogger(__name__)

FURTHER_SAMPLES = "further samples for turns that the chat template rewrites"

_OPTIONS = "chat_template_kwargs"
_INTRODUCING = (*SYSTEMS, "history", *TOOLS)
_QUESTIONS = ("prompt", "question", "instruction", "query", "input")


@dataclass
class Interpreter:
    """Turns rows into samples. `today` is the date for the templates that write one."""

    tokenizer: "PreTrainedTokenizerBase"
    text_column: str | None = None
    prompt_column: str | None = None
    learn_prompts: bool = False
    today: datetime | None = None
    _notes: list[str] = field(default_factory=list, init=False)

    def samples(
        self, rows: Iterator[Row], counts: Counter[str], in_order: bool = True
    ) -> Iterator[Sample | Tokenized]:
        """The samples of one file or data set, whose first rows decide the columns.

        `counts` learns of all that is left out. `in_order` is false for rows that are shuffled.
        """
        first = list(islice(rows, DECIDING_ROWS))
        deciding = [cells_of(row) for row in first]
        rows = chain(first, rows)
        with naming(first[0].place):
            if self.text_column is None and holds_messages(deciding):
                if not in_order:
                    raise ValueError("each row is one message of a chat, so pass --no-shuffle")
                rows = chats_of_messages(rows, deciding)
                first = list(islice(rows, DECIDING_ROWS))
                deciding = [cells_of(row) for row in first]
                rows = chain(first, rows)
            columns = self._columns(deciding)
        logger.info(
            "Taking the text of %s from %s.", first[0].origin, " and ".join(map(repr, columns))
        )
        is_chat = columns[0] in CHATS or any(isinstance(c.get(columns[0]), list) for c in deciding)
        read = (*columns, *self._beside(columns, is_chat))
        marks = RowMarks(deciding, has_answers=is_chat or len(columns) > 1)
        for row in rows:
            cells = cells_of(row)
            if row.padded:
                cells = _unpadded(cells)
            self._notes.clear()
            with naming(row.place):
                mark = marks.unwanted_by(cells, read)
                if mark is not None:
                    self._notes.append(f"rows that {mark!r} marks as unwanted")
                else:
                    yield from self._interpret(cells, columns, counts)
                    for name in unread_columns(cells, (*read, "label", "mask")):
                        counts[f"cells of the column {name!r}, which is not read"] += 1
            for note in self._notes:
                if not counts[note]:
                    logger.warning("%s has the first of the %s.", row.place, note)
                counts[note] += 1

    def _columns(self, deciding: list[Cells]) -> tuple[str, ...]:
        if self.text_column is None:
            if holds_token_ids(deciding, known_names(None, None) - {TOKEN_IDS}):
                return (TOKEN_IDS,)
            check_not_preferences(deciding, CHATS)
        has_chats = any(name in cells for cells in deciding for name in CHATS)
        pairs = () if has_chats else REQUESTS
        return text_columns(deciding, self.text_column, self.prompt_column, pairs, self._beside)

    def _interpret(
        self, cells: Cells, columns: tuple[str, ...], counts: Counter[str]
    ) -> Iterator[Sample | Tokenized]:
        if columns == (TOKEN_IDS,):
            yield from tokenized(cells)
            return
        messages = chat_of(cells, columns)
        if messages is not None:
            samples = self._chat(self._messages(messages, cells, columns), cells)
        elif len(columns) == 1:
            samples = iter([Sample(text_of(cells, columns[0]))])
        else:
            samples = self._pair(cells, columns)
        for index, sample in enumerate(samples):
            sample.text.encode()  # JSON can hold half a surrogate pair, which no tokenizer takes
            if index:
                counts[FURTHER_SAMPLES] += 1
            yield sample

    def _messages(
        self, given: list[object], cells: Cells, columns: tuple[str, ...]
    ) -> list[Message]:
        messages = plain_messages(given, check_part)
        if messages and all(message["role"] != "user" for message in messages):
            for name in _QUESTIONS:
                if name not in columns and cells.get(name):
                    raise ValueError(
                        f"this chat has no question, and {name!r} is not read; pass "
                        f"--prompt-column {name} --text-column {columns[-1]}"
                    )
        if len(columns) > 1 and isinstance(cells[columns[0]], list) and not self.learn_prompts:
            # As in TRL, the answers within a prompt are context.
            prompt = plain_messages(introduced(cells[columns[0]], cells), check_part)
            for message in messages[: min(len(prompt), len(messages) - 1)]:
                message["weight"] = 0
        return messages

    def _pair(self, cells: Cells, columns: tuple[str, ...]) -> Iterator[Sample]:
        completion = text_of(cells, columns[1])
        prompt = text_of(cells, columns[0]) if self.prompt_column else _in_context(cells, columns)
        # A prompt is taken as it is. A question or an instruction is put to a chat model.
        asks = columns[0] != "prompt" and not self.prompt_column
        if asks and completion.strip() and not prompt.strip():
            self._notes.append("answers without a question")
            return
        turns: list[object] = [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": completion},
        ]
        if not self.prompt_column:
            turns = introduced(turns, cells)
        messages = plain_messages(turns, check_part)
        has_tools = not self.prompt_column and tools_of(cells)
        if has_tools or (self.tokenizer.chat_template and (asks or len(messages) > 2)):
            yield from self._chat(messages, cells)
            return
        prompt = "\n\n".join(message["content"] for message in messages[:-1])
        if asks and not any(map(str.isspace, prompt[-1:] + completion[:1])):
            prompt += "\n\n"
        text = prompt + completion
        answers = [(len(prompt), len(text))] if completion.strip() else []
        yield Sample(text, answers, learns_prompts=self.learn_prompts)

    def _chat(self, messages: list[Message], cells: Cells) -> Iterator[Sample]:
        chat = Chat(messages, template_options(cells), self._renderer, self._notes.append)
        return chat.samples(self.learn_prompts)

    def _beside(self, columns: tuple[str, ...], is_chat: bool) -> tuple[str, ...]:
        """The columns that are read together with these."""
        if columns == (TOKEN_IDS,):
            return *BESIDE_TOKEN_IDS, *known_names(None, None)
        if is_chat:
            return *_INTRODUCING, _OPTIONS
        if len(columns) > 1 and not self.prompt_column:
            return *_INTRODUCING, *CONTEXTS, _OPTIONS
        return ()

    @cached_property
    def special_ids(self) -> list[int]:
        added = self.tokenizer.added_tokens_decoder
        return [number for number, token in added.items() if token.special]

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self.tokenizer, today=self.today)


def template_options(cells: Cells) -> dict[str, Any]:
    """The arguments that a row gives to the chat template."""
    options = cells.get(_OPTIONS) or {}
    if not isinstance(options, dict):
        raise ValueError(f"{_OPTIONS!r} must hold an object")
    return {"tools": tools_of(cells), **options}


def _in_context(cells: Cells, columns: tuple[str, ...]) -> str:
    """A passage comes before its question, and an instruction before its input."""
    given = [(name, cells.get(name)) for name in CONTEXTS if name not in columns]
    parts = [
        (name, p) for name, cell in given for p in (cell if isinstance(cell, list) else [cell])
    ]
    others = [text_of({name: part}, name) for name, part in parts]
    others, own = [text for text in others if text.strip()], text_of(cells, columns[0])
    return "\n\n".join([own, *others] if columns[0] == "instruction" else [*others, own])


def _unpadded(cells: Cells) -> Cells:
    """Arrow gives each object all the keys that any other has, as among tools' arguments."""

    def stripped(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: stripped(v) for k, v in value.items() if v is not None or k == "content"}
        return [*map(stripped, value)] if isinstance(value, list) else value

    return {name: stripped(value) for name, value in cells.items()}
