"""The Modelfile from which Ollama creates a model."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import TemplateError

from qat.data.tokens import opening
from qat.exporters.gguf.generation import end_tokens, sampling

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_CONTENT = "QatContent"
_TEMPLATE = """\
{{- if .System }}{{ %s }}{{ .System }}{{ %s }}{{ else }}{{ %s }}{{ end }}
{{- range $i, $message := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 }}
{{- if eq .Role "user" }}{{ .Content }}{{ if $last }}{{ %s }}{{ else }}{{ %s }}{{ end }}
{{- else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}{{ %s }}{{ end }}
{{- end }}
{{- end }}"""


def modelfile_name(path: Path) -> str:
    """`Modelfile`, unless there is one that is somebody else's or another model's."""
    usual = path.with_name("Modelfile")
    ours = usual.is_file() and usual.read_bytes().startswith(_opening_lines(path).encode())
    return usual.name if ours or not usual.exists() else f"{path.stem}.Modelfile"


def modelfile(model: "PreTrainedModel", path: Path, tokenizer: "PreTrainedTokenizerBase") -> str:
    lines = []
    if template := chat_template(tokenizer):
        lines.append(f'TEMPLATE """{template}"""')
    elif tokenizer.chat_template:
        logger.warning("The chat template has no simple form for Ollama; add its TEMPLATE by hand.")
    for index in end_tokens(model, tokenizer):
        # A Modelfile has no escapes. Ollama also stops at what the GGUF file names.
        if re.fullmatch(r'[^"\r\n]+', text := tokenizer.decode([index])):
            lines.append(f'PARAMETER stop "{text}"')
    for name, value in sampling(model).items():
        lines.append(f"PARAMETER {name.replace('repetition', 'repeat')} {value}")
    return _opening_lines(path) + "".join(f"{line}\n" for line in lines)


def chat_template(tokenizer: "PreTrainedTokenizerBase") -> str | None:
    """In Go's language, from what the tokenizer's own template puts between the messages."""
    first = _between(tokenizer, ["user"])
    later = _between(tokenizer, ["user", "assistant"] * 2 + ["user"])
    if first is None or later is None:
        return None
    (start, prompt), (asked, answered) = first, later[1:3]
    if later != [start, asked, answered, asked, answered, prompt]:
        return None
    # Where a template takes no system message, one opens the first turn.
    system = _between(tokenizer, ["system", "user"]) or [start, "\n\n", prompt]
    if system[2] != prompt:
        return None
    return _TEMPLATE % tuple(map(_quoted, (*system[:2], start, prompt, asked, answered)))


def _between(tokenizer: "PreTrainedTokenizerBase", roles: Sequence[str]) -> list[str] | None:
    chat = [{"role": role, "content": f"{_CONTENT}{n}"} for n, role in enumerate(roles)]
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    except (TemplateError, TypeError, ValueError):
        return None
    if opening(tokenizer):  # which Ollama adds itself
        text = text.removeprefix(tokenizer.bos_token)
    pieces = re.split(rf"{_CONTENT}(\d)", text)
    return pieces[::2] if pieces[1::2] == [str(n) for n in range(len(roles))] else None


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _opening_lines(path: Path) -> str:
    quotes = "" if re.fullmatch(r"[\w.-]+", path.name) else '"""'
    return f"# Written by qat, and replaced with the model.\nFROM {quotes}./{path.name}{quotes}\n"
