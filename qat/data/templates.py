"""This module turns a chat into samples, through the model's chat template.

Each turn is learned after exactly the prompt that generation would get for it, up to the token that
stops it. Turns share a sample for as long as each prompt goes on from the turn before. Many
templates rewrite a turn once another follows: they drop its reasoning, change its last token or
move the system prompt. The next turn then starts a new sample.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qat.data.marks import check_keys, is_wanted
from qat.data.messages import Message
from qat.data.omissions import check_omissions
from qat.data.rendering import MARKER, Renderer
from qat.data.transcripts import Sample, Transcript
from qat.data.turns import TurnRenderer, reasoning_and_answer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

JOINED_SYSTEM = "system prompts that go into the user's turn, having no place of their own"

_SHORT_CHAT = 16  # up to this many messages, each prompt is rendered from the whole chat


def use_chat_template(tokenizer: "PreTrainedTokenizerBase", path: str | Path) -> None:
    """Give a tokenizer, or a processor and its tokenizer, the Jinja template in a user's file."""
    try:
        template = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"--chat-template needs a Jinja file in UTF-8: {error}") from None
    tokenizer.chat_template = template
    text_tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    text_tokenizer.chat_template = template
    if not template.strip():
        raise ValueError(f"--chat-template: {path} is empty")

    question = {"role": "user", "content": MARKER}
    try:
        text = Renderer(text_tokenizer).render([question], {}, prompt=True)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if MARKER not in text:
        raise ValueError(f"--chat-template: {path} is no chat template, since it writes no message")


class Chat:
    """This class makes the samples of one chat.

    Args:
        messages: The chat, as plain messages.
        options: The template's arguments, such as `tools`.
        renderer: The template.
        note: It receives a description of each thing that the model will not see or learn.
    """

    def __init__(
        self,
        messages: Sequence[Message],
        options: Mapping[str, Any],
        renderer: Renderer,
        note: Callable[[str], None],
    ) -> None:
        for message in messages:
            check_keys(message, renderer.reads, note)
        first_roles = [message["role"] for message in messages[:2]]
        if first_roles == ["system", "user"] and not renderer.takes_system:
            note(JOINED_SYSTEM)
            system, question, *rest = messages
            content = f"{system['content']}\n\n{question['content']}"
            messages = [question | {"content": content}, *rest]

        self.given = messages
        """These are the plain messages, which `Sample.messages` counts."""
        self._options = options
        self._renderer = renderer
        self._note = note
        self._turns = TurnRenderer(messages, options, renderer, note)

    def samples(self, learn_prompts: bool = False) -> Iterator[Sample]:
        """Yield one sample, or several if the template rewrites turns."""
        if not self.given:
            yield Sample("", [], templated=True)
            return
        full_text = self._renderer.render(self._turns.messages, self._options)
        check_omissions(self._turns.messages, self._options, self._renderer, self._note)
        answers = [index for index, turn in enumerate(self.given) if turn["role"] == "assistant"]
        if not all(is_wanted(self.given[index]) for index in answers):
            learn_prompts = False  # it would learn the unwanted turns too
        learned = [index for index in answers if self._is_learned(self.given[index])]
        without_answers = Sample(full_text, [], templated=True, learns_prompts=learn_prompts)

        last = None
        for transcript in self._transcripts(learned, use_excerpts=True):
            if last is not None:
                yield last.sample()
            last = transcript
        if last is None:
            yield without_answers
            return

        # The last sample ends where the chat does, unless later messages rewrite its last turn.
        rest = last.continue_in(full_text, last.last_prompt)
        if rest is not None:
            last.trailer = rest
        if rest is not None or learned[-1] == len(self.given) - 1:
            yield last.sample()._replace(learns_prompts=learn_prompts, messages=None)
            return
        yield last.sample()
        if learn_prompts:
            yield without_answers

    def next_prompt(self) -> str:
        """Return the text after which the model writes a further turn, with any reasoning."""
        check_omissions(self._turns.messages, self._options, self._renderer, self._note)
        options = {**self._renderer.thinking_options, **self._options}
        return self._renderer.render(self._turns.messages, options, prompt=True)

    def _is_learned(self, message: Message) -> bool:
        """Return whether an assistant's turn is learned, and note the reason if it is not."""
        if not is_wanted(message):
            self._note("answers that are marked as context only")
            return False
        reasoning, answer = reasoning_and_answer(message)
        has_calls = message.get("tool_calls") or message.get("function_calls")
        if not (reasoning or answer.strip() or has_calls):
            self._note("empty answers")
            return False
        return True

    def _transcripts(self, indices: Sequence[int], use_excerpts: bool) -> Iterator[Transcript]:
        """Yield the transcripts that hold the turns at `indices`.

        With `use_excerpts`, the later turns of a long chat are rendered with only their neighbours,
        so that the time is linear in the chat's length.
        """
        transcript = Transcript()
        for index in indices:
            if use_excerpts and index > _SHORT_CHAT and self._add_from_excerpt(transcript, index):
                continue
            turn = self._turns.turn(range(index + 1))
            context = turn.prompt
            if transcript.indices:
                continuation = transcript.continue_in(turn.prompt, transcript.last_prompt)
                if continuation is None:
                    yield from self._verified(transcript)
                    transcript = Transcript()
                else:
                    context = continuation
            transcript.add(index, context, turn, is_verified=True)
        if transcript.indices:
            yield from self._verified(transcript)

    def _add_from_excerpt(self, transcript: Transcript, index: int) -> bool:
        """Add a turn if, in an excerpt of the chat, its prompt goes on from the turn before."""
        if not transcript.indices:
            return False
        previous = transcript.indices[-1]
        lead_in = self._lead_in(previous)
        try:
            previous_turn = self._turns.turn([*lead_in, previous])
            turn = self._turns.turn(lead_in + list(range(previous, index + 1)))
        except ValueError:
            return False
        context = transcript.continue_in(turn.prompt, previous_turn.prompt)
        if context is None:
            return False
        transcript.add(index, context, turn, is_verified=False)
        return True

    def _lead_in(self, answer: int) -> list[int]:
        """Return the indices of the system prompt and of the last question before an answer."""
        question = answer
        while question > 0 and self.given[question]["role"] != "user":
            question -= 1
        indices = []
        if question > 0 and self.given[0]["role"] == "system":
            indices.append(0)
        if question < answer:
            indices.append(question)
        return indices

    def _verified(self, transcript: Transcript) -> Iterator[Transcript]:
        """Yield a transcript if the whole chat agrees with it, and otherwise render it anew.

        Excerpts mislead if the template looks further back, as one that numbers its turns does.
        """
        if not transcript.is_verified:
            last_turn = self._turns.turn(range(transcript.indices[-1] + 1))
            if transcript.last_prompt != last_turn.prompt:
                yield from self._transcripts(transcript.indices, use_excerpts=False)
                return
        yield transcript
