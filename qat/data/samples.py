"""This module decides whether a row is a document, a pair or a chat, and what of it is learned."""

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
    INSTRUCTION_PAIRS,
    SYSTEMS,
    TOOLS,
    Cells,
    as_list,
    as_text,
    cells_of,
    check_unicode,
    count_unread_cells,
    holds_chats,
    known_names,
    text_columns,
    text_of,
)
from qat.data.marks import RowMarks, check_not_preferences, check_part
from qat.data.message_rows import chats_of_messages, holds_messages
from qat.data.messages import Message, chat_of, plain_messages, with_system_and_history
from qat.data.pretokenized import (
    BESIDE_TOKEN_IDS,
    TOKEN_IDS,
    Tokenized,
    holds_token_ids,
    tokenized_samples,
)
from qat.data.rendering import Renderer
from qat.data.sources import Row, naming
from qat.data.templates import Chat
from qat.data.tools import tools_of
from qat.data.transcripts import Sample

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


logger = logging.getLogger(__name__)

FURTHER_SAMPLES = "further samples for turns that the chat template rewrites"

_TEMPLATE_OPTIONS = "chat_template_kwargs"
BESIDE_CHATS = {"history", _TEMPLATE_OPTIONS}.union(SYSTEMS, TOOLS)
QUESTIONS = ("prompt", "question", "instruction", "query", "input")


@dataclass
class Interpreter:
    """An interpreter turns rows into samples. Its fields are those of `DataOptions`."""

    tokenizer: "PreTrainedTokenizerBase"
    text_column: str | None = None
    prompt_column: str | None = None
    learn_prompts: bool = False
    today: datetime | None = None
    _notes: list[str] = field(default_factory=list, init=False)
    """Each note describes something that is left out of the current row."""

    def samples(
        self, rows: Iterator[Row], counts: Counter[str], in_order: bool = True
    ) -> Iterator[Sample | Tokenized]:
        """Yield the samples of one file or data set, whose first rows decide the columns.

        `counts` receives all that is left out. `in_order` is false for rows that are shuffled.
        """
        first_row, first_cells, rows = _peek(rows)
        with naming(first_row.place):
            if self.text_column is None and holds_messages(first_cells):
                if not in_order:
                    raise ValueError("each row is one message of a chat, so pass --no-shuffle")
                _, first_cells, rows = _peek(chats_of_messages(rows, first_cells))
            columns = self._columns(first_cells)
        names = " and ".join(map(repr, columns))
        logger.info("Taking the text of %s from %s.", first_row.origin, names)

        is_chat = holds_chats(first_cells, columns[0])
        read = [*columns, *self._columns_beside(columns, is_chat)]
        read_or_marks = {*read, "label", "mask"}
        marks = RowMarks(first_cells, has_answers=is_chat or len(columns) > 1)
        for row in rows:
            cells = cells_of(row)
            if row.padded:
                cells = {name: _without_nulls(value) for name, value in cells.items()}
            self._notes.clear()
            with naming(row.place):
                mark = marks.unwanted_by(cells, read)
                if mark is None:
                    yield from self._samples_of_row(cells, columns, counts)
                    count_unread_cells(cells, read_or_marks, counts)
                else:
                    self._notes.append(f"rows that {mark!r} marks as unwanted")
            for note in self._notes:
                if not counts[note]:
                    logger.warning("%s has the first of the %s.", row.place, note)
                counts[note] += 1

    @cached_property
    def special_ids(self) -> list[int]:
        """Return the ids of the tokenizer's special tokens."""
        added_tokens = self.tokenizer.added_tokens_decoder
        return [token_id for token_id, token in added_tokens.items() if token.special]

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self.tokenizer, today=self.today)

    def _columns(self, first_cells: list[Cells]) -> tuple[str, ...]:
        """Return the column or the two columns that hold the text."""
        if self.text_column is None:
            text_names = known_names(None, None) - {TOKEN_IDS}
            if holds_token_ids(first_cells, text_names):
                return (TOKEN_IDS,)
            check_not_preferences(first_cells, CHATS)
        pairs: tuple[tuple[str, str], ...] = INSTRUCTION_PAIRS
        if any(name in cells for cells in first_cells for name in CHATS):
            pairs = ()
        return text_columns(
            first_cells, self.text_column, self.prompt_column, pairs, self._columns_beside
        )

    def _columns_beside(self, columns: tuple[str, ...], is_chat: bool) -> set[str]:
        """Return the columns that are read together with these."""
        if columns == (TOKEN_IDS,):
            return known_names(None, None).union(BESIDE_TOKEN_IDS)
        if is_chat:
            return BESIDE_CHATS
        if len(columns) > 1 and not self.prompt_column:
            return BESIDE_CHATS.union(CONTEXTS)
        return set()

    def _samples_of_row(
        self, cells: Cells, columns: tuple[str, ...], counts: Counter[str]
    ) -> Iterator[Sample | Tokenized]:
        if columns == (TOKEN_IDS,):
            yield from tokenized_samples(cells)
            return
        raw_messages = chat_of(cells, columns)
        if raw_messages is not None:
            samples = self._chat_samples(self._messages(raw_messages, cells, columns), cells)
        elif len(columns) == 1:
            samples = iter([Sample(text_of(cells, columns[0]))])
        else:
            samples = self._pair_samples(cells, columns)
        for index, sample in enumerate(samples):
            check_unicode(sample.text)
            if index > 0:
                counts[FURTHER_SAMPLES] += 1
            yield sample

    def _messages(
        self, raw_messages: list[object], cells: Cells, columns: tuple[str, ...]
    ) -> list[Message]:
        """Return a row's chat as plain messages."""
        messages = plain_messages(raw_messages, check_part)
        if messages and all(message["role"] != "user" for message in messages):
            _check_no_unread_question(cells, columns)
        prompt = cells[columns[0]]
        if len(columns) > 1 and isinstance(prompt, list) and not self.learn_prompts:
            # As in TRL, the answers within a prompt are context.
            prompt_messages = plain_messages(with_system_and_history(prompt, cells), check_part)
            for message in messages[:-1][: len(prompt_messages)]:
                message["weight"] = 0
        return messages

    def _pair_samples(self, cells: Cells, columns: tuple[str, ...]) -> Iterator[Sample]:
        """Yield the samples of a prompt and its completion.

        A prompt is joined to its completion as it is. A question or an instruction is a request,
        which is put to a chat model as the user's turn.
        """
        completion = text_of(cells, columns[1])
        if self.prompt_column:
            yield self._joined(text_of(cells, columns[0]), completion)
            return

        prompt = prompt_with_context(cells, columns)
        is_request = columns[0] != "prompt"
        if is_request and completion.strip() and not prompt.strip():
            self._notes.append("answers without a question")
            return
        turns: list[object] = [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": completion},
        ]
        messages = plain_messages(with_system_and_history(turns, cells), check_part)
        is_chat = is_request or len(messages) > 2
        if tools_of(cells) or (is_chat and self.tokenizer.chat_template):
            yield from self._chat_samples(messages, cells)
            return

        prompt = "\n\n".join(message["content"] for message in messages[:-1])
        has_space_between = prompt[-1:].isspace() or completion[:1].isspace()
        if is_request and not has_space_between:
            prompt += "\n\n"
        yield self._joined(prompt, completion)

    def _joined(self, prompt: str, completion: str) -> Sample:
        text = prompt + completion
        answers = []
        if completion.strip():
            answers.append((len(prompt), len(text)))
        return Sample(text, answers, learns_prompts=self.learn_prompts)

    def _chat_samples(self, messages: list[Message], cells: Cells) -> Iterator[Sample]:
        chat = Chat(messages, template_options(cells), self._renderer, self._notes.append)
        return chat.samples(self.learn_prompts)


def template_options(cells: Cells) -> dict[str, Any]:
    """Return the arguments that a row gives to the chat template."""
    options = cells.get(_TEMPLATE_OPTIONS) or {}
    if not isinstance(options, dict):
        raise ValueError(f"{_TEMPLATE_OPTIONS!r} must hold an object")
    return {"tools": tools_of(cells), **options}


def _peek(rows: Iterator[Row]) -> tuple[Row, list[Cells], Iterator[Row]]:
    """Return the first row, the cells of the rows that decide the columns, and all rows again."""
    first_rows = list(islice(rows, DECIDING_ROWS))
    return first_rows[0], [cells_of(row) for row in first_rows], chain(first_rows, rows)


def _check_no_unread_question(cells: Cells, columns: tuple[str, ...]) -> None:
    """Refuse a chat without a user's turn, if another column of its row holds the question."""
    for name in QUESTIONS:
        if name not in columns and cells.get(name):
            raise ValueError(
                f"this chat has no question, and {name!r} is not read; pass "
                f"--prompt-column {name} --text-column {columns[-1]}"
            )


def prompt_with_context(cells: Cells, columns: tuple[str, ...]) -> str:
    """Return a pair's prompt. A passage precedes its question, and an instruction its input."""
    contexts = []
    for name in CONTEXTS:
        if name in columns:
            continue
        for passage in as_list(cells.get(name)):
            text = as_text(passage, name)
            if text.strip():
                contexts.append(text)
    prompt = text_of(cells, columns[0])
    if columns[0] == "instruction":
        return "\n\n".join([prompt, *contexts])
    return "\n\n".join([*contexts, prompt])


def _without_nulls(value: Any) -> Any:
    """Remove the nulls with which Arrow gives each object all the keys that any other has.

    A message keeps its null `content`, without which it would be refused.
    """
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_nulls(item)
        for key, item in value.items()
        if item is not None or key == "content"
    }
