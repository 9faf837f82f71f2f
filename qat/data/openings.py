"""Openings begin the texts that a model samples, so that these cover all that it has learned.

A vocabulary is a summary of the text that it was made from, with tokens for each field, language
and programming language. So openings go through all of it, and patterns only set the kind of text.
"""

import random
import re
from collections.abc import Callable, Iterator
from itertools import cycle, repeat
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qat.data.rendering import MARKER
from qat.data.tokens import opening

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# `_Blanks` says what fills each {name}.
_DOCUMENTS = {
    "prose": (
        "{Word}",
        "{Word}",
        "{Word} {word}",
        "The {word}",
        "{Word} and {word}",
        "# {Word}\n\n",
        'said {Word}. "',
        "In {year}, {Word}",
        "Q: {Word}",
    ),
    # A short opening such as "class X" could also be prose, and often goes on as that.
    "code": (
        "import os\nimport {word}\n\n\ndef {word}_",
        "class {Word}{Word}(object):\n    def __init__(self,",
        "    def _{word}_{word}(self, {word}):\n        #",
        "    def {word}(self, {word}=None):\n        {word}{symbol}",
        "# {word}.py\nfrom {word} import",
        "        if self.{word} is not None:\n",
        "    for {word} in self.{word}:\n        if",
        "def test_{word}_{word}():\n    ",
        "def get_{word}({word}, {word}):\n    ",
        "        return self.{word}\n\n    def",
        "#include <{word}.h>\n\nstatic int {word}_",
        "function {word}({word}) {{\n  const",
        "package {word};\n\npublic class {Word}",
        "#!/bin/bash\n# {word}.sh\n",
        '{{"name": "{word}", "',
        "SELECT {word}_id, {word}_",
        "func (s *{Word}) {Word}(",
        "impl {Word} {{\n    pub fn",
        '<div class="{word}">\n  <',
    ),
    "numbers": (
        "Problem: A {word} costs ${number}",
        "Question: {Word} has {number}",
        "| {Word} | {Word} |\n|",
        "Let ${letter}(x) = {number}",
        "Theorem {number}.",
        "\\begin{{equation}}\n{letter}",
        "{word},{word},date\n{number},",
        "{number} {word} (",
    ),
    "languages": (
        "{foreign}",
        "{foreign}",
        "{foreign}",
        "{foreign}",
        "Im Jahr {year} wurde die",
        "Die Geschichte der {number}",
        "Selon le rapport de {year},",
        "Depuis {year}, les",
        "En los últimos {number} años,",
        "En el año {year} se",
        "{year}年我们",
        "Летом {year} года",
        "Secondo gli studi del {year},",
        "{year}年には、",
        "Durante o ano de {year}, os",
        "W {year} roku",
    ),
}
_REQUESTS = {
    "prose": (
        "Tell me about {word}.",
        "Write a short story with the words '{word}' and '{word}'.",
        "What does '{word}' mean?",
        "How are {word} and {word} related?",
        "Write an email about {word}.",
        "Give me advice on {word}, as a list.",
    ),
    "code": (
        "Write a Python class called {Word}.",
        "Write a JavaScript function about {word}.",
        "Write a C++ program about {word}, and explain it.",
        "Design SQL tables for {word} and {word}.",
        "Write a shell script about {word}.",
        "Give me JSON that describes {word}.",
    ),
    "numbers": (
        "Make up a sum about {word}, and solve it step by step.",
        "What is {number} times {number}, minus {number}?",
        "Solve {number}{letter} + {number} = {year}.",
        "Pose a puzzle in probability about {word}, and solve it.",
    ),
    "languages": (
        "Erkläre auf Deutsch: {word}",
        "Explique en français : {word}",
        "Explica en español: {word}",
        "请用中文解释 {word}",
        "{foreign}?",
    ),
}
# The model writes the rest of these requests itself, and then answers them.
_BEGUN_REQUESTS = {
    "prose": ("{Word}", "How", "Why", "I need help with {word}", "Can you", "Summarize: {Word}"),
    "code": ("Implement", "Fix this code:\n```\n{word}", "My {word} script", "Write a function"),
    "numbers": ("{Word} has {number}", "Find the", "Prove that", "If {number}"),
    "languages": ("{foreign}", "Translate into", "Wie kann", "¿Cómo", "Pourquoi"),
}
# The openings take their topics from this cycle.
_TOPICS = ("code", "prose", "code", "numbers", "prose", "code", "languages", "prose")


class Opening(NamedTuple):
    """An opening holds the first tokens of a document or of a chat."""

    ids: list[int]
    is_chat: bool


def openings(tokenizer: "PreTrainedTokenizerBase", seed: int) -> Iterator[Opening]:
    """Yield openings without end. With a chat template, every third is a user's request."""
    generator = random.Random(seed)
    blanks = _Blanks(tokenizer, generator)
    bos = opening(tokenizer)
    before_request = after_request = ""
    if tokenizer.chat_template:
        before_request, after_request = _around_request(tokenizer)

    def fill_in(patterns: tuple[str, ...]) -> str:
        return generator.choice(patterns).format_map(blanks)

    def encode(text: str) -> list[int]:
        ids: list[int] = tokenizer.encode(text, add_special_tokens=False)
        return ids or [0]

    for number, topic in enumerate(cycle(_TOPICS)):
        if not tokenizer.chat_template or number % 3 != 2:
            yield Opening(bos + encode(fill_in(_DOCUMENTS[topic])), is_chat=False)
        elif generator.random() < 0.5:
            request = fill_in(_REQUESTS[topic])
            yield Opening(encode(before_request + request + after_request), is_chat=True)
        else:
            yield Opening(encode(before_request + fill_in(_BEGUN_REQUESTS[topic])), is_chat=True)


def requests(tokenizer: "PreTrainedTokenizerBase", seed: int) -> Iterator[str]:
    """Yield chats without end, each of a user's request and the generation prompt."""
    generator = random.Random(seed)
    blanks = _Blanks(tokenizer, generator)
    before_request, after_request = _around_request(tokenizer)
    for topic in cycle(_TOPICS):
        yield before_request + generator.choice(_REQUESTS[topic]).format_map(blanks) + after_request


def _around_request(tokenizer: "PreTrainedTokenizerBase") -> tuple[str, str]:
    """Return what the chat template writes before a request, and from there to the answer."""
    chat = [{"role": "user", "content": MARKER}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    before, _, after = text.partition(MARKER)
    return before, after


class _Blanks:
    """Gives a new text each time that a pattern asks for one of its names."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", generator: random.Random) -> None:
        def tokens(is_wanted: Callable[[str], object]) -> Iterator[str]:
            return _shuffled_tokens(tokenizer, is_wanted, generator.getrandbits(32))

        words = tokens(re.compile(r" [A-Za-z]{2,}").fullmatch)
        self._makers: dict[str, Callable[[], object]] = {
            "word": words.__next__,
            "Word": lambda: next(words).capitalize(),
            "foreign": tokens(lambda text: text.strip().isalpha() and not text.isascii()).__next__,
            "symbol": tokens(re.compile(r"[(\[.:=_-][!-~]{1,12}").fullmatch).__next__,
            "letter": lambda: generator.choice("abcfghkmnpqrstuvwxyz"),
            "number": lambda: round(10 ** generator.uniform(0.3, 3)),
            "year": lambda: generator.randint(1800, 2025),
        }

    def __getitem__(self, name: str) -> object:
        return self._makers[name]()


def _shuffled_tokens(
    tokenizer: "PreTrainedTokenizerBase", is_wanted: Callable[[str], object], seed: int
) -> Iterator[str]:
    """Yield every wanted token before any comes again. If none is wanted, any will do."""
    special_ids = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    order = np.random.default_rng(seed).permutation(len(tokenizer)).tolist()
    ids = [token_id for token_id in order if token_id not in special_ids]
    # Some tokenizers show the space before a word only if another token precedes it.
    first_ids = tokenizer.encode("a", add_special_tokens=False)
    first_length = len(tokenizer.decode(first_ids))
    texts = (tokenizer.decode([*first_ids, token_id])[first_length:] for token_id in ids)
    yield from cycle(text.strip() for text in texts if is_wanted(text))
    yield from cycle(tokenizer.decode([token_id]).strip() for token_id in ids)
    yield from repeat("a")
