"""Openings begin the texts that a model samples, so that these cover more than common prose."""

import random
from collections.abc import Iterator
from itertools import cycle
from typing import TYPE_CHECKING, NamedTuple

from qat.data.tokens import opening

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Each {} becomes a word of the model's vocabulary.
_DOCUMENTS = {
    "prose": ("{}",),
    "code": (
        "import os\nimport sys\n\n\ndef {}_",
        "class {}Handler(object):\n    def __init__(self,",
        "#include <stdio.h>\n\nstatic int {}_",
        "    def _parse_{}(self, value):\n        #",
        "function {}(options) {{\n  const",
        "# {}.py\nfrom typing import",
        "package {};\n\npublic class",
        "        if self.{} is not None:\n",
        "#!/bin/bash\n# {}",
        '{{"name": "{}", "',
        "def test_{}():\n    ",
        "SELECT {},",
    ),
    "numbers": (
        "Problem: A {} costs $",
        "| Year | {} | Total |\n|",
        "Let $f(x) =",
        "id,{},amount,date\n1,",
    ),
    "languages": (
        "Die Geschichte der",
        "Selon le rapport,",
        "En los últimos años,",
        "我们今天要讨论的是",
        "Последние годы",
        "Secondo gli studi,",
        "これは",
        "Durante a semana,",
    ),
}
_REQUESTS = {
    "prose": ("Tell me about {}.", "Write a short story about {}.", "What does '{}' mean?"),
    "code": ("Write a Python class called {}.", "Write a JavaScript function about {}."),
    "numbers": ("Make up a sum about {}, and solve it step by step.",),
    "languages": ("Erkläre auf Deutsch: {}", "Explique en français : {}", "请用中文解释 {}"),
}
# The openings take their topics from this cycle.
_TOPICS = ("code", "prose", "code", "numbers", "prose", "code", "languages", "prose")


class Opening(NamedTuple):
    """An opening holds the first tokens of a document, or a chat up to its generation prompt."""

    ids: list[int]
    is_chat: bool


def openings(tokenizer: "PreTrainedTokenizerBase", seed: int) -> Iterator[Opening]:
    """Yield openings without end. With a chat template, every third is a user's request."""
    generator = random.Random(seed)
    # Low ids are the common tokens of most vocabularies.
    common_ids = sorted(set(range(min(len(tokenizer), 8192))) - set(tokenizer.all_special_ids))
    tokens = [tokenizer.decode([token_id]).strip() for token_id in common_ids]
    words = [token for token in tokens if token.isalpha()] or tokens

    def fill_in(patterns: tuple[str, ...]) -> str:
        pattern = generator.choice(patterns)
        return pattern.format(generator.choice(words))

    def encode(text: str) -> list[int]:
        ids: list[int] = tokenizer.encode(text, add_special_tokens=False)
        return ids or common_ids[:1]

    for number, topic in enumerate(cycle(_TOPICS)):
        if tokenizer.chat_template and number % 3 == 2:
            chat = [{"role": "user", "content": fill_in(_REQUESTS[topic])}]
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            yield Opening(encode(text), is_chat=True)
        else:
            text = fill_in(_DOCUMENTS[topic])
            yield Opening(opening(tokenizer) + encode(text), is_chat=False)
