"""The model cards that we write. What a user or a source has named goes in as code, not markup.

A card is made to be published, so it holds no local path and none of the user's text.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from qat.conversion.prepare import report
from qat.exporters.seal import UNSEALED
from qat.exporters.source_card import (
    is_licence,
    is_readme,
    kept_names,
    public_name,
    publishable,
    read_text,
    stated_licence,
)
from qat.exporters.weights import forward_spec, unpacked_shapes
from qat.layers import LayerSpec
from qat.structure.sites import survey

_MOST_NAMES = 12


@dataclass(frozen=True)
class Card:
    """The facts that the card of an export states."""

    model: nn.Module
    name: str
    """The name of the export's file or folder."""
    format: str
    bits: float
    """Stored bits for each quantized weight, scales included."""
    files: Mapping[str, Path]
    """The source's side files, by their names there."""
    # `export` describes the rest.
    source: str | None
    kl: float | None
    general_kl: float | None
    finetuned: bool
    learned_labels: bool

    def text(
        self, nbytes: int, usage: Mapping[str, str], limits: list[str], checksum: str | None = None
    ) -> str:
        """Return the card.

        `usage` has each runtime's lines, and `limits` says where they differ from the model.
        `checksum` is that of an export that is one file, and None for a folder.
        """
        is_folder = checksum is None
        if self.finetuned or self.learned_labels:
            relation = "finetune"
            treatment = "fine-tuned and quantized"
        else:
            relation = treatment = "quantized"
        front = _front_matter(self.source, self.files, self.format, relation)
        if not is_folder:  # A folder has a record of its files instead.
            front = f"# {UNSEALED}\n# It describes the file {checksum}\n{front}"
        facts = _about_source(self.source, self.files)
        facts["Size"] = f"{nbytes / 1e6:,.1f} MB, {self.bits:.2f} bits for each quantized weight"
        parts = [
            f"---\n{front}---",
            f"# {_code(public_name(self.source).name or self.name)}, {treatment}",
            f"A {self.format} export that holds the very codes and scales of the quantized model.",
            _listed(facts | self._figures()),
            "## Formats",
            _formats_table(self.model),
            "## Running it",
            f"From the folder that holds {_code(self.name)}.",
        ]
        for runtime, lines in usage.items():
            parts += [f"### {runtime}", _block(lines)]
        if limits:
            parts += ["## Limits", _block("\n".join(limits))]
        if is_folder:
            parts += self._mention_of_source_cards()
        else:
            parts += self._quoted_source_documents()
        return "\n\n".join(parts) + "\n"

    def _figures(self) -> dict[str, str]:
        """Return the KL figures by their labels."""
        reference = "source"
        if self.finetuned:
            reference = "fine-tuned float model"
        if self.kl is None and self.general_kl is None:
            return {f"KL to the {reference}": "Not measured"}
        figures = {}
        if self.kl is not None:
            figure = f"{self.kl:.4g} on held-out data of the run, measured before the export"
            figures[f"KL to the {reference}"] = figure
        if self.general_kl is not None:
            figures["KL on general text"] = (
                f"{self.general_kl:.4g} to the {reference}, on held-out text of many kinds that "
                "a float model wrote, measured before the export"
            )
        elif hasattr(self.model, "generate"):
            figures["KL on general text"] = "Not measured, and it may be much higher"
        return figures

    def _mention_of_source_cards(self) -> list[str]:
        """Return the section that says where in the folder the source's own cards are."""
        files = publishable(self.files, self.source)
        names = [name for name, in_source in kept_names(files).items() if is_readme(in_source)]
        if not names:
            return []
        return [
            "## The source's own card",
            f"It is kept unchanged: {', '.join(map(_code, names))}.",
        ]

    def _quoted_source_documents(self) -> list[str]:
        """Return the source's licences and cards as sections, since one file cannot hold them."""
        files = publishable(self.files, self.source)
        sections = []
        for name in dict.fromkeys([*filter(is_licence, files), *filter(is_readme, files)]):
            sections += [f"## The source's {_code(name)}", _block(read_text(files[name]))]
        return sections


def tuned_card(source_name: str | None, files: Mapping[str, Path]) -> str:
    """Return the README of a fine-tuned float model. `files` are its source's side files."""
    parts = [
        f"---\n{_front_matter(source_name, files, 'fine-tuned', 'finetune')}---",
        f"# {_code(public_name(source_name).name or 'model')}, fine-tuned",
        "A float model that `qat train --finetune` has tuned. It is not quantized. Its weights "
        "differ from the source's, so the source's own figures do not describe it.",
        _listed(_about_source(source_name, files)),
    ]
    return "\n\n".join(parts) + "\n"


def _formats_table(model: nn.Module) -> str:
    """Return a table with a row for each format: its layers, their weights and their names."""
    with unpacked_shapes(model):
        entries = report(model, {}).entries
        matrices = {site.name: site.matrices for site in survey(model)}
    layers_by_spec = defaultdict(list)
    for entry in entries:
        layers_by_spec[str(forward_spec(entry.spec or LayerSpec()))].append(entry.name)
    rows = ["| Format | Layers | Weights | Named |", "| --- | --- | --- | --- |"]
    for spec, layers in layers_by_spec.items():
        distinct_matrices: set[nn.Parameter] = set()  # A tied weight counts once.
        for layer in layers:
            distinct_matrices.update(matrices.get(layer, ()))
        weights = sum(matrix.numel() for matrix in distinct_matrices)
        cells = [_code(spec), str(len(layers)), f"{weights:,}", _short_names(layers)]
        rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(rows)


def _short_names(layers: list[str]) -> str:
    """List the last parts of the layers' names, each once."""
    names = list(dict.fromkeys(layer.rpartition(".")[2] for layer in layers))
    shown = [_code(name) for name in names[:_MOST_NAMES]]
    if len(names) > _MOST_NAMES:
        shown.append("...")
    return ", ".join(shown)


def _front_matter(source: str | None, files: Mapping[str, Path], tag: str, relation: str) -> str:
    """Return the YAML from which the hub reads a card's licence, tags and base model."""
    front: dict[str, Any] = {**stated_licence(files), "tags": ["qat", tag]}
    name, on_hub = public_name(source)
    if on_hub:
        front |= {"base_model": name, "base_model_relation": relation}
    return yaml.safe_dump(front, sort_keys=False)


def _about_source(source: str | None, files: Mapping[str, Path]) -> dict[str, str]:
    """Return the source's name and licence, by their labels."""
    facts = {"Source": "Not recorded", "Licence": "Not recorded; the source's terms still apply"}
    name = public_name(source).name
    if name:
        facts["Source"] = _code(name)
    terms = [_code(value) for value in stated_licence(files).values()]
    terms += [f"see {_code(file)}" for file in files if is_licence(file)]
    if terms:
        facts["Licence"] = ", ".join(terms)
    return facts


def _listed(facts: Mapping[str, str]) -> str:
    return "\n".join(f"- **{label}:** {value}" for label, value in facts.items())


def _ticks(text: str, fewest: int) -> str:
    """Return a run of backticks that is longer than any in `text`."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(fewest, longest + 1)


def _code(text: str) -> str:
    """Return any text as Markdown's inline code."""
    text = " ".join(text.split())
    ticks = _ticks(text, 1)
    if ticks == "`":
        return f"`{text}`"
    return f"{ticks} {text} {ticks}"


def _block(text: str) -> str:
    """Return any text as a fenced block."""
    fence = _ticks(text, 3)
    return f"{fence}\n{text.rstrip()}\n{fence}"
