"""Where the assistant's own words lie in what a chat template writes.

Each turn is learned after the prompt that the model would get for it, up to its end-of-turn token.
Many templates rewrite a turn once another follows: they drop its reasoning, change its last token
or move the system prompt. Such a turn gets a sample of its own. What a template does is found by
trying it, so no model is known by name.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from qat.data.messages import REASONING, ROLES, Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Render = Callable[..., str]

_MARK = "Zq7Mark"  # plain letters, which a template neither escapes nor trims
_ASKING = {"role": "user", "content": "?"}
_ANSWERING = {"role": "assistant", "content": _MARK}
_THOUGHT = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*", re.DOTALL)
_NO_THOUGHT = re.compile(r"\s*(<think>)?\s*</think>\s*")
_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
_THINKING_TAGS = re.compile(r"(<think>\s*)?(</think>\s*)?\Z")


class Sample(NamedTuple):
    text: str
    learned: list[tuple[int, int]] | None = None  # spans of characters; None for all
    templated: bool = False  # the text holds its special tokens already


class _Turn(NamedTuple):
    prompt: str
    written: str


def use_chat_template(tokenizer: "PreTrainedTokenizerBase", path: str | Path) -> None:
    """Give a tokenizer, or a processor and its tokenizer, the Jinja template in a user's file."""
    try:
        template = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"--chat-template needs a Jinja file in UTF-8: {error}") from None
    tokenizer.chat_template = template
    getattr(tokenizer, "tokenizer", tokenizer).chat_template = template


class ChatTemplate:
    """`note` learns of whatever a chat holds that the model will not see or learn."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", note: Callable[[str], None]) -> None:
        if not tokenizer.chat_template:
            raise ValueError(
                "this is a chat, but the model has no chat template; use its instruct version"
            )
        self.tokenizer, self.note = tokenizer, note

    def samples(self, messages: list[Message], options: Mapping[str, Any]) -> list[Sample]:
        """One, unless turns are rewritten. The last is the whole chat. `options` are the
        template's, such as `tools`."""
        if not messages:
            return [Sample("", [], templated=True)]
        render: Render = partial(self._render, **options)
        roles = [message["role"] for message in messages[:2]]
        if roles == ["system", "user"] and not self._takes_system:
            self.note("system prompts that go into the user's turn, having no place of their own")
            joined = "\n\n".join(message["content"] for message in messages[:2])
            messages = [messages[1] | {"content": joined}, *messages[2:]]
        chat = [self._as_expected(message) for message in messages]
        self._note_hidden(chat, render, options.get("tools"))
        texts: dict[str, list[tuple[int, int]]] = {render(chat): []}
        for index in reversed(range(len(chat))):
            if (turn := self._turn(chat[: index + 1], messages[index], render)) is None:
                continue
            if (found := _place(turn, texts)) is None:
                if index == len(chat) - 1:  # the template has left something out of its own text
                    texts.clear()
                found = turn.prompt + turn.written + self._ending[1], len(turn.prompt)
            texts.setdefault(found[0], []).insert(0, (found[1], found[1] + len(turn.written)))
        return [Sample(text, spans, templated=True) for text, spans in reversed(texts.items())]

    def _turn(self, chat: list[Message], given: Message, render: Render) -> _Turn | None:
        """The last of `chat`, if it is to be learned. `given` is that message as it came."""
        if given["role"] != "assistant" or given.get("weight") == 0:
            return None
        (thought, answer), calls = _reasoning(given), given.get("tool_calls", ())
        if not (thought or answer.strip() or calls):
            self.note("empty answers")
            return None
        prompt, written = self._cut(chat, render)
        if thought is not None and self._thinks == "stripped":
            opened = _OPEN_THOUGHT.search(render(chat[:-1], True) if chat[1:] else "")
            prompt = _THINKING_TAGS.sub("", prompt) + (opened[0] if opened else "")
            written = ("" if opened else "<think>\n") + f"{thought}\n</think>\n\n{written}"
        if thought is None and (empty := _NO_THOUGHT.match(written)):
            prompt, written = prompt + empty[0], written[empty.end() :]

        if not all(call["function"]["name"] in written for call in calls):
            self.note("turns whose tool calls the chat template leaves out")
            return None
        if thought and not _shows(written, thought):
            self.note("turns whose reasoning the chat template leaves out")
        if not _shows(written, answer):
            if not calls:
                raise ValueError("the chat template hides an assistant's turn")
            self.note("words beside a tool call that the chat template leaves out")
        stop, trailer = self._ending
        return _Turn(prompt, written.removesuffix(trailer) + ("" if calls else stop))

    def _cut(self, chat: list[Message], render: Render) -> _Turn:
        """The prompt for the last message, and all that the template writes after it."""
        *earlier, last = chat
        text = render(chat)
        prompt = render(earlier, True) if earlier else render([_ANSWERING]).partition(_MARK)[0]
        if text.startswith(prompt):
            return _Turn(prompt, text[len(prompt) :])
        # The two differ in earlier turns, or in how this one opens: compare from the last on.
        header, rest = prompt, text
        if earlier and earlier[-1]["role"] != "assistant":
            marked = [*earlier[:-1], earlier[-1] | {"content": _MARK}]
            header, rest = (
                found.rpartition(_MARK)[2]
                for found in (render(marked, True), render([*marked, last]))
            )
        pairs = zip(_THINKING_TAGS.sub("", header), rest, strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return _Turn(prompt[: len(prompt) - len(header) + shared], rest[shared:])

    def _as_expected(self, given: Message) -> Message:
        """With its reasoning and its tool calls in the form that this template reads."""
        if given["role"] != "assistant":
            return given
        message, (thought, answer) = dict(given), _reasoning(given)
        if thought is not None and self._thinks is not None:
            message = {key: value for key, value in message.items() if key not in REASONING}
            message["content"] = answer
            if self._thinks != "stripped":
                message[self._thinks] = thought
        if "tool_calls" in message and self._takes_text:
            message["tool_calls"] = [*map(_as_text, message["tool_calls"])]
        return message

    def _note_hidden(self, chat: list[Message], render: Render, tools: Any) -> None:
        """What no prompt shows. The assistant's turns are checked one by one."""
        while chat and chat[-1]["role"] == "assistant":
            chat = chat[:-1]
        marks = {n: f"{_MARK}{n}Z" for n, m in enumerate(chat) if m["role"] != "assistant"}
        marked = [m | {"content": marks[n]} if n in marks else m for n, m in enumerate(chat)]
        text = render(marked, True) if chat else ""
        for index, mark in marks.items():
            if mark not in text:
                self.note(f"turns of {chat[index]['role']!r} that the chat template leaves out")
            elif chat[index]["role"] not in ROLES:
                self.note(f"turns of the unknown role {chat[index]['role']!r}, not learned")
        if tools and chat and text == render(marked, True, tools=None):
            self.note("lists of tools that the chat template leaves out")

    @cached_property
    def _ending(self) -> tuple[str, str]:
        """The token that must be added to end a turn, and what follows a turn's own last token."""
        added = sorted(self.tokenizer.get_added_vocab(), key=len, reverse=True)
        token = re.compile("|".join(re.escape(t) for t in added if t.strip()) or "(?!)")
        closing = self._try([_ASKING, _ANSWERING]).partition(_MARK)[2]
        following = self._try([_ASKING, _ANSWERING, _ASKING]).partition(_MARK)[2]
        own, eos, rest = closing.partition(self.tokenizer.eos_token or _MARK)
        if eos and following.startswith(own + eos):
            return "", rest
        if found := token.search(closing):
            return "", closing[found.end() :]
        if closing.strip():
            return "", closing[len(closing.rstrip()) :]
        # In GLM's, a turn ends only by the next one's role.
        found = token.match(following, len(closing))
        return found[0] if found else "", ""

    @cached_property
    def _takes_system(self) -> bool:
        return _MARK in self._try([{"role": "system", "content": _MARK}, _ASKING])

    @cached_property
    def _thinks(self) -> str | None:
        """The key under which it takes reasoning, or "stripped" if it never writes any."""
        for key in REASONING:
            if _MARK in self._try([_ASKING, {"role": "assistant", "content": "!", key: _MARK}]):
                return key
        inline = {"role": "assistant", "content": f"<think>{_MARK}</think>!"}
        return "stripped" if _MARK not in (self._try([_ASKING, inline]) or _MARK) else None

    @cached_property
    def _takes_text(self) -> bool:
        """Whether it takes a call's arguments as JSON text, and not as an object."""
        function = {"name": "f", "arguments": {"a": _MARK}}
        call = {"id": "123456789", "type": "function", "function": function}
        text = self._try([_ASKING, {"role": "assistant", "content": "", "tool_calls": [call]}])
        return _MARK not in text or f"'{_MARK}'" in text  # those quotes are Python's

    def _try(self, chat: list[Message]) -> str:
        with suppress(ValueError):
            return self._render(chat)
        return ""

    def _render(self, chat: list[Message], opening: bool = False, /, **options: Any) -> str:
        from jinja2 import TemplateError

        try:
            text: str = self.tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=opening, **options
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses this chat: {error}") from None
        return text


def _place(turn: _Turn, texts: Mapping[str, object]) -> tuple[str, int] | None:
    """A text that holds this turn after its own prompt, and where."""
    fits = (
        (text, len(prompt))
        for text in texts
        for prompt in _prompts(turn)
        if text.startswith(prompt + turn.written)
    )
    return next(fits, None)


def _prompts(turn: _Turn) -> Iterator[str]:
    """An empty thinking block is no part of an earlier turn."""
    yield turn.prompt
    if turn.prompt.rstrip().endswith("</think>"):
        yield turn.prompt.rpartition("<think>")[0]


def _reasoning(message: Message) -> tuple[str | None, str]:
    """The reasoning, if there is any, and the answer."""
    content = message["content"]
    if thought := next(filter(None, map(message.get, REASONING)), None):
        return str(thought).strip(), content
    found = _THOUGHT.match(content)
    # Reasoning may lack its first tag, which was the prompt's. An answer may also speak of tags.
    if not found or "<think>" in found[1]:
        return None, content
    return found[1].strip(), content[found.end() :]


def _as_text(call: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": text}}


def _shows(text: str, words: str) -> bool:
    return "".join(words.split()) in "".join(text.split())
