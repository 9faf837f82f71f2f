"""How the texts that a model samples begin, so that they cover more than its commonest prose."""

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
_TURNS = ("code", "prose", "code", "numbers", "prose", "code", "languages", "prose")


class Opening(NamedTuple):
    ids: list[int]
    is_chat: bool


def openings(tokenizer: "PreTrainedTokenizerBase", seed: int) -> Iterator[Opening]:
    """Without end. With a chat template, every third is a user's request."""
    draw = random.Random(seed)
    # Low ids are the common tokens of most vocabularies.
    common = sorted(set(range(min(len(tokenizer), 8192))) - set(tokenizer.all_special_ids))
    texts = [tokenizer.decode([index]).strip() for index in common]
    words = [text for text in texts if text.isalpha()] or texts
    for number, kind in enumerate(cycle(_TURNS)):
        is_chat = bool(tokenizer.chat_template) and number % 3 == 2
        text = draw.choice((_REQUESTS if is_chat else _DOCUMENTS)[kind]).format(draw.choice(words))
        if is_chat:
            chat = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        ids = tokenizer.encode(text, add_special_tokens=False) or common[:1]
        yield Opening(ids if is_chat else [*opening(tokenizer), *ids], is_chat)
