"""This module renders a chat template, and finds out by trial what the template reads and writes.

No model is known by name. Each trait comes from a probe: a short chat that holds a marker.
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

MARKER = "Zq7Mark"  # plain letters, which a template neither escapes nor trims
IMAGE = "<image>"
"""This text stands for an image in a message's content."""
TEMPLATE_ADVICE = "pass a template that writes them as --chat-template FILE"

# Probes are made of these.
_REASONING_MARKER = "Zq7Thought"
_QUESTION = {"role": "user", "content": "?"}
_MARKED_QUESTION = {"role": "user", "content": MARKER}
_MARKED_ANSWER = {"role": "assistant", "content": MARKER}
_RESULT = {"role": "tool", "content": "!", "name": "f", "tool_call_id": "123456789"}
_TOOL = {"name": "f", "description": "?", "parameters": {"type": "object", "properties": {}}}
_WITH_TOOLS = {"tools": [{"type": "function", "function": _TOOL}]}
_THINKING_SWITCHES = ({"enable_thinking": True}, {"thinking": True})

_TAG = r"<[^<>\s]+>"
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_ENDS_IN_THINK = re.compile(r"<think>\s*\Z")


class Ending(NamedTuple):
    """An ending tells how a template ends an assistant's turn that comes last."""

    missing: str = ""
    """This text has to be added to reach the token that stops generation."""
    trailer: str = ""
    """This text follows that token, and the model does not write it."""


class _CallForm(NamedTuple):
    """A form tells how a template wants a message with tool calls."""

    arguments_as_text: bool = False
    null_content: bool = False

    def applied_to(self, message: Message) -> Message:
        """Return a copy of a message in this form."""
        message = dict(message)
        if self.arguments_as_text:
            message["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        if self.null_content:
            message["content"] = None
        return message


class Renderer:
    """A renderer applies a chat template, and knows its traits.

    Args:
        tokenizer: Its template is used, unless there is a processor.
        processor: Its template is used for chats with images.
        today: The date for a template that writes one.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        processor: Any = None,
        today: datetime | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._template_owner = processor or tokenizer
        self._has_images = processor is not None
        self._today = today or datetime.now()
        if not self._template_owner.chat_template:
            raise ValueError(
                "this is a chat, but the model has no chat template; use its instruct version, or "
                "pass --chat-template FILE"
            )

    def render(
        self, chat: Sequence[Message], options: Mapping[str, Any], prompt: bool = False
    ) -> str:
        """Return a chat's text. With `prompt`, it ends in the generation prompt."""
        if self._has_images or self._takes_only_parts:
            chat = [message | {"content": self._as_parts(message["content"])} for message in chat]
        return self._apply(chat, options, prompt)

    def reads(self, key: str) -> bool:
        """Return whether the template's source names this key of a message."""
        return key in self._quoted_or_dotted_names

    def shared_length(self, first: str, second: str) -> int:
        """Return the length of the common prefix of two texts, without splitting a tag or word."""
        length = len(os.path.commonprefix([first, second]))  # noqa: RUF071
        for unit in self._tags_and_words.finditer(first):
            if unit.end() > length:
                return unit.start()
        return length

    @cached_property
    def takes_system(self) -> bool:
        """Return whether the template writes a system prompt."""
        return MARKER in self._probe([{"role": "system", "content": MARKER}, _QUESTION])

    # Reasoning

    def opens_reasoning(self, prompt: str) -> bool:
        """Return whether a generation prompt ends inside a block of reasoning."""
        if _ends_in_think(prompt):
            return True
        before_reasoning = self._reasoning_example.partition(_REASONING_MARKER)[0]
        tags = list(self._tags.finditer(before_reasoning))
        if not tags or _ENDS_IN_THINK.search(before_reasoning):
            return False
        opener = before_reasoning[tags[-1].start() :]  # Gemma 4's is "<|channel>thought\n"
        if not prompt.endswith(opener):
            return False
        # What ends every prompt may be only a header.
        return not self._probe([_QUESTION], self.thinking_options, prompt=True).endswith(opener)

    def closes_reasoning(self, text: str) -> bool:
        """Return whether a text holds the end of a block of reasoning."""
        closer = self._tag_after_reasoning or "</think>"
        return closer in text

    def reasoning_closer(self, prompt: str) -> str:
        """Return the text that ends the reasoning which this prompt has opened."""
        if prompt.endswith("<think>"):
            return "</think>"
        if _ends_in_think(prompt):
            return "\n</think>\n\n"
        return self._tag_after_reasoning

    @cached_property
    def reasoning_key(self) -> str | None:
        """Return the key of a message under which the template takes reasoning, if it has one."""
        for key in REASONING:
            if self.reads(key) and _REASONING_MARKER in self._probe_reasoning(key):
                return key
        return None

    @cached_property
    def strips_reasoning(self) -> bool:
        """Return whether the template has no such key, and removes every `<think>` block."""
        answer = {"role": "assistant", "content": f"<think>{_REASONING_MARKER}</think>{MARKER}"}
        text = self._probe([_QUESTION, answer])
        return self.reasoning_key is None and MARKER in text and _REASONING_MARKER not in text

    @cached_property
    def thinking_options(self) -> dict[str, Any]:
        """Return the options that allow reasoning, if the default prompt rules it out."""
        default_header = self._probe_after_marker([_MARKED_QUESTION], prompt=True)
        for switch in _THINKING_SWITCHES:
            header = self._probe_after_marker([_MARKED_QUESTION], switch, prompt=True)
            if header and header != default_header:
                return switch
        return {}

    @cached_property
    def _reasoning_example(self) -> str:
        """Return a rendered chat with marked reasoning, or "" if the template takes none."""
        if self.reasoning_key is None:
            return ""
        return self._probe_reasoning(self.reasoning_key)

    @cached_property
    def _tag_after_reasoning(self) -> str:
        tag = self._tags.search(self._reasoning_example.partition(_REASONING_MARKER)[2])
        if tag is None:
            return ""
        return tag[0]

    def _probe_reasoning(self, key: str) -> str:
        """Render a turn that has marked reasoning under `key`."""
        reasoning = {key: _REASONING_MARKER}
        text = self._probe([_QUESTION, _MARKED_ANSWER | reasoning], self.thinking_options)
        if _REASONING_MARKER in text:
            return text
        # Some templates write reasoning only before a tool call.
        call = self.with_calls(_marked_calls(1)) | reasoning
        return self._probe([_QUESTION, call], _WITH_TOOLS | self.thinking_options)

    # Tool calls

    def with_calls(self, message: Message) -> Message:
        """Return a message with tool calls in the form that this template reads."""
        return self._call_form.applied_to(message)

    @cached_property
    def _call_form(self) -> _CallForm:
        for null_content in (False, True):
            for arguments_as_text in (False, True):
                form = _CallForm(arguments_as_text, null_content)
                text = self._probe([_QUESTION, form.applied_to(_marked_calls(1))], _WITH_TOOLS)
                # A dict that is merely printed has the quotation marks of Python.
                if MARKER in text and f"'a': '{MARKER}'" not in text:
                    return form
        return _CallForm()

    # The ends of turns

    @cached_property
    def answer_ending(self) -> Ending:
        """Return the ending of a turn without tool calls."""
        when_last = self._probe_after_marker([_QUESTION, _MARKED_ANSWER])
        when_followed = self._probe_after_marker([_QUESTION, _MARKED_ANSWER, _QUESTION])
        before_eos, eos, after_eos = when_last.partition(self.tokenizer.eos_token or MARKER)
        if eos and when_followed.startswith(before_eos + eos):
            return Ending(trailer=after_eos)

        tag = self._tags.search(when_last)
        if tag is not None:
            # Several tags in a row end a turn together, unless they follow only the last turn.
            end = tag.end()
            while tag is not None and when_followed.startswith(when_last):
                end = tag.end()
                tag = self._tags.match(when_last, end)
            return Ending(trailer=when_last[end:])
        if when_last.strip():
            return Ending(trailer=when_last[len(when_last.rstrip()) :])
        return self._ending_by_next_role(when_last, when_followed)

    @cached_property
    def call_ending(self) -> Ending:
        """Return the ending of a turn that a tool's result follows."""
        if not self.answer_ending.missing:
            return self.answer_ending
        call = self.with_calls(_marked_calls(1))
        if MARKER not in self._probe([_QUESTION, call], _WITH_TOOLS):
            call = _MARKED_ANSWER  # a call may also be written out in the turn's words
        when_last = self._probe_after_calls([_QUESTION, call])
        when_followed = self._probe_after_calls([_QUESTION, call, _RESULT])
        return self._ending_by_next_role(when_last, when_followed)

    @cached_property
    def single_call_ending(self) -> Ending:
        """Return the ending of a turn with one tool call.

        The first templates of DeepSeek end a turn only if it has two calls or more.
        """
        after_one = self._probe_after_calls([_QUESTION, self.with_calls(_marked_calls(1))])
        after_two = self._probe_after_calls([_QUESTION, self.with_calls(_marked_calls(2))])
        if after_one and after_two != after_one and after_two.startswith(after_one):
            return Ending(missing=after_two[len(after_one) :])
        return self.call_ending

    def _ending_by_next_role(self, when_last: str, when_followed: str) -> Ending:
        """Return the ending of a turn that only the next role's token ends, as in GLM."""
        tag = self._tags.match(when_followed, len(when_last))
        if tag is None:
            return Ending()
        return Ending(missing=tag[0])

    # Rendering

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Return whether the template needs each content as a list of parts."""
        try:
            return MARKER not in self._apply([_MARKED_QUESTION], {}, prompt=True)
        except ValueError:
            return True

    def _as_parts(self, content: str | None) -> list[dict[str, str]]:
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
        """Return a pattern for the tokenizer's added tokens, and whatever else looks like one."""
        longest_first = sorted(self.tokenizer.get_added_vocab(), key=len, reverse=True)
        patterns = [re.escape(token) for token in longest_first if token.strip()]
        return re.compile("|".join([*patterns, _TAG]))

    @cached_property
    def _tags_and_words(self) -> re.Pattern[str]:
        return re.compile(rf"{self._tags.pattern}|\w+|.", re.DOTALL)

    @cached_property
    def _quoted_or_dotted_names(self) -> set[str]:
        return set(re.findall(r"""[.'"](\w+)""", str(self._template_owner.chat_template)))

    def _probe(
        self,
        chat: Sequence[Message],
        options: Mapping[str, Any] | None = None,
        prompt: bool = False,
    ) -> str:
        """Return a chat's text, or "" if the template refuses the chat."""
        try:
            return self.render(chat, options or {}, prompt)
        except ValueError:
            return ""

    def _probe_after_marker(
        self,
        chat: Sequence[Message],
        options: Mapping[str, Any] | None = None,
        prompt: bool = False,
    ) -> str:
        """Return what follows the first marker in a chat's text."""
        return self._probe(chat, options, prompt).partition(MARKER)[2]

    def _probe_after_calls(self, chat: Sequence[Message]) -> str:
        """Return what follows the last marker in the text of a chat with tools."""
        return self._probe(chat, _WITH_TOOLS).rpartition(MARKER)[2]

    def _apply(self, chat: Sequence[Message], options: Mapping[str, Any], prompt: bool) -> str:
        from jinja2 import TemplateError

        options = {**self._fixed_date_options, **options}
        try:
            text: str = self._template_owner.apply_chat_template(
                list(chat), tokenize=False, add_generation_prompt=prompt, **options
            )
        except (TemplateError, TypeError, AttributeError, LookupError) as error:
            raise ValueError(
                f"the chat template refuses this chat: {error}; mend the chat, or pass another "
                "template as --chat-template FILE"
            ) from None
        return text

    @cached_property
    def _fixed_date_options(self) -> dict[str, str]:
        """Return the options that fix the template's date, so that rows do not change overnight."""
        source = self._template_owner.chat_template
        if not isinstance(source, str) or not _DATE_CALL.search(source):
            return {}
        dated = _DATE_CALL.sub(lambda call: json.dumps(self._today.strftime(call[2])), source)
        return {"chat_template": dated}


def _ends_in_think(prompt: str) -> bool:
    # A prompt may be long, and only its end matters.
    return _ENDS_IN_THINK.search(prompt[-64:]) is not None


def _marked_calls(count: int) -> Message:
    """Return an assistant's turn of `count` tool calls, whose argument is the marker."""
    function = {"name": "f", "arguments": {"a": MARKER}}
    call = {"id": "123456789", "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": text}}
