"""What a row means: a text, a prompt and its completion, or a chat; and which part is learned."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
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
    text_columns,
    text_of,
)
from qat.data.messages import chat_of, introduced, plain_message, tools_of
from qat.data.sources import Row, naming
from qat.data.templates import ChatTemplate, Sample

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


logger = logging.getLogger(__name__)

_OPTIONS = "chat_template_kwargs"
_INTRODUCING = (*SYSTEMS, "history", *TOOLS)


@dataclass
class Interpreter:
    tokenizer: "PreTrainedTokenizerBase"
    text_column: str | None = None
    prompt_column: str | None = None
    learn_prompts: bool = False

    def samples(self, rows: Iterator[Row], counts: Counter[str]) -> Iterator[Sample]:
        """Of the rows of one file or data set, whose first ones decide the columns."""
        first = list(islice(rows, DECIDING_ROWS))
        deciding, flags = [*map(cells_of, first)], (self.text_column, self.prompt_column)
        chats = any(name in cells for cells in deciding for name in CHATS)
        with naming(first[0].place):
            columns = text_columns(deciding, *flags, () if chats else REQUESTS, self._beside)
        logger.info(
            "Taking the text of %s from %s.", first[0].origin, " and ".join(map(repr, columns))
        )
        for row in chain(first, rows):
            self._notes.clear()
            cells = cells_of(row)
            with naming(row.place):
                *parts, whole = self._interpret(_unpadded(cells) if row.padded else cells, columns)
                for sample in (*parts, whole):
                    sample.text.encode()
            for note in self._notes:
                if not counts[note]:
                    logger.warning("%s has the first of the %s.", row.place, note)
                counts[note] += 1
            counts["further samples for turns that the chat template rewrites"] += len(parts)
            yield from parts
            if self.learn_prompts or whole.learned != [] or not parts:
                yield whole._replace(learned=None) if self.learn_prompts else whole

    def _interpret(self, cells: Cells, columns: tuple[str, ...]) -> list[Sample]:
        if (messages := chat_of(cells, columns)) is not None:
            return self._chat(messages, cells)
        *prompts, completion = (text_of(cells, name) for name in columns)
        if not prompts:
            return [Sample(completion)]
        prompt = prompts[0] if self.prompt_column else _in_context(cells, columns)
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        messages = [*turns] if self.prompt_column else introduced([*turns], cells)
        # A prompt is taken as it is. A question or an instruction is put to a chat model.
        asks = columns[0] != "prompt" and not self.prompt_column
        if self.tokenizer.chat_template and (asks or len(messages) > 2):
            return self._chat(messages, cells)
        earlier = (plain_message(message)["content"] for message in messages[:-2])
        prompt = "\n\n".join([*earlier, prompt])
        if asks and not any(map(str.isspace, prompt[-1:] + completion[:1])):
            prompt += "\n\n"
        text = prompt + completion
        return [Sample(text, [(len(prompt), len(text))] if completion.strip() else [])]

    def _chat(self, messages: list[object], cells: Cells) -> list[Sample]:
        options = cells.get(_OPTIONS) or {}
        if not isinstance(options, dict):
            raise ValueError(f"{_OPTIONS!r} must hold an object")
        plain = [plain_message(message) for message in messages]
        return self._template.samples(plain, {"tools": tools_of(cells), **options})

    def _beside(self, columns: tuple[str, ...], is_chat: bool) -> tuple[str, ...]:
        """The columns that are read together with these."""
        if is_chat:
            return *_INTRODUCING, _OPTIONS
        return (*_INTRODUCING, *CONTEXTS) if columns[1:] and not self.prompt_column else ()

    @cached_property
    def _notes(self) -> list[str]:
        return []

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self._notes.append)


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
