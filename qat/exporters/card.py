"""The model card of an export. What a user or a source has named goes in as code, not markup."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor, nn

from qat.conversion.prepare import report
from qat.exporters.weights import forward_spec
from qat.storage.saved import is_saved
from qat.structure.sites import survey
from qat.utils.files import PathLike

logger = logging.getLogger(__name__)

README = "README.md"
_VERSION = 1  # of what stands under `qat` in the front matter
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---[ \t]*(?:\r?\n|\Z)", re.DOTALL)
_LICENCE_KEYS = ("license", "license_name", "license_link")
_LICENCE_FILE = re.compile(r".*(licen[cs]e|copying|notice|use_policy)[^/]*", re.IGNORECASE)
_ANY_README = re.compile(r"(source_)?readme(\..*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Card:
    """`files` are the source's side files, by their names there."""

    model: nn.Module
    path: Path
    format: str
    files: Mapping[str, Path]
    source: str | None
    kl: float | None
    saved: PathLike | None
    finetuned: bool
    general_kl: float | None

    def text(self, nbytes: int, bits: float, usage: Mapping[str, str], is_folder: bool) -> str:
        name, on_hub = self._source()
        stated = _licence(self.files)
        front: dict[str, Any] = stated | {"tags": ["qat", self.format]}
        if on_hub:
            relation = "finetune" if self.finetuned else "quantized"
            front |= {"base_model": name, "base_model_relation": relation}
        if self.saved is not None and (way := _way(self.path, Path(self.saved))):
            front["qat"] = {"version": _VERSION, "trained_model": way}

        licences = [file for file in self.files if _LICENCE_FILE.fullmatch(file)]
        terms = [_code(value) for value in stated.values()] + [f"see {_code(f)}" for f in licences]
        reference = "fine-tuned float model" if self.finetuned else "source"
        facts = {
            "Source": _code(name) if name else "Not recorded",
            "Licence": ", ".join(terms) or "The source states none; its terms still apply",
            "Size": f"{nbytes / 1e6:,.1f} MB, {bits:.2f} bits for each quantized weight",
            f"KL to the {reference}": "Not measured"
            if self.kl is None
            else f"{self.kl:.4g} on held-out data, measured before the export",
        }
        if self.general_kl is not None:
            facts["KL on general text"] = f"{self.general_kl:.4g}"
        parts = [
            f"---\n{yaml.safe_dump(front, sort_keys=False)}---",
            f"# {_code(name or self.path.name)}, {'fine-tuned and ' * self.finetuned}quantized",
            f"A {self.format} export that holds the very codes and scales that were trained.",
            "\n".join(f"- **{label}:** {value}" for label, value in facts.items()),
            "## Formats",
            self._formats(),
            "## Running it",
            f"From the folder that holds {_code(self.path.name)}.",
        ]
        for runtime, lines in usage.items():
            parts += [f"### {runtime}", _block(lines)]
        readmes = [file for file in self.files if _ANY_README.fullmatch(file)]
        if is_folder and readmes:
            places = {file: place for place, file in kept_names(self.files).items()}
            kept = ", ".join(_code(places[file]) for file in readmes)
            parts += ["## The source's own card", f"It is kept unchanged: {kept}."]
        elif not is_folder:  # one file has no side files, so its card holds these
            for file in dict.fromkeys(licences + readmes):
                parts += [f"## The source's {_code(file)}", _block(_read(self.files[file]))]
        return "\n\n".join(parts) + "\n"

    def _source(self) -> tuple[str, bool]:
        """Its name, and whether that is one on the hub. A folder's path is nobody's business."""
        from huggingface_hub import try_to_load_from_cache

        name = self.source
        if name is None:
            name = getattr(getattr(self.model, "config", None), "name_or_path", "")
            name = "" if name and is_saved(name) else name
        if not name or Path(name).exists():
            return name and Path(name).resolve().name, False
        try:
            on_hub = isinstance(try_to_load_from_cache(name, "config.json"), str)
        except ValueError:
            on_hub = False
        return (name if on_hub else Path(name).name), on_hub

    def _formats(self) -> str:
        groups, sites = defaultdict(list), {s.name: s.matrices for s in survey(self.model)}
        for entry in report(self.model, {}).entries:
            groups[str(forward_spec(entry.spec)) if entry.spec else "float"].append(entry)
        rows = ["| Format | Layers | Weights | Named |", "| --- | --- | --- | --- |"]
        for spec, entries in groups.items():
            names = list(dict.fromkeys(entry.name.rpartition(".")[2] for entry in entries))
            named = ", ".join(map(_code, names[:12])) + ", ..." * (len(names) > 12)
            held = {m for entry in entries for m in sites.get(entry.name, ())}  # tied: once
            cells = _code(spec), len(entries), f"{sum(map(Tensor.numel, held)):,}", named
            rows.append("| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |")
        return "\n".join(rows)


def tuned_card(source_name: str | None, files: Mapping[str, Path]) -> str:
    """Return the README of a fine-tuned float model. `files` are its source's side files."""
    front = yaml.safe_dump({**_licence(files), "tags": ["qat", "fine-tuned"]}, sort_keys=False)
    return f"---\n{front}---\n\n# {_code(Path(source_name or 'model').name)}, fine-tuned\n"


def kept_names(files: Mapping[str, Path]) -> dict[str, str]:
    """From each side file's name in an export to the one in the source. The card is the README."""
    names: dict[str, str] = {}
    for name in files:
        taken = {other.lower() for other in (*files, *names)}
        others = (f"SOURCE_README{f'.{n}' * (n > 1)}.md" for n in count(1))
        free = (other for other in others if other.lower() not in taken)
        names[next(free) if name.lower() == README.lower() else name] = name
    return names


def card_of(export: Path, is_folder: bool) -> Path:
    return export / README if is_folder else export.with_name(f"{export.name}.md")


def is_card(path: Path) -> bool:
    """Whether an export wrote it."""
    tags = _front_matter(path).get("tags") if path.is_file() else None
    return isinstance(tags, list) and tags[:1] == ["qat"]


def recorded_format(export: Path) -> str | None:
    """What the export's card says it was written as."""
    card = card_of(export, export.is_dir())
    return str(_front_matter(card)["tags"][-1]) if is_card(card) else None


def recorded_model(export: Path) -> Path | None:
    """The saved model that the export's card names, if it is still there."""
    card = card_of(export, export.is_dir())
    own = _front_matter(card).get("qat") if card.is_file() else None
    if not isinstance(own, dict) or own.get("version") != _VERSION:
        return None
    folder = export.resolve().parent / str(own.get("trained_model"))
    return folder if is_saved(folder) else None


def _way(export: Path, saved: Path) -> str | None:
    try:
        return Path(os.path.relpath(saved.resolve(), export.resolve().parent)).as_posix()
    except ValueError:  # on another drive
        return None


def _licence(files: Mapping[str, Path]) -> dict[str, str]:
    readme = next((path for name, path in files.items() if name.lower() == README.lower()), None)
    front, found = {} if readme is None else _front_matter(readme), {}
    for key in _LICENCE_KEYS:
        values: Any = front[key] if isinstance(front.get(key), list) else [front.get(key)]
        if values and all(isinstance(value, str) for value in values):
            found[key] = ", ".join(values)
    return found


def _front_matter(path: Path) -> dict[str, Any]:
    block = _FRONT_MATTER.match(_read(path))
    try:
        found = yaml.safe_load(block[1]) if block else {}
    except (yaml.YAMLError, ValueError, RecursionError):
        logger.warning("The front matter of %s is not valid YAML, so it is passed over.", path)
        return {}
    return found if isinstance(found, dict) else {}


def _read(path: Path) -> str:
    raw = path.read_bytes()
    try:
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", "replace")


def _ticks(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    text = " ".join(text.split())
    ticks = _ticks(text, 1)
    return f"`{text}`" if ticks == "`" else f"{ticks} {text} {ticks}"


def _block(text: str) -> str:
    return f"{_ticks(text, 3)}\n{text.rstrip()}\n{_ticks(text, 3)}"
