"""What a row means: a text, a prompt and its completion, or a chat; and which part is learned."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from qat.data.columns import CHATS, DECIDING_ROWS, Cells, cells_of, text_columns, text_of
from qat.data.sources import TOO_DEEP, Row, naming

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


logger = logging.getLogger(__name__)

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


class Sample(NamedTuple):
    text: str
    learned: list[tuple[int, int]] | None = None  # spans of characters; None for all
    templated: bool = False  # the text holds its special tokens already


@dataclass
class Interpreter:
    tokenizer: "PreTrainedTokenizerBase"
    text_column: str | None = None
    prompt_column: str | None = None
    learn_prompts: bool = False

    def samples(self, rows: Iterator[Row]) -> Iterator[Sample]:
        """Of the rows of one file or data set, whose first ones decide the columns."""
        first = list(islice(rows, DECIDING_ROWS))
        with naming(first[0].place):
            columns = text_columns([*map(cells_of, first)], self.text_column, self.prompt_column)
        logger.info(
            "Taking the text of %s from %s.", first[0].origin, " and ".join(map(repr, columns))
        )
        for row in chain(first, rows):
            with naming(row.place):
                sample = self._interpret(cells_of(row), columns)
                sample.text.encode()
            yield sample._replace(learned=None) if self.learn_prompts else sample

    def _interpret(self, cells: Cells, columns: tuple[str, ...]) -> Sample:
        if (messages := chat_of(cells, columns)) is not None:
            return self._chat([plain_message(m) for m in messages], cells.get("tools"))
        *prompts, completion = (text_of(cells, name) for name in columns)
        if not prompts:
            return Sample(completion)
        text = prompts[0] + completion
        return Sample(text, [(len(prompts[0]), len(text))] if completion.strip() else [])

    def _chat(self, messages: list[dict[str, Any]], tools: object) -> Sample:
        from jinja2 import TemplateError

        if not self.tokenizer.chat_template:
            raise ValueError(
                "this is a chat, but the model has no chat template; use its instruct version"
            )

        def render(count: int, opening: bool = False) -> str:
            try:
                text: str = self.tokenizer.apply_chat_template(
                    messages[:count], tools=tools, tokenize=False, add_generation_prompt=opening
                )
            except (TemplateError, TypeError) as error:
                raise ValueError(f"the chat template refuses this chat: {error}") from None
            return text

        text, learned, cursor = render(len(messages)) if messages else "", [], 0
        for index, message in enumerate(messages):
            content = message["content"].strip()
            at = text.find(content, cursor)
            if message["role"] == "assistant":
                before, after = render(index, True) if index else "", render(index + 1)
                if index and text.startswith(after) and after.startswith(before):
                    learned.append((len(before), len(after)))
                elif at >= 0:  # some templates rewrite earlier turns; take the end marker too
                    learned.append((at, at + len(content) + 1))
                else:
                    raise ValueError("the chat template hides an assistant's turn")
                cursor = learned[-1][1]
            elif at >= 0:
                cursor = at + len(content)
        return Sample(text, learned, templated=True)


def chat_of(cells: Cells, columns: tuple[str, ...]) -> list[object] | None:
    """The messages, as they are given, if these columns hold a chat."""
    if missing := [name for name in columns if name not in cells]:
        raise ValueError(f"this row has no {missing[0]!r}")
    parts = [cells[name] for name in columns]
    if columns[0] in CHATS and isinstance(parts[0], str) and parts[0].strip():
        try:
            parts = [json.loads(parts[0])]  # a chat in a table's cell
        except json.JSONDecodeError:
            raise ValueError(f"{columns[0]!r} is not a list of messages in JSON") from None
        except RecursionError:
            raise ValueError(f"in {columns[0]!r}, {TOO_DEEP}") from None
        if not isinstance(parts[0], list):
            raise ValueError(f"{columns[0]!r} is not a list of messages in JSON")
    if not isinstance(parts[0], list):
        return None
    turns = [p if isinstance(p, list) else [{"role": "assistant", "content": p}] for p in parts]
    return [message for part in turns for message in part]


def plain_message(given: object) -> dict[str, Any]:
    message = {str(k).casefold(): v for k, v in given.items()} if isinstance(given, dict) else {}
    role = message.pop("role", None) or message.pop("from", None)
    content = message.pop("content", message.pop("value", None))
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        content = "".join(part["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(role, str) or not isinstance(content, str):
        raise ValueError(f"a message needs a 'role' and text as its 'content': {given!r:.80}")
    role = role.strip().casefold()
    rest = {key: value for key, value in message.items() if value is not None}
    return {**rest, "role": _ROLES.get(role, role), "content": content.replace("\r\n", "\n")}
