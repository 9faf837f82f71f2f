"""What a conversion did to each layer, as data that prints as a table."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from qat.conversion.description import key_value_specs
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.structure.sites import Site, survey
from qat.utils.tables import generic_name, table


@dataclass(frozen=True)
class Entry:
    """One module in a `Report`."""

    name: str
    kind: str
    """The name of the module's class."""
    weights: int
    """The number of values in its weight matrices."""
    spec: LayerSpec | None = None
    """None means that the module was left in float."""
    reason: str = ""
    """Why it was left in float."""

    @property
    def outcome(self) -> str:
        """Say why the layer was left, or name the format of each operand, the float ones too."""
        if self.spec is None:
            return f"left: {self.reason}"
        if self.spec.kv is not None:
            return str(self.spec)
        settings = {"weight": "none", "input": "none", "grad": "none"} | self.spec.to_dict()
        return ", ".join(f"{name}={value}" for name, value in settings.items())


@dataclass(frozen=True, repr=False)
class Report:
    """Every module that holds a weight matrix, and what became of it."""

    entries: tuple[Entry, ...]
    total: int
    """The number of matrix weights, with tied ones counted once."""
    covered: int
    """How many of those are in converted layers."""

    @property
    def changed(self) -> dict[str, LayerSpec]:
        """The spec of each converted layer."""
        return {entry.name: entry.spec for entry in self.entries if entry.spec is not None}

    @property
    def left(self) -> dict[str, str]:
        """The reason for each layer that stays in float."""
        return {entry.name: entry.reason for entry in self.entries if entry.spec is None}

    @property
    def coverage(self) -> float:
        """The share of matrix weights that are in converted layers."""
        return self.covered / max(self.total, 1)

    def __repr__(self) -> str:
        # Layers that differ only in their index share a row.
        groups: dict[tuple[str, str, str], list[Entry]] = defaultdict(list)
        for entry in self.entries:
            groups[generic_name(entry.name), entry.kind, entry.outcome].append(entry)
        rows = []
        for (name, kind, outcome), group in groups.items():
            if len(group) == 1:
                name = group[0].name
            share = sum(entry.weights for entry in group) / max(self.total, 1)
            rows.append((name, str(len(group)), kind, f"{share:.1%}", outcome))
        body = table(("layer", "count", "kind", "weights", "result"), rows)
        return f"{body}\nConverted {len(self.changed)} layers, {self.coverage:.1%} of the weights."


def report(model: nn.Module, decisions: Mapping[str, LayerSpec | str]) -> Report:
    """Report the present state of a model's layers. `decisions` says why some stay in float."""
    entries = []
    all_matrices: set[nn.Parameter] = set()
    covered_matrices: set[nn.Parameter] = set()
    for site in survey(model):
        entry = _entry(site, decisions)
        entries.append(entry)
        all_matrices.update(site.matrices)
        if entry.spec is not None:
            covered_matrices.update(site.matrices)
    for name, spec in key_value_specs(model).items():
        entries.append(Entry(name, "keys and values", 0, spec))
    return Report(
        entries=tuple(entries),
        total=sum(matrix.numel() for matrix in all_matrices),
        covered=sum(matrix.numel() for matrix in covered_matrices),
    )


def _entry(site: Site, decisions: Mapping[str, LayerSpec | str]) -> Entry:
    kind = type(site.module).__name__
    weights = sum(matrix.numel() for matrix in site.matrices)
    if isinstance(site.module, QuantizedLayer) and site.module.spec != LayerSpec():
        return Entry(site.name, kind, weights, spec=site.module.spec)

    decision = decisions.get(site.name, "not a layer of the kind asked for")
    if site.target is None:
        reason = site.special or f"there is no quantized layer for {kind}"
    elif isinstance(decision, str):
        reason = decision
    else:
        reason = "its spec has no format for it"
    return Entry(site.name, kind, weights, reason=reason)
