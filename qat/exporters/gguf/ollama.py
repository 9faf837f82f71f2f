"""The Modelfile from which Ollama creates a model."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import TemplateError

from qat.data.tokens import opening
from qat.exporters import seal
from qat.exporters.destination import numbered, spare_name
from qat.exporters.gguf.generation import end_tokens, sampling
from qat.exporters.source_card import read_text

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_CONTENT, _DATE = "QatContent", "QatDate"
_INSTRUCTION = re.compile(
    r'^[ \t]*(PARAMETER[ \t]+\w+|\w+)[ \t]+("""(?s:.*?)"""(?=[ \t\r]*$)|.*)',
    re.MULTILINE | re.IGNORECASE,
)
# These say what a model may use, not what it answers.
_NO_EFFECT = re.compile(r"license|requires|parameter (num_(ctx|batch|gpu|thread)|use_mmap)")
_UNSEALED_COMMENT = "# Written by qat, and replaced with the model.\n"  # by earlier releases
_TEMPLATE = """\
{{- if .System }}{{ %s }}{{ .System }}{{ %s }}{{ else }}{{ %s }}{{ end }}
{{- range $i, $message := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 }}
{{- if eq .Role "user" }}{{ .Content }}{{ if $last }}{{ %s }}{{ else }}{{ %s }}{{ end }}
{{- else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}{{ %s }}{{ end }}
{{- end }}
{{- end }}"""


def modelfile(model: "PreTrainedModel", path: Path, tokenizer: "PreTrainedTokenizerBase") -> str:
    """Return the text of the Modelfile for the GGUF file at `path`."""
    return f"{_comment(path)}# {seal.UNSEALED}\n{_instructions(model, path, tokenizer)}"


def modelfile_name(
    model: "PreTrainedModel", path: Path, tokenizer: "PreTrainedTokenizerBase"
) -> str:
    """Choose `Modelfile`, unless there is one that a user wrote or edited, or another model's."""
    unsealed = _UNSEALED_COMMENT + _instructions(model, path, tokenizer)

    def is_ours(file: Path) -> bool:
        return read_text(file) == unsealed or (seal.is_intact(file) and _is_for(file, path))

    return spare_name(path.parent, _names(path), is_ours)


def modelfile_of(path: Path) -> Path | None:
    """Find the Modelfile beside a GGUF file. The export's own goes before one that was edited."""
    files = [path.with_name(name) for name in _names(path)]
    files = [file for file in files if file.is_file() and _is_for(file, path)]
    return min(files, key=lambda file: not seal.is_intact(file), default=None)


def modelfile_differences(
    file: Path, model: "PreTrainedModel", path: Path, tokenizer: "PreTrainedTokenizerBase"
) -> Iterator[str]:
    """Name the instructions that the file lacks, and those that it should not have."""
    actual = _parsed(read_text(file))
    for name, value in _parsed(_instructions(model, path, tokenizer, _DATE)):
        # A template may hold the date of the export.
        pattern = re.escape(f"{name} {value}").replace(_DATE, r"[\w ,:./-]+")
        matching = [pair for pair in actual if re.fullmatch(pattern, " ".join(pair))]
        if not matching:
            yield f"{file.name} lacks {_shown(name, value)}"
        actual = [pair for pair in actual if pair not in matching]
    for name, value in actual:
        if not _NO_EFFECT.fullmatch(name):
            yield f"{file.name} adds {_shown(name, value)}"


def lacks_template(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Tell whether the tokenizer has a chat template that cannot be put in Ollama's language."""
    return bool(tokenizer.chat_template) and chat_template(tokenizer) is None


def chat_template(tokenizer: "PreTrainedTokenizerBase", date: str | None = None) -> str | None:
    """Return a template in Go's language, from what the tokenizer's own puts between messages.

    `date` stands in for today's, where a template asks for that.
    """
    first = _between(tokenizer, ["user"], date)
    later = _between(tokenizer, ["user", "assistant"] * 2 + ["user"], date)
    if first is None or later is None:
        return None
    (start, prompt), (asked, answered) = first, later[1:3]
    if later != [start, asked, answered, asked, answered, prompt]:
        return None
    # Where a template takes no system message, one opens the first turn.
    system = _between(tokenizer, ["system", "user"], date) or [start, "\n\n", prompt]
    if system[2] != prompt:
        return None
    return _TEMPLATE % tuple(map(_quoted, (*system[:2], start, prompt, asked, answered)))


def _between(
    tokenizer: "PreTrainedTokenizerBase", roles: Sequence[str], date: str | None
) -> list[str] | None:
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
    if opening(tokenizer):  # which Ollama adds itself
        text = text.removeprefix(tokenizer.bos_token)
    pieces = re.split(rf"{_CONTENT}(\d)", text)
    return pieces[::2] if pieces[1::2] == [str(n) for n in range(len(roles))] else None


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _names(path: Path) -> list[str]:
    names = ["Modelfile", *numbered(path.stem, ".Modelfile")]
    return [name for name in names if name != path.name]


def _comment(path: Path) -> str:
    return f"# Written by qat for {json.dumps(path.name)}, and replaced with it unless edited.\n"


def _is_for(file: Path, path: Path) -> bool:
    text = read_text(file)
    sources = [value for name, value in _parsed(text) if name == "from"]
    is_named = any((file.parent / source).resolve() == path.resolve() for source in sources)
    return is_named or _comment(path) in text


def _instructions(
    model: "PreTrainedModel",
    path: Path,
    tokenizer: "PreTrainedTokenizerBase",
    date: str | None = None,
) -> str:
    if re.fullmatch(r"[\w.-]+", path.name):
        lines = [f"FROM ./{path.name}"]
    else:
        lines = [f'FROM """./{path.name}"""']
    template = chat_template(tokenizer, date)
    if template is not None:
        lines.append(f'TEMPLATE """{template}"""')
    for text in _stop_texts(model, tokenizer):
        if re.search(r'["\r\n]', text) is None:
            lines.append(f'PARAMETER stop "{text}"')
        elif '"""' not in text:  # A Modelfile has no escapes.
            lines.append(f'PARAMETER stop """{text}"""')
    for name, value in sampling(model).items():
        lines.append(f"PARAMETER {name.replace('repetition', 'repeat')} {value}")
    return "".join(f"{line}\n" for line in lines)


def _stop_texts(model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase") -> list[str]:
    texts = []
    for index in end_tokens(model, tokenizer):
        text = tokenizer.decode([index])
        # A plain line break is also a part of other tokens, at which the model does not stop.
        # Ollama stops at the token itself, since the GGUF file names it.
        if text.strip("\r\n"):
            texts.append(text)
    stop_strings = model.generation_config.stop_strings or []
    if isinstance(stop_strings, str):
        stop_strings = [stop_strings]
    return list(dict.fromkeys([*texts, *stop_strings]))


def _parsed(text: str) -> list[tuple[str, str]]:
    """Return each instruction's name in lower case, with its value."""
    instructions = []
    for name, value in _INSTRUCTION.findall(text.replace("\r\n", "\n")):
        value = value.strip()
        quoted = re.fullmatch(r'("""|")(.*)\1', value, re.DOTALL)
        if quoted is not None:
            value = quoted[2]
        instructions.append((" ".join(name.lower().split()), value))
    return instructions


def _shown(name: str, value: str) -> str:
    if name.startswith("parameter"):
        return f"the {name} {value!r}"
    return f"a {name.upper()} of {len(value)} characters"
