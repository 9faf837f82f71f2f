"""A chat template in Ollama's language, which is that of Go's templates.

The tokenizer's own template is not translated. It renders some sample chats, and the text that it
puts between their messages is copied.
"""

import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jinja2 import TemplateError

from qat.data.tokens import opening

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CONTENT = "QatContent"
_TEMPLATE = (
    "{{- if .System }}{{ %(before_system)s }}{{ .System }}{{ %(after_system)s }}"
    "{{ else }}{{ %(start)s }}{{ end }}\n"
    "{{- range $i, $message := .Messages }}\n"
    "{{- $last := eq (len (slice $.Messages $i)) 1 }}\n"
    '{{- if eq .Role "user" }}{{ .Content }}'
    "{{ if $last }}{{ %(generation_prompt)s }}{{ else }}{{ %(after_user)s }}{{ end }}\n"
    '{{- else if eq .Role "assistant" }}{{ .Content }}'
    "{{ if not $last }}{{ %(after_assistant)s }}{{ end }}\n"
    "{{- end }}\n"
    "{{- end }}"
)


def chat_template(tokenizer: "PreTrainedTokenizerBase", date: str | None = None) -> str | None:
    """Return the template, or None if the tokenizer's does more than put text between messages.

    `date` stands in for today's, where a template asks for that.
    """
    one_turn = _between_messages(tokenizer, ["user"], date)
    three_turns = _between_messages(tokenizer, ["user", "assistant"] * 2 + ["user"], date)
    if one_turn is None or three_turns is None:
        return None
    start, generation_prompt = one_turn
    after_user, after_assistant = three_turns[1:3]
    if three_turns != [start] + [after_user, after_assistant] * 2 + [generation_prompt]:
        return None
    with_system = _between_messages(tokenizer, ["system", "user"], date)
    if with_system is None:  # Where a template takes no system message, one opens the first turn.
        with_system = [start, "\n\n", generation_prompt]
    if with_system[2] != generation_prompt:
        return None
    texts = {
        "before_system": with_system[0],
        "after_system": with_system[1],
        "start": start,
        "generation_prompt": generation_prompt,
        "after_user": after_user,
        "after_assistant": after_assistant,
    }
    return _TEMPLATE % {name: json.dumps(text, ensure_ascii=False) for name, text in texts.items()}


def lacks_template(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Tell whether the tokenizer has a chat template that cannot be put in Ollama's language."""
    return bool(tokenizer.chat_template) and chat_template(tokenizer) is None


def _between_messages(
    tokenizer: "PreTrainedTokenizerBase", roles: Sequence[str], date: str | None
) -> list[str] | None:
    """Render a chat, and return the texts before, between and after the messages' contents.

    The result is None if the template refuses the chat, or drops, repeats or moves a message.
    """
    numbers = [str(number) for number in range(len(roles))]
    chat = [{"role": role, "content": f"{_CONTENT}{n}"} for n, role in enumerate(roles)]
    try:
        template = tokenizer.get_chat_template()
        if date is not None:
            template = re.sub(r"strftime_now\([^()]*\)", repr(date), template)
        text = tokenizer.apply_chat_template(
            chat, chat_template=template, tokenize=False, add_generation_prompt=True
        )
    except (TemplateError, TypeError, ValueError):
        return None
    if opening(tokenizer):  # Ollama adds that token itself.
        text = text.removeprefix(tokenizer.bos_token)
    pieces = re.split(rf"{_CONTENT}(\d)", text)
    if pieces[1::2] != numbers:
        return None
    return pieces[::2]
