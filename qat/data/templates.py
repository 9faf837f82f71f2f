"""Where the assistant's own words lie in what a chat template writes.

Each turn is learned after exactly the prompt that generation would get for it, up to the token that
stops it. Turns share a sample for as long as each prompt goes on from the turn before. Many
templates rewrite a turn once another follows: they drop its reasoning, change its last token or
move the system prompt. The next turn then starts a new sample.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from qat.data.marks import check_keys, is_wanted
from qat.data.messages import REASONING, ROLES, Message
from qat.data.rendering import MARK, WAY_OUT, Renderer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

JOINED_SYSTEM = "system prompts that go into the user's turn, having no place of their own"

_THOUGHT = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*", re.DOTALL)
_EMPTY_THOUGHT = re.compile(r"\s*<think>\s*</think>\s*")
_MARKS = re.compile(rf"{MARK}(\d+)Z")
_RESULT_ROLES = ("tool", "environment")
_SHORT_CHAT = 16  # messages, up to which each prompt is rendered whole


class Sample(NamedTuple):
    text: str
    learned: list[tuple[int, int]] | None = None
    """The spans of characters that are answers, or None for a document, which is all learned."""
    templated: bool = False
    """Whether the text holds its special tokens already."""
    learns_prompts: bool = False
    """Whether the text between the answers is learned too."""
    messages: int | None = None
    """How many of a chat's messages it holds, if it does not hold all."""


def use_chat_template(tokenizer: "PreTrainedTokenizerBase", path: str | Path) -> None:
    """Give a tokenizer, or a processor and its tokenizer, the Jinja template in a user's file."""
    try:
        template = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"--chat-template needs a Jinja file in UTF-8: {error}") from None
    tokenizer.chat_template = template
    owner = getattr(tokenizer, "tokenizer", tokenizer)
    owner.chat_template = template
    if not template.strip():
        raise ValueError(f"--chat-template: {path} is empty")
    try:
        text = Renderer(owner).render([{"role": "user", "content": MARK}], {}, prompt=True)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if MARK not in text:
        raise ValueError(f"--chat-template: {path} is no chat template, since it writes no message")


class _Turn(NamedTuple):
    """An answer after its generation prompt."""

    prompt: str
    written: str
    """What the model is to write, up to the token that stops it."""
    trailer: str


@dataclass
class _Transcript:
    """Turns that follow one another in one text."""

    indices: list[int] = field(default_factory=list)
    """The places of its turns in the chat."""
    parts: list[str] = field(default_factory=list)
    """By turns, the text before an answer and the answer."""
    trailer: str = ""
    is_checked: bool = True
    """Whether the last turn's prompt was rendered from the whole chat."""

    def add(self, index: int, before: str, turn: _Turn) -> None:
        self.indices.append(index)
        self.parts += [before, turn.written]
        self.trailer = turn.trailer

    def continue_in(self, text: str, prompt: str) -> str | None:
        """What follows the last answer in a later `text`, if that holds it after its `prompt`."""
        written = self.parts[-1]
        empty = _EMPTY_THOUGHT.match(written)
        # Qwen 3's template gives an empty block of reasoning only to a turn that comes last.
        for form in (written, written[empty.end() if empty else 0 :]):
            if text.startswith(prompt + form):
                self.parts[-1] = form
                return text[len(prompt) + len(form) :]
        return None

    @property
    def prompt(self) -> str:
        """All that precedes the last answer."""
        return "".join(self.parts[:-1])

    def sample(self) -> Sample:
        spans, end = [], 0
        for before, written in zip(self.parts[::2], self.parts[1::2], strict=True):
            start = end + len(before)
            end = start + len(written)
            spans.append((start, end))
        text = "".join(self.parts) + self.trailer
        return Sample(text, spans, templated=True, messages=self.indices[-1] + 1)


class Chat:
    """One chat under a template.

    `options` are the template's, such as `tools`. `note` is told of whatever the chat holds that
    the model will not see or learn.
    """

    def __init__(
        self,
        messages: Sequence[Message],
        options: Mapping[str, Any],
        renderer: Renderer,
        note: Callable[[str], None],
    ) -> None:
        self.options, self.renderer, self.note = options, renderer, note
        for message in messages:
            check_keys(message, renderer.reads, note)
        roles = [message["role"] for message in messages[:2]]
        if roles == ["system", "user"] and not renderer.takes_system:
            note(JOINED_SYSTEM)
            joined = "\n\n".join(message["content"] for message in messages[:2])
            messages = [messages[1] | {"content": joined}, *messages[2:]]
        self._noted: set[tuple[int, str]] = set()
        self.given = messages
        self.messages = [self._as_expected(message) for message in messages]

    def samples(self, learn_prompts: bool = False) -> Iterator[Sample]:
        """One sample, unless the template rewrites turns. The last ends where the chat does."""
        if not self.messages:
            yield Sample("", [], templated=True)
            return
        whole = self.renderer.render(self.messages, self.options)
        self._check_shown()
        answers = [n for n, message in enumerate(self.given) if message["role"] == "assistant"]
        if not all(is_wanted(self.given[index]) for index in answers):
            learn_prompts = False  # it would learn the unwanted turns too
        learned = [index for index in answers if self._is_learned(self.given[index])]

        last = None
        for transcript in self._transcripts(learned, quickly=True):
            if last is not None:
                yield last.sample()
            last = transcript
        if last is not None:
            rest = last.continue_in(whole, last.prompt)
            if rest is not None:
                last.trailer = rest
            if rest is not None or learned[-1] == len(self.given) - 1:
                yield last.sample()._replace(learns_prompts=learn_prompts, messages=None)
                return
            yield last.sample()
        if learn_prompts or last is None:
            yield Sample(whole, [], templated=True, learns_prompts=learn_prompts)

    def _is_learned(self, message: Message) -> bool:
        if not is_wanted(message):
            self.note("answers that are marked as context only")
            return False
        thought, answer = _reasoning(message)
        has_calls = message.get("tool_calls") or message.get("function_calls")
        if not (thought or answer.strip() or has_calls):
            self.note("empty answers")
            return False
        return True

    def _transcripts(self, indices: Sequence[int], quickly: bool) -> Iterator[_Transcript]:
        """With `quickly`, the later turns of a long chat are rendered with only their neighbours,
        so that the time is linear in the chat's length."""
        transcript = _Transcript()
        for index in indices:
            if quickly and index > _SHORT_CHAT and self._extend(transcript, index):
                continue
            turn = self._turn(range(index + 1))
            before = None
            if transcript.indices:
                before = transcript.continue_in(turn.prompt, transcript.prompt)
                if before is None:
                    yield from self._checked(transcript)
                    transcript = _Transcript()
            transcript.add(index, turn.prompt if before is None else before, turn)
            transcript.is_checked = True
        if transcript.indices:
            yield from self._checked(transcript)

    def _extend(self, transcript: _Transcript, index: int) -> bool:
        """Add a turn if, in an excerpt of the chat, its prompt goes on from the turn before."""
        if not transcript.indices:
            return False
        previous = transcript.indices[-1]
        question = previous
        while question and self.messages[question]["role"] != "user":
            question -= 1
        opening = [question] if question < previous else []
        if question and self.messages[0]["role"] == "system":
            opening.insert(0, 0)
        try:
            earlier = self._turn([*opening, previous])
            turn = self._turn([*opening, *range(previous, index + 1)])
        except ValueError:
            return False
        before = transcript.continue_in(turn.prompt, earlier.prompt)
        if before is None:
            return False
        transcript.add(index, before, turn)
        transcript.is_checked = False
        return True

    def _checked(self, transcript: _Transcript) -> Iterator[_Transcript]:
        """Excerpts mislead if the template looks further back, as one that numbers turns does."""
        last = transcript.indices[-1]
        if transcript.is_checked or transcript.prompt == self._turn(range(last + 1)).prompt:
            yield transcript
        else:
            yield from self._transcripts(transcript.indices, quickly=False)

    def _turn(self, indices: Sequence[int]) -> _Turn:
        """The last of these messages, after the others."""
        chat = [self.messages[index] for index in indices]
        given = self.given[indices[-1]]
        thought, answer = _reasoning(given)
        calls = given.get("tool_calls", ())

        cut = self._cut_with_reasoning(chat, given) if thought else None
        if cut is None:
            if thought:
                self._note_once(indices[-1], "turns whose reasoning the chat template leaves out")
                chat[-1] = _without_reasoning(chat[-1], answer)
            cut = self._cut_without_reasoning(chat)
        prompt, written = cut

        following = self.given[indices[-1] + 1 : indices[-1] + 2]
        if len(calls) == 1:
            ending = self.renderer.lone_call_ending
        elif calls or (following and following[0]["role"] == "tool"):
            ending = self.renderer.call_ending
        else:
            ending = self.renderer.answer_ending
        if not _shows(written, answer):
            if not calls:
                raise ValueError(f"the chat template leaves out the assistant's words; {WAY_OUT}")
            self._note_once(
                indices[-1], "words beside a tool call that the chat template leaves out"
            )
        trailer = ending.trailer if written.endswith(ending.trailer) else ""
        written = written.removesuffix(trailer).removesuffix(ending.missing) + ending.missing
        return _Turn(prompt, written, trailer)

    def _note_once(self, index: int, note: str) -> None:
        if (index, note) not in self._noted:
            self._noted.add((index, note))
            self.note(note)

    def _cut_without_reasoning(self, chat: list[Message]) -> tuple[str, str]:
        prompt, written, _ = self._cut(chat, self.options)
        if self.renderer.opens_thought(prompt):
            closer = self.renderer.thought_closer(prompt)
            if not written.lstrip().startswith(closer.strip()):
                written = closer + written  # or the answer would be taken for reasoning
        return prompt, written

    def _cut_with_reasoning(self, chat: list[Message], given: Message) -> tuple[str, str] | None:
        """None if the template has no place for this turn's reasoning."""
        renderer = self.renderer
        thought, _ = _reasoning(given)
        assert thought is not None
        prompt, written, unmatched = self._cut(chat, {**renderer.thinking_options, **self.options})
        is_open = renderer.opens_thought(prompt)
        if renderer.reasoning_key is not None:
            is_shown = _shows(written, thought)
        else:
            is_shown = not renderer.strips_reasoning and not any(map(given.get, REASONING))
        if is_shown:
            return None if renderer.closes_thought(unmatched) else (prompt, written)
        if is_open:
            closer = renderer.thought_closer(prompt)
            if written.lstrip().startswith(closer.strip()):
                closer = ""
            return prompt, thought + closer + written
        if renderer.strips_reasoning and not prompt.rstrip().endswith("</think>"):
            return prompt, f"<think>\n{thought}\n</think>\n\n{written}"
        return None

    def _cut(self, chat: list[Message], options: Mapping[str, Any]) -> tuple[str, str, str]:
        """The generation prompt for the last message, what the template writes for that message,
        and the end of the prompt that the template does not write before a finished turn."""
        render = self.renderer.render
        *earlier, last = chat
        text = render(chat, options)
        if earlier:
            prompt = render(earlier, options, prompt=True)
        else:
            prompt = render([{"role": "assistant", "content": MARK}], options).partition(MARK)[0]
        if text.startswith(prompt):
            return prompt, text[len(prompt) :], ""
        # The two differ in earlier turns, or in how this one opens: compare from the last on.
        header, rest = prompt, text
        if earlier and earlier[-1]["role"] != "assistant":
            marked = [*earlier[:-1], earlier[-1] | {"content": MARK}]
            header = render(marked, options, prompt=True).rpartition(MARK)[2]
            rest = render([*marked, last], options).rpartition(MARK)[2]
        shared = self.renderer.shared_length(header, rest)
        written, unmatched = rest[shared:], header[shared:]
        # Both may go on to open the reasoning, after something that only the prompt has.
        opener = unmatched[unmatched.rfind("<") :]
        if opener and self.renderer.opens_thought(prompt):
            written = written.removeprefix(opener)
        return prompt, written, unmatched

    def _as_expected(self, given: Message) -> Message:
        """A message with its reasoning and tool calls in the form that the template reads."""
        if given["role"] != "assistant":
            return given
        message, key = given, self.renderer.reasoning_key
        thought, answer = _reasoning(given)
        if thought is not None and (key or self.renderer.strips_reasoning):
            message = _without_reasoning(given, answer)
            if key:
                message[key] = thought
        if "tool_calls" in message:
            message = self.renderer.with_calls(message)
        return message

    def _check_shown(self) -> None:
        """Refuse a chat whose tools the template leaves out, and note what else it leaves out."""
        marked, calls = [], 0
        for index, message in enumerate(self.messages):
            if message["role"] != "assistant":
                message = message | {"content": f"{MARK}{index}Z"}
            elif "tool_calls" in message:
                renamed = []
                for call in message["tool_calls"]:
                    name = f"{MARK}{len(self.messages) + calls}Z"
                    renamed.append(call | {"function": call["function"] | {"name": name}})
                    calls += 1
                message = message | {"tool_calls": renamed}
            marked.append(message)
        if calls:
            shown = _marks_in(self.renderer.render(marked, self.options))
            if not shown.issuperset(range(len(marked), len(marked) + calls)):
                raise ValueError(f"the chat template leaves out tool calls; {WAY_OUT}")

        # Some templates write the system prompt and the tools only if a question comes last.
        while marked and marked[-1]["role"] == "assistant":
            marked.pop()
        if not marked:
            return
        text = self.renderer.render(marked, self.options, prompt=True)
        shown = _marks_in(text)
        for index, message in enumerate(marked):
            role = message["role"]
            if role == "assistant":
                continue
            if index not in shown and role in _RESULT_ROLES:
                raise ValueError(f"the chat template leaves out the results of tools; {WAY_OUT}")
            if index not in shown:
                self.note(f"turns of {role!r} that the chat template leaves out")
            elif role not in (*ROLES, *_RESULT_ROLES):
                self.note(f"turns of the unknown role {role!r}, not learned")
        if self.options.get("tools") and not self._describes_tools():
            without = {**self.options, "tools": None}
            if text == self.renderer.render(marked, without, prompt=True):
                raise ValueError(f"the chat template leaves out the list of tools; {WAY_OUT}")

    def _describes_tools(self) -> bool:
        """Whether the chat's own system prompt names all of its tools."""
        system = "".join(m["content"] for m in self.given if m["role"] == "system")
        names = [tool.get("function", tool).get("name") for tool in self.options["tools"]]
        return all(name and f'"{name}"' in system for name in names)


def _marks_in(text: str) -> set[int]:
    return {int(number) for number in _MARKS.findall(text)}


def _reasoning(message: Message) -> tuple[str | None, str]:
    """The reasoning, if there is any, and the answer."""
    content = message["content"]
    for key in REASONING:
        if message.get(key):
            return str(message[key]).strip(), content
    block = _THOUGHT.match(content) if "</think>" in content else None
    # Reasoning may lack its first tag, which was the prompt's. An answer may also speak of tags.
    if block is None or "<think>" in block[1]:
        return None, content
    return block[1].strip(), content[block.end() :]


def _without_reasoning(message: Message, answer: str) -> Message:
    plain = {key: value for key, value in message.items() if key not in REASONING}
    if plain["content"] is not None:
        plain["content"] = answer
    return plain


def _shows(text: str, words: str) -> bool:
    return words.strip() in text or "".join(words.split()) in "".join(text.split())
