"""What a conversion did, as data that prints as a table."""

from collections import defaultdict
from dataclasses import dataclass

from qat.layers import LayerSpec
from qat.utils.tables import generic_name, table


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str
    weights: int
    spec: LayerSpec | None = None  # None: left in float
    reason: str = ""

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

    @property
    def changed(self) -> dict[str, LayerSpec]:
        return {e.name: e.spec for e in self.entries if e.spec is not None}

    @property
    def left(self) -> dict[str, str]:
        """The reason for each layer that stays in float."""
        return {e.name: e.reason for e in self.entries if e.spec is None}

    @property
    def coverage(self) -> float:
        """The share of matrix weights that are in converted layers."""
        return self.covered / max(self.total, 1)

    def __repr__(self) -> str:
        groups: dict[tuple[str, str, str], list[Entry]] = defaultdict(list)
        for entry in self.entries:
            groups[generic_name(entry.name), entry.kind, entry.outcome].append(entry)
        rows = [
            (
                name if len(group) > 1 else group[0].name,
                str(len(group)),
                kind,
                f"{sum(e.weights for e in group) / max(self.total, 1):.1%}",
                outcome,
            )
            for (name, kind, outcome), group in groups.items()
        ]
        body = table(("layer", "count", "kind", "weights", "result"), rows)
        return f"{body}\nConverted {len(self.changed)} layers, {self.coverage:.1%} of the weights."
