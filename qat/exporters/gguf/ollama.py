"""The Modelfile from which Ollama creates a model."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from qat.exporters import seal
from qat.exporters.destination import numbered, spare_name
from qat.exporters.gguf.generation import end_tokens, sampling
from qat.exporters.gguf.ollama_template import chat_template, lacks_template
from qat.exporters.gguf.tensors import tensors_of
from qat.exporters.source_card import read_text

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_DATE = "QatDate"  # It stands in for the date of the export, which a template may hold.
_INSTRUCTION = re.compile(
    r'^[ \t]*(PARAMETER[ \t]+\w+|\w+)[ \t]+("""(?s:.*?)"""(?=[ \t\r]*$)|.*)',
    re.MULTILINE | re.IGNORECASE,
)
# These say what a model may use, not what it answers.
_NO_EFFECT = re.compile(r"license|requires|parameter (num_(ctx|batch|gpu|thread)|use_mmap)")
# Earlier releases began a Modelfile so, and gave it no checksum.
_UNSEALED_COMMENT = "# Written by qat, and replaced with the model.\n"


def needs_new_ollama(model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Tell whether the Modelfile is for Ollama 0.30 and later, which run the file's own template.

    Other Modelfiles have the template in Ollama's language. That serves older versions, and it
    stops any version from replacing the file's template by a similar one of its own.
    """
    return tensors_of(model).architecture.needs_new_ollama or lacks_template(tokenizer)


def modelfile(model: "PreTrainedModel", path: Path, tokenizer: "PreTrainedTokenizerBase") -> str:
    """Return the text of the Modelfile for the GGUF file at `path`."""
    return f"{_comment(path)}# {seal.UNSEALED}\n{_instructions(model, path, tokenizer)}"


def modelfile_name(
    model: "PreTrainedModel", path: Path, tokenizer: "PreTrainedTokenizerBase"
) -> str:
    """Choose `Modelfile`, unless there is one that a user wrote or edited, or another model's."""
    unsealed = _UNSEALED_COMMENT + _instructions(model, path, tokenizer)

    def was_exported(file: Path) -> bool:
        return read_text(file) == unsealed or (seal.is_intact(file) and _is_for(file, path))

    return spare_name(path.parent, _names(path), was_exported)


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
        pattern = re.escape(f"{name} {value}").replace(_DATE, r"[\w ,:./-]+")
        matching = [pair for pair in actual if re.fullmatch(pattern, " ".join(pair))]
        if not matching:
            yield f"{file.name} lacks {_shown(name, value)}"
        actual = [pair for pair in actual if pair not in matching]
    for name, value in actual:
        if not _NO_EFFECT.fullmatch(name):
            yield f"{file.name} adds {_shown(name, value)}"


def _names(path: Path) -> list[str]:
    """List the names that the Modelfile of the GGUF file `path` may have, the best first."""
    names = ["Modelfile", *numbered(path.stem, ".Modelfile")]
    return [name for name in names if name != path.name]


def _comment(path: Path) -> str:
    return f"# Written by qat for {json.dumps(path.name)}, and replaced with it unless edited.\n"


def _is_for(file: Path, path: Path) -> bool:
    """Tell whether a Modelfile belongs to the GGUF file `path`, by its FROM or by our comment."""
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
    """Return a Modelfile without its comments."""
    if re.fullmatch(r"[\w.-]+", path.name):
        lines = [f"FROM ./{path.name}"]
    else:
        lines = [f'FROM """./{path.name}"""']
    template = chat_template(tokenizer, date)
    if template is not None and not needs_new_ollama(model, tokenizer):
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
    """Return the texts of the end tokens, and the generation config's stop strings."""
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
    """Describe an instruction for a message. A template is too long to quote."""
    if name.startswith("parameter"):
        return f"the {name} {value!r}"
    return f"a {name.upper()} of {len(value)} characters"
