"""A transcript joins the turns of a chat into one text, which becomes a sample."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

_EMPTY_REASONING = re.compile(r"\s*<think>\s*</think>\s*")


class Sample(NamedTuple):
    """A sample is a text to tokenize, with the places of its answers."""

    text: str
    learned: list[tuple[int, int]] | None = None
    """These spans of characters are answers. A document, which is all learned, has None."""
    templated: bool = False
    """A templated text holds its special tokens already."""
    learns_prompts: bool = False
    """If this is true, the text between the answers is learned too."""
    messages: int | None = None
    """The text holds this many of a chat's messages, or all of them if this is None."""


class Turn(NamedTuple):
    """A turn is an assistant's answer after its generation prompt."""

    prompt: str
    completion: str
    """The model is to write this text, which ends in the token that stops generation."""
    trailer: str
    """The template writes this text after that token."""


@dataclass
class Transcript:
    """A transcript holds turns that follow one another in one text."""

    indices: list[int] = field(default_factory=list)
    """These are the indices of its turns among the chat's messages."""
    contexts: list[str] = field(default_factory=list)
    """Each is the text between a completion and the one before it."""
    completions: list[str] = field(default_factory=list)
    trailer: str = ""
    is_verified: bool = True
    """This is false if the last turn's prompt was rendered from an excerpt of the chat."""

    def add(self, index: int, context: str, turn: Turn, is_verified: bool) -> None:
        """Append a turn, after the `context` that separates it from the one before."""
        self.indices.append(index)
        self.contexts.append(context)
        self.completions.append(turn.completion)
        self.trailer = turn.trailer
        self.is_verified = is_verified

    def continue_in(self, text: str, prompt: str) -> str | None:
        """Return what follows `prompt` and the last completion in a later rendering of the chat.

        The result is None if `text` does not begin with those. Qwen 3's template gives an empty
        block of reasoning only to a turn that comes last. If `text` lacks only that block, the last
        completion loses it too.
        """
        completion = self.completions[-1]
        candidates = [completion]
        empty_block = _EMPTY_REASONING.match(completion)
        if empty_block:
            candidates.append(completion[empty_block.end() :])
        for candidate in candidates:
            if text.startswith(prompt + candidate):
                self.completions[-1] = candidate
                return text[len(prompt) + len(candidate) :]
        return None

    @property
    def last_prompt(self) -> str:
        """Return all the text that precedes the last completion."""
        return "".join(self._parts()[:-1])

    def sample(self) -> Sample:
        """Return the transcript as a sample, in which the completions are learned."""
        spans = []
        end = 0
        for context, completion in zip(self.contexts, self.completions, strict=True):
            start = end + len(context)
            end = start + len(completion)
            spans.append((start, end))
        text = "".join(self._parts()) + self.trailer
        return Sample(text, spans, templated=True, messages=self.indices[-1] + 1)

    def _parts(self) -> list[str]:
        parts = []
        for context, completion in zip(self.contexts, self.completions, strict=True):
            parts += [context, completion]
        return parts
