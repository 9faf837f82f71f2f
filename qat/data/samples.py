"""What a row means: a text, a prompt and its completion, or a chat; and which part is learned."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from qat.data.sources import Row

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


_CHATS = ("messages", "conversations", "conversation", "chat")
_PAIRS = (("prompt", "completion"), ("prompt", "response"), ("question", "answer"))
_TEXTS = ("text", "content", "document", "body", "sentence")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


class Sample(NamedTuple):
    text: str
    learned: list[tuple[int, int]] | None = None  # spans of characters; None for all
    templated: bool = False  # the text holds its special tokens already


@dataclass
class Interpreter:
    """Finds the columns once for each file, from its first row."""

    tokenizer: "PreTrainedTokenizerBase"
    text_column: str | None = None
    prompt_column: str | None = None
    learn_prompts: bool = False
    _columns: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def known_names(self) -> set[str]:
        given = {name.casefold() for name in (self.text_column, self.prompt_column) if name}
        return given or {*_CHATS, *_TEXTS, *(name for pair in _PAIRS for name in pair)}

    def sample(self, row: Row) -> Sample:
        try:
            values = row.values if isinstance(row.values, Mapping) else {"text": row.values}
            values = {str(key).strip().casefold(): value for key, value in values.items()}
            if row.origin not in self._columns:
                self._columns[row.origin] = self._find_columns(values)
            columns = self._columns[row.origin]
            if missing := [name for name in columns if name not in values]:
                raise ValueError(f"this row has no {missing[0]!r}")
            sample = self._interpret([values[name] for name in columns], columns, values)
            sample.text.encode()  # JSON can hold half a surrogate pair, which no tokenizer takes
        except ValueError as error:
            raise ValueError(f"{row.place}: {error}") from None
        return sample._replace(learned=None) if self.learn_prompts else sample

    def _find_columns(self, values: dict[str, Any]) -> tuple[str, ...]:
        if self.prompt_column and not self.text_column:
            raise ValueError("--prompt-column needs --text-column, which names the completion")
        if self.text_column:
            given = [n.strip().casefold() for n in (self.prompt_column, self.text_column) if n]
            if missing := [name for name in given if name not in values]:
                raise ValueError(f"there is no column {missing[0]!r}, only {', '.join(values)}")
            return tuple(given)
        options = [*((n,) for n in _CHATS), ("text",), *_PAIRS]
        if found := next((names for names in options if values.keys() >= set(names)), None):
            return found
        wordy = [name for name, value in values.items() if _is_wordy(value)]
        for candidates in ([name for name in _TEXTS if name in values], wordy):
            if len(candidates) == 1 and " " not in candidates[0]:
                return (candidates[0],)
        raise ValueError(
            f"it is not clear which column holds the text: {', '.join(wordy or values)}. Name it "
            "with --text-column, and a prompt with --prompt-column; a table needs a header row"
        )

    def _interpret(self, parts: list[Any], columns: tuple[str, ...], row: dict[str, Any]) -> Sample:
        if columns[0] in _CHATS and isinstance(parts[0], str) and parts[0].strip():
            try:
                parts = [json.loads(parts[0])]  # a chat in a table's cell
            except json.JSONDecodeError:
                raise ValueError(f"{columns[0]!r} is not a list of messages in JSON") from None
        if isinstance(parts[0], list):
            turns = [
                p if isinstance(p, list) else [{"role": "assistant", "content": p}] for p in parts
            ]
            return self._chat([_message(m) for part in turns for m in part], row.get("tools"))
        for name, part in zip(columns, parts, strict=True):
            if isinstance(part, dict | list | bool):
                raise ValueError(f"{name!r} holds a {type(part).__name__}, not text")
        texts = ["" if part is None else str(part).replace("\r\n", "\n") for part in parts]
        if len(texts) == 1:
            return Sample(texts[0])
        prompt, completion = texts
        learned = [(len(prompt), len(prompt) + len(completion))] if completion.strip() else []
        return Sample(prompt + completion, learned)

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


def _message(given: object) -> dict[str, Any]:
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


def _is_wordy(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and any(map(str.isalpha, value)))
