"""This module finds the prompt and the completion of one turn in a chat template's text."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from qat.data.messages import REASONING, Message
from qat.data.rendering import MARKER, TEMPLATE_ADVICE, Ending, Renderer
from qat.data.transcripts import Turn

_INLINE_REASONING = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*", re.DOTALL)


class _Split(NamedTuple):
    """A split divides a rendered chat where its last message begins."""

    prompt: str
    completion: str
    prompt_only: str = ""
    """The generation prompt ends in this text, which the template omits from a finished turn."""


class TurnRenderer:
    """This class renders the assistant's turns of one chat, each after its generation prompt.

    Args:
        plain_messages: The chat.
        options: The template's arguments, such as `tools`.
        renderer: The template.
        note: It receives a description of each thing that the template leaves out of a turn.
    """

    def __init__(
        self,
        plain_messages: Sequence[Message],
        options: Mapping[str, Any],
        renderer: Renderer,
        note: Callable[[str], None],
    ) -> None:
        self._plain_messages = plain_messages
        self._options = options
        self._renderer = renderer
        self._note = note
        self._noted: set[tuple[int, str]] = set()
        self.messages = [self._for_template(message) for message in plain_messages]
        """These messages have their reasoning and tool calls as the template reads them."""

    def turn(self, indices: Sequence[int]) -> Turn:
        """Render the messages at `indices` as a chat, and return its last turn."""
        chat = [self.messages[index] for index in indices]
        index = indices[-1]
        message = self._plain_messages[index]
        reasoning, answer = reasoning_and_answer(message)

        split = None
        if reasoning:
            split = self._split_with_reasoning(chat, message, reasoning)
            if split is None:
                self._note_once(index, "turns whose reasoning the chat template leaves out")
                chat[-1] = _without_reasoning(chat[-1], answer)
        if split is None:
            split = self._split_without_reasoning(chat)

        completion = split.completion
        if not _contains(completion, answer):
            if not message.get("tool_calls"):
                raise ValueError(
                    f"the chat template leaves out the assistant's words; {TEMPLATE_ADVICE}"
                )
            self._note_once(index, "words beside a tool call that the chat template leaves out")

        ending = self._ending(index)
        trailer = ""
        if completion.endswith(ending.trailer):
            trailer = ending.trailer
            completion = completion.removesuffix(trailer)
        if not completion.endswith(ending.missing):
            completion += ending.missing
        return Turn(split.prompt, completion, trailer)

    def _ending(self, index: int) -> Ending:
        """Return how the template ends the turn at `index`."""
        calls = self._plain_messages[index].get("tool_calls", ())
        if len(calls) == 1:
            return self._renderer.single_call_ending
        following = self._plain_messages[index + 1 : index + 2]
        if calls or (following and following[0]["role"] == "tool"):
            return self._renderer.call_ending
        return self._renderer.answer_ending

    def _note_once(self, index: int, note: str) -> None:
        """Pass a note on once for each turn, although a turn may be rendered several times."""
        if (index, note) not in self._noted:
            self._noted.add((index, note))
            self._note(note)

    def _split_without_reasoning(self, chat: list[Message]) -> _Split:
        split = self._split(chat, self._options)
        if self._renderer.opens_reasoning(split.prompt):
            # Unless the block is closed, the answer would be taken for reasoning.
            return _Split(split.prompt, self._after_reasoning(split))
        return split

    def _split_with_reasoning(
        self, chat: list[Message], message: Message, reasoning: str
    ) -> _Split | None:
        """Return the split of a turn with reasoning, or None if there is no place for that."""
        renderer = self._renderer
        split = self._split(chat, {**renderer.thinking_options, **self._options})
        if renderer.reasoning_key is not None:
            is_rendered = _contains(split.completion, reasoning)
        else:
            is_inline = not any(message.get(key) for key in REASONING)
            is_rendered = is_inline and not renderer.strips_reasoning
        if is_rendered:
            if renderer.closes_reasoning(split.prompt_only):
                return None
            return split

        # The template has dropped the reasoning, so it is put back.
        if renderer.opens_reasoning(split.prompt):
            return _Split(split.prompt, reasoning + self._after_reasoning(split))
        if renderer.strips_reasoning and not split.prompt.rstrip().endswith("</think>"):
            return _Split(split.prompt, f"<think>\n{reasoning}\n</think>\n\n{split.completion}")
        return None

    def _after_reasoning(self, split: _Split) -> str:
        """Return the completion, starting with the end of the reasoning that the prompt opened."""
        closer = self._renderer.reasoning_closer(split.prompt)
        if split.completion.lstrip().startswith(closer.strip()):
            return split.completion
        return closer + split.completion

    def _split(self, chat: list[Message], options: Mapping[str, Any]) -> _Split:
        """Render a chat, and divide it into the last message and that one's generation prompt."""
        render = self._renderer.render
        *earlier, last = chat
        text = render(chat, options)
        if earlier:
            prompt = render(earlier, options, prompt=True)
        else:
            greeting = render([{"role": "assistant", "content": MARKER}], options)
            prompt = greeting.partition(MARKER)[0]
        if text.startswith(prompt):
            return _Split(prompt, text[len(prompt) :])

        # The two differ in earlier turns, or in how this one opens. Compare only their ends.
        prompt_end = prompt
        text_end = text
        if earlier and earlier[-1]["role"] != "assistant":
            marked = [*earlier[:-1], earlier[-1] | {"content": MARKER}]
            prompt_end = render(marked, options, prompt=True).rpartition(MARKER)[2]
            text_end = render([*marked, last], options).rpartition(MARKER)[2]
        shared = self._renderer.shared_length(prompt_end, text_end)
        completion = text_end[shared:]
        prompt_only = prompt_end[shared:]

        # Both may go on to open the reasoning, after something that only the prompt has.
        opener = prompt_only[prompt_only.rfind("<") :]
        if opener and self._renderer.opens_reasoning(prompt):
            completion = completion.removeprefix(opener)
        return _Split(prompt, completion, prompt_only)

    def _for_template(self, message: Message) -> Message:
        """Return a message with its reasoning and tool calls as the template reads them."""
        if message["role"] != "assistant":
            return message
        key = self._renderer.reasoning_key
        reasoning, answer = reasoning_and_answer(message)
        if reasoning is not None and (key or self._renderer.strips_reasoning):
            message = _without_reasoning(message, answer)
            if key:
                message[key] = reasoning
        if "tool_calls" in message:
            message = self._renderer.with_calls(message)
        return message


def reasoning_and_answer(message: Message) -> tuple[str | None, str]:
    """Return a message's reasoning, or None if it has none, and its answer."""
    content = message["content"]
    for key in REASONING:
        if message.get(key):
            return str(message[key]).strip(), content
    if "</think>" not in content:
        return None, content
    # Reasoning may lack its first tag, which was the prompt's. An answer may also speak of tags.
    block = _INLINE_REASONING.match(content)
    if block is None or "<think>" in block[1]:
        return None, content
    return block[1].strip(), content[block.end() :]


def _without_reasoning(message: Message, answer: str) -> Message:
    stripped = {key: value for key, value in message.items() if key not in REASONING}
    if stripped["content"] is not None:  # some templates need None beside a tool call
        stripped["content"] = answer
    return stripped


def _contains(text: str, words: str) -> bool:
    """Return whether a text holds these words, whatever the spaces between them."""
    return words.strip() in text or "".join(words.split()) in "".join(text.split())
