"""`Plan`, which says which layers get which `LayerSpec`, and the files that hold one."""

import difflib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qat.conversion.changes import Change
from qat.conversion.mixes import MIXES, mix_name
from qat.conversion.presets import PRESETS
from qat.layers import LayerSpec
from qat.qtypes import QType
from qat.qtypes.custom import register_all
from qat.qtypes.descriptor import definitions
from qat.utils.files import PathLike, check_version, read_settings, write_json

FORMAT = "qat-plan"
VERSION = 3  # version 2 has no "schedule", and version 1 no "formats" either
_SUFFIXES = (".yaml", ".yml", ".json")

# What other tools call their schemes, and how to ask for the same.
_OTHER_NAMES = {
    **dict.fromkeys(("4", "4bit", "4-bit"), "take int4g32, or q4_k_m for llama.cpp"),
    **dict.fromkeys(("8", "8bit", "8-bit", "w8a16"), "take int8, or q8_0 for llama.cpp"),
    **dict.fromkeys(("gptq", "awq"), "it is one of the stages, and usually goes with w4a16"),
    "w4a16_asym": "take uint4g128",
    "nvfp4a16": "take nvfp4, which leaves the inputs in float",
    "fp8_dynamic": "take fp8 for the weights and for the inputs",
    "fp8_block": "take fp8:128x128 for the weights, and fp8g128 for the inputs",
}

Rule = tuple[str, LayerSpec | None]
"""A pattern, and the spec of the layers that it matches. None leaves them in float."""


@dataclass(frozen=True, init=False)
class Plan:
    """Ordered `(pattern, spec)` rules. The first match wins, and `None` leaves a layer alone.

    A pattern matches a run of whole name parts: `layers.1` matches all inside `model.layers.1`,
    but nothing of `model.layers.10`. A part may hold `*`, `?` and `[0-3]`; a part that is just `*`
    stands for one or more parts. A leading `^` anchors the pattern to the start of the name.
    `@attention_out` and the like name a role in a known model family.

    A `schedule` lists changes during training, such as `{"at": 0.9, "set": {"grad": "none"}}`.
    """

    rules: tuple[Rule, ...]
    schedule: tuple[Change, ...]

    def __init__(
        self,
        rules: Iterable[tuple[str, LayerSpec | QType | str | None]],
        schedule: Iterable[Change | Mapping[str, Any]] = (),
    ) -> None:
        if isinstance(rules, Mapping):
            rules = rules.items()
        if isinstance(schedule, Mapping | str) or not isinstance(schedule, Iterable):
            raise ValueError(f"a schedule is a list of changes, not {schedule!r}")
        object.__setattr__(self, "rules", tuple(_checked_rule(rule) for rule in rules))
        object.__setattr__(self, "schedule", tuple(_checked_change(entry) for entry in schedule))

    @property
    def changes_forward(self) -> bool:
        """Whether the schedule changes what the model computes, and not only its gradients."""
        return any(change.is_of_forward for change in self.schedule)

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as plain data, with the definitions of the user's own formats."""
        rules: list[dict[str, Any]] = []
        qtypes: list[QType] = []
        for pattern, spec in self.rules:
            if spec is None:
                rules.append({"match": pattern, "spec": None})
            else:
                rules.append({"match": pattern, "spec": spec.to_dict()})
                qtypes.extend(spec.qtypes)
        for change in self.schedule:
            qtypes.extend(change.qtypes)
        return {
            "format": FORMAT,
            "version": VERSION,
            "formats": definitions(qtypes),
            "rules": rules,
            "schedule": [change.to_dict() for change in self.schedule],
        }

    @classmethod
    def from_dict(cls, contents: object) -> "Plan":
        """Invert `to_dict`. A plan that people write may leave out everything but its rules."""
        if not isinstance(contents, dict) or not isinstance(contents.get("rules"), list):
            raise ValueError("a plan needs a list called 'rules'")
        check_version({"format": FORMAT, "version": 1, **contents}, FORMAT, VERSION, "this")
        unknown = contents.keys() - {"format", "version", "formats", "rules", "schedule"}
        if unknown:
            raise ValueError(
                f"a plan has no setting {unknown.pop()!r}, only 'rules', 'schedule' and 'formats'"
            )
        register_all(contents.get("formats", {}))
        rules = [_rule_from_dict(rule) for rule in contents["rules"]]
        return cls(rules, contents.get("schedule", ()))

    def save(self, path: PathLike) -> None:
        """Write the plan as JSON, which `prepare` and `--plan` read."""
        write_json(path, self.to_dict())


def mix_of(name: str) -> str | None:
    """Return the mix that `name` means where a format may stand too. There, `q4_0` is a format."""
    mix = mix_name(name)
    if mix is None or name.strip().lower() == MIXES[mix].usual:
        return None
    return mix


def named_spec(name: str) -> LayerSpec:
    """Return the preset called `name`, or else the spec with weights in the format `name`."""
    key = name.strip().lower()
    if key in PRESETS:
        return PRESETS[key]
    if key in _OTHER_NAMES:
        raise ValueError(f"{name!r} is no format here; {_OTHER_NAMES[key]}")
    mix = mix_of(key)
    if mix is not None:
        raise ValueError(
            f"{name!r} is one of llama.cpp's mixes, which plan a whole language model and cannot "
            f"stand in a rule. For one format, write {{weight: {MIXES[mix].usual}}} or use a "
            "LayerSpec"
        )
    try:
        return LayerSpec(weight=name)
    except ValueError as error:
        closest = difflib.get_close_matches(key, [*PRESETS, *MIXES])
        if not closest:
            raise
        raise ValueError(
            f"{name!r} is neither a preset nor a format. Closest presets: {', '.join(closest)}. "
            f"As a format: {error}"
        ) from None


def resolve(plan: Plan | LayerSpec | QType | PathLike) -> Plan | LayerSpec:
    """Look up a preset or a format, or read a file that holds rules or one bare spec."""
    if isinstance(plan, Plan | LayerSpec):
        return plan
    if isinstance(plan, QType):
        return LayerSpec(weight=plan)
    if not isinstance(plan, str | os.PathLike):
        raise ValueError(f"expected a Plan, a LayerSpec, a preset, a format or a file: {plan!r}")
    if isinstance(plan, str) and Path(plan).suffix.lower() not in _SUFFIXES:
        return named_spec(plan)
    contents = read_settings(plan)
    try:
        return _plan_or_spec(contents)
    except ValueError as error:
        raise ValueError(f"{plan}: {error}") from None


def split_schedule(
    plan: Plan | LayerSpec | PathLike,
) -> tuple[Plan | LayerSpec | PathLike, Plan | None]:
    """Return what `prepare` is to take, and what a `Schedule` is to take if the plan has one."""
    if mix_name(plan) is not None:
        return plan, None
    resolved = resolve(plan)
    if isinstance(resolved, Plan) and resolved.schedule:
        return Plan(resolved.rules), resolved
    return resolved, None


def _plan_or_spec(contents: object) -> Plan | LayerSpec:
    keys_of_a_plan = {"rules", "schedule", "format", "version"}
    if not isinstance(contents, dict) or contents.keys() & keys_of_a_plan:
        return Plan.from_dict(contents)
    register_all(contents.pop("formats", {}))
    return LayerSpec.from_dict(contents)


def _checked_rule(rule: object) -> Rule:
    """Check a rule that a user gave, and look up the preset or the format that it may name."""
    if not isinstance(rule, tuple | list) or len(rule) != 2:
        raise ValueError(f"a rule is a (pattern, LayerSpec or None) pair, not {rule!r}")
    pattern, spec = rule
    if not isinstance(pattern, str) or not pattern:
        raise ValueError(f"a pattern is a layer's name or part of one, not {pattern!r}")
    if isinstance(spec, str):
        spec = named_spec(spec)
    elif isinstance(spec, QType):
        spec = LayerSpec(weight=spec)
    if not isinstance(spec, LayerSpec | None):
        raise ValueError(
            f"rule {pattern!r} needs a LayerSpec, a preset, a format or None: {spec!r}"
        )
    return pattern, spec


def _checked_change(entry: object) -> Change:
    if isinstance(entry, Change):
        return entry
    return Change.from_dict(entry)


def _rule_from_dict(rule: object) -> tuple[str, LayerSpec | str | None]:
    if not isinstance(rule, dict) or rule.keys() != {"match", "spec"}:
        raise ValueError(f"each rule needs the keys 'match' and 'spec', not {rule!r}")
    spec = rule["spec"]
    if not isinstance(spec, str | None):
        spec = LayerSpec.from_dict(spec)
    return rule["match"], spec
