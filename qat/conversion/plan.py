"""`Plan`: which layers get which `LayerSpec`."""

import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from qat.conversion.mixes import MIXES, mix_name
from qat.conversion.presets import PRESETS
from qat.layers import LayerSpec
from qat.qtypes.custom import register_all
from qat.qtypes.descriptor import definitions
from qat.utils.files import PathLike, check_version, read_settings, write_json

FORMAT, VERSION = "qat-plan", 2  # version 1 defines no formats


@dataclass(frozen=True, init=False)
class Plan:
    """Ordered `(pattern, spec)` rules. The first match wins, and `None` leaves a layer alone.

    A pattern matches a run of whole name parts: `layers.1` matches all inside `model.layers.1`,
    but nothing of `model.layers.10`. A part may hold `*`, `?` and `[0-3]`; a part that is just `*`
    stands for one or more parts. A leading `^` anchors the pattern to the start of the name.
    `@attention_out` and the like name a role in a known model family.
    """

    rules: tuple[tuple[str, LayerSpec | None], ...]

    def __init__(self, rules: Iterable[tuple[str, LayerSpec | str | None]]) -> None:
        checked = []
        for rule in rules.items() if isinstance(rules, Mapping) else rules:
            if not isinstance(rule, tuple | list) or len(rule) != 2:
                raise ValueError(f"a rule is a (pattern, LayerSpec or None) pair, not {rule!r}")
            pattern, spec = rule
            if not isinstance(pattern, str) or not pattern:
                raise ValueError(f"a pattern is a layer's name or part of one, not {pattern!r}")
            checked.append((pattern, preset(spec) if isinstance(spec, str) else spec))
            if not isinstance(checked[-1][1], LayerSpec | None):
                raise ValueError(f"rule {pattern!r} needs a LayerSpec, a preset or None: {spec!r}")
        object.__setattr__(self, "rules", tuple(checked))

    def to_dict(self) -> dict[str, Any]:
        rules = [{"match": p, "spec": spec and spec.to_dict()} for p, spec in self.rules]
        own = definitions(qtype for _, spec in self.rules if spec for qtype in spec.qtypes)
        newer = {"version": VERSION, "formats": own} if own else {}
        return {"format": FORMAT, "version": 1, **newer, "rules": rules}

    @classmethod
    def from_dict(cls, contents: object) -> "Plan":
        """The inverse of `to_dict`. A plan that people write may leave out format and version."""
        if not isinstance(contents, dict) or not isinstance(contents.get("rules"), list):
            raise ValueError("a plan needs a list called 'rules'")
        check_version({"format": FORMAT, "version": 1, **contents}, FORMAT, VERSION, "this")
        if unknown := contents.keys() - {"format", "version", "formats", "rules"}:
            raise ValueError(f"a plan has no setting {unknown.pop()!r}, only 'rules' and 'formats'")
        register_all(contents.get("formats", {}))
        rules = []
        for rule in contents["rules"]:
            if not isinstance(rule, dict) or rule.keys() != {"match", "spec"}:
                raise ValueError(f"each rule needs the keys 'match' and 'spec', not {rule!r}")
            spec = rule["spec"]
            plain = spec is None or isinstance(spec, str)
            rules.append((rule["match"], spec if plain else LayerSpec.from_dict(spec)))
        return cls(rules)

    def save(self, path: PathLike) -> None:
        """Write the plan as JSON, which `prepare` and `--plan` read."""
        write_json(path, self.to_dict())


def preset(name: str) -> LayerSpec:
    key = name.strip().lower()
    if mix := mix_name(key):
        raise ValueError(
            f"{name!r} is one of llama.cpp's mixes, which plan a whole language model and cannot "
            f"stand in a rule. For one format, write {{weight: {MIXES[mix].usual}}} or use a "
            "LayerSpec or --weights"
        )
    if key not in PRESETS:
        closest = ", ".join(difflib.get_close_matches(key, [*PRESETS, *MIXES], cutoff=0))
        raise ValueError(
            f"{name!r} is neither a preset nor a plan file. Closest presets: {closest}. "
            "For a number format, use a LayerSpec or --weights"
        )
    return PRESETS[key]


def resolve(plan: Plan | LayerSpec | PathLike) -> Plan | LayerSpec:
    """Look up a preset's name, or read a file that holds rules or one bare spec."""
    if isinstance(plan, Plan | LayerSpec):
        return plan
    if not isinstance(plan, str | os.PathLike):
        raise ValueError(f"expected a Plan, a LayerSpec, a preset or a file, not {plan!r}")
    if isinstance(plan, str) and Path(plan).suffix.lower() not in (".yaml", ".yml", ".json"):
        return preset(plan)
    contents = read_settings(plan)
    try:
        bare = isinstance(contents, dict) and not contents.keys() & {"rules", "format", "version"}
        if not bare:
            return Plan.from_dict(contents)
        register_all(contents.pop("formats", {}))
        return LayerSpec.from_dict(contents)
    except ValueError as error:
        raise ValueError(f"{plan}: {error}") from None


def matches(pattern: str, name: str, role: str | None = None, *, to_end: bool = False) -> bool:
    """Whether `pattern` matches; with `to_end`, whether it names the layer itself."""
    parts = name.split(".")
    wanted = pattern.removeprefix("^").split(".")
    if wanted[-1].startswith("@"):
        if role is None or not fnmatchcase(role, wanted.pop()[1:]):
            return False
    elif to_end and wanted[-1] == "*":
        return False
    starts = [0] if pattern.startswith("^") else range(len(parts))
    ends = _ends(wanted, parts, set(starts))
    return len(parts) in ends if to_end else bool(ends)


def _ends(wanted: Sequence[str], parts: Sequence[str], positions: set[int]) -> set[int]:
    """Where in `parts` a match of `wanted` that starts at one of `positions` can end."""
    for want in wanted:
        if want == "*":
            positions = set(range(min(positions, default=len(parts)) + 1, len(parts) + 1))
        else:
            positions = {i + 1 for i in positions if i < len(parts) and fnmatchcase(parts[i], want)}
    return positions
