"""Rendering a chat template, and finding out by trial what it reads and writes.

No model is known by name. Each trait comes from rendering a short chat that holds a marker.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from qat.data.messages import REASONING, Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MARK = "Zq7Mark"  # plain letters, which a template neither escapes nor trims
IMAGE = "<image>"
"""The place of an image in a message's text."""
WAY_OUT = "pass a template that writes them as --chat-template FILE"

_THOUGHT = "Zq7Thought"
_ASKING = {"role": "user", "content": "?"}
_ANSWERING = {"role": "assistant", "content": MARK}
_RESULT = {"role": "tool", "content": "!", "name": "f", "tool_call_id": "123456789"}
_TOOL = {"name": "f", "description": "?", "parameters": {"type": "object", "properties": {}}}
_WITH_TOOLS = {"tools": [{"type": "function", "function": _TOOL}]}
_THINKING_SWITCHES = ({"enable_thinking": True}, {"thinking": True})
_TAG = r"<[^<>\s]+>"
_DATE = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")


class Ending(NamedTuple):
    """How a template ends an assistant's turn that comes last."""

    missing: str = ""
    """The text that has to be added to reach the token that stops generation."""
    trailer: str = ""
    """The text that follows that token, and which the model does not write."""


class Renderer:
    """A tokenizer's chat template. With a `processor`, its template, for chats with images."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        processor: Any = None,
        today: datetime | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._owner = processor or tokenizer
        self._has_images = processor is not None
        self._today = today or datetime.now()
        if not self._owner.chat_template:
            raise ValueError(
                "this is a chat, but the model has no chat template; use its instruct version, or "
                "pass --chat-template FILE"
            )

    def render(
        self, chat: Sequence[Message], options: Mapping[str, Any], prompt: bool = False
    ) -> str:
        """The chat's text. With `prompt`, it ends in the generation prompt."""
        if self._has_images or self._takes_only_parts:
            chat = [message | {"content": self._parts(message["content"])} for message in chat]
        return self._apply(chat, options, prompt)

    def reads(self, key: str) -> bool:
        """Whether the template's source names this key of a message."""
        return key in self._quoted_or_dotted_names

    def shared_length(self, first: str, second: str) -> int:
        """The length of the common beginning of two texts, which splits no tag or word."""
        length = len(os.path.commonprefix([first, second]))  # noqa: RUF071
        for unit in self._units.finditer(first):
            if unit.end() > length:
                return unit.start()
        return length

    def opens_thought(self, prompt: str) -> bool:
        """Whether a generation prompt ends inside a block of reasoning."""
        if _OPEN_THOUGHT.search(prompt[-64:]):
            return True
        before = self._thinking_sample.partition(_THOUGHT)[0]
        tags = list(self._tags.finditer(before))
        if not tags or _OPEN_THOUGHT.search(before):
            return False
        # Gemma 4's is "<|channel>thought\n". What ends every prompt may be only a header.
        opener = before[tags[-1].start() :]
        if not prompt.endswith(opener):
            return False
        return not self._try([_ASKING], self.thinking_options, prompt=True).endswith(opener)

    def closes_thought(self, text: str) -> bool:
        """Whether a text holds the end of a block of reasoning."""
        return (self.thought_closer("") or "</think>") in text

    def thought_closer(self, prompt: str) -> str:
        """The text that ends the reasoning which this prompt has opened."""
        if prompt.endswith("<think>"):
            return "</think>"
        if _OPEN_THOUGHT.search(prompt[-64:]):
            return "\n</think>\n\n"
        after = self._thinking_sample.partition(_THOUGHT)[2]
        tag = self._tags.search(after)
        return tag[0] if tag else ""

    @cached_property
    def takes_system(self) -> bool:
        return MARK in self._try([{"role": "system", "content": MARK}, _ASKING])

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key of a message under which the template takes reasoning, if it has one."""
        for key in REASONING:
            if self.reads(key) and _THOUGHT in self._with_reasoning(key):
                return key
        return None

    @cached_property
    def strips_reasoning(self) -> bool:
        """Whether it takes no reasoning, and removes `<think>` blocks even from the last turn."""
        inline = {"role": "assistant", "content": f"<think>{_THOUGHT}</think>{MARK}"}
        text = self._try([_ASKING, inline])
        return self.reasoning_key is None and MARK in text and _THOUGHT not in text

    @cached_property
    def thinking_options(self) -> dict[str, Any]:
        """The options that allow reasoning, where the default generation prompt rules it out."""
        asking = [{"role": "user", "content": MARK}]
        usual = self._try(asking, prompt=True).partition(MARK)[2]
        for switch in _THINKING_SWITCHES:
            if self._try(asking, switch, prompt=True).partition(MARK)[2] not in (usual, ""):
                return switch
        return {}

    def with_calls(self, message: Message) -> Message:
        """A message with tool calls, in the form that this template reads."""
        return _in_form(message, *self._call_form)

    @cached_property
    def answer_ending(self) -> Ending:
        closing = self._try([_ASKING, _ANSWERING]).partition(MARK)[2]
        following = self._try([_ASKING, _ANSWERING, _ASKING]).partition(MARK)[2]
        own, eos, rest = closing.partition(self.tokenizer.eos_token or MARK)
        if eos and following.startswith(own + eos):
            return Ending(trailer=rest)
        tag = self._tags.search(closing)
        if tag is not None:
            # Several tags in a row end a turn together, unless they follow only the last turn.
            end = tag.end()
            while tag is not None and following.startswith(closing):
                end = tag.end()
                tag = self._tags.match(closing, end)
            return Ending(trailer=closing[end:])
        if closing.strip():
            return Ending(trailer=closing[len(closing.rstrip()) :])
        return Ending(missing=self._next_role(closing, following))

    @cached_property
    def call_ending(self) -> Ending:
        """The ending of a turn that a tool's result follows."""
        if not self.answer_ending.missing:
            return self.answer_ending
        call = self.with_calls(_calling(1))
        if MARK not in self._try([_ASKING, call], _WITH_TOOLS):
            call = _ANSWERING  # a call may also be written out in the turn's words
        closing = self._try([_ASKING, call], _WITH_TOOLS).rpartition(MARK)[2]
        following = self._try([_ASKING, call, _RESULT], _WITH_TOOLS).rpartition(MARK)[2]
        return Ending(missing=self._next_role(closing, following))

    @cached_property
    def lone_call_ending(self) -> Ending:
        """The first templates of DeepSeek end a turn only if it has two calls or more."""
        one, two = (
            self._try([_ASKING, self.with_calls(_calling(count))], _WITH_TOOLS).rpartition(MARK)[2]
            for count in (1, 2)
        )
        if one and two != one and two.startswith(one):
            return Ending(missing=two[len(one) :])
        return self.call_ending

    def _next_role(self, closing: str, following: str) -> str:
        """In GLM's templates, a turn ends only by the token of the next one's role."""
        tag = self._tags.match(following, len(closing))
        return tag[0] if tag else ""

    @cached_property
    def _call_form(self) -> tuple[bool, bool]:
        """Whether it takes arguments as JSON text, and whether it needs None for no words."""
        for form in ((False, False), (True, False), (False, True), (True, True)):
            text = self._try([_ASKING, _in_form(_calling(1), *form)], _WITH_TOOLS)
            # A dict that is merely printed has the quotation marks of Python.
            if MARK in text and f"'a': '{MARK}'" not in text:
                return form
        return False, False

    @cached_property
    def _thinking_sample(self) -> str:
        if self.reasoning_key is None:
            return ""
        return self._with_reasoning(self.reasoning_key)

    def _with_reasoning(self, key: str) -> str:
        """Some templates write reasoning only before a tool call."""
        text = self._try([_ASKING, _ANSWERING | {key: _THOUGHT}], self.thinking_options)
        if _THOUGHT in text:
            return text
        call = self.with_calls(_calling(1)) | {key: _THOUGHT}
        return self._try([_ASKING, call], _WITH_TOOLS | self.thinking_options)

    @cached_property
    def _takes_only_parts(self) -> bool:
        try:
            return MARK not in self._apply([{"role": "user", "content": MARK}], {}, True)
        except ValueError:
            return True

    def _parts(self, content: str | None) -> list[dict[str, str]]:
        if not self._has_images or not content:
            return [{"type": "text", "text": content or ""}]
        parts = []
        for text in re.split(f"({IMAGE})", content):
            if text == IMAGE:
                parts.append({"type": "image"})
            elif text:
                parts.append({"type": "text", "text": text})
        return parts

    @cached_property
    def _tags(self) -> re.Pattern[str]:
        """Matches the tokenizer's added tokens, and whatever else looks like one."""
        added = sorted(self.tokenizer.get_added_vocab(), key=len, reverse=True)
        return re.compile("|".join([*(re.escape(text) for text in added if text.strip()), _TAG]))

    @cached_property
    def _units(self) -> re.Pattern[str]:
        return re.compile(rf"{self._tags.pattern}|\w+|.", re.DOTALL)

    @cached_property
    def _quoted_or_dotted_names(self) -> set[str]:
        return set(re.findall(r"""[.'"](\w+)""", str(self._owner.chat_template)))

    def _try(
        self,
        chat: Sequence[Message],
        options: Mapping[str, Any] | None = None,
        prompt: bool = False,
    ) -> str:
        """The chat's text, or nothing if the template refuses it."""
        try:
            return self.render(chat, options or {}, prompt)
        except ValueError:
            return ""

    def _apply(self, chat: Sequence[Message], options: Mapping[str, Any], prompt: bool) -> str:
        from jinja2 import TemplateError

        options = {**self._dated, **options}
        try:
            text: str = self._owner.apply_chat_template(
                list(chat), tokenize=False, add_generation_prompt=prompt, **options
            )
        except (TemplateError, TypeError, AttributeError, LookupError) as error:
            raise ValueError(
                f"the chat template refuses this chat: {error}; mend the chat, or pass another "
                "template as --chat-template FILE"
            ) from None
        return text

    @cached_property
    def _dated(self) -> dict[str, str]:
        """The template with a fixed date, if it writes today's. Rows must not change overnight."""
        source = self._owner.chat_template
        if not isinstance(source, str) or not _DATE.search(source):
            return {}
        dated = _DATE.sub(lambda call: json.dumps(self._today.strftime(call[2])), source)
        return {"chat_template": dated}


def _calling(count: int) -> Message:
    function = {"name": "f", "arguments": {"a": MARK}}
    call = {"id": "123456789", "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}


def _in_form(message: Message, as_text: bool, needs_none: bool) -> Message:
    message = dict(message)
    if as_text:
        message["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
    if needs_none:
        message["content"] = None
    return message


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": text}}
