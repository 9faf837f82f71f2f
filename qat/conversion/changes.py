"""`Change`: one entry of a plan's schedule, which gives some operands other formats from a step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from qat.layers import LayerSpec
from qat.qtypes import QType

_FORWARD = ("weight", "input", "output")
_BACKWARD = ("grad", "dx_grad", "dx_weight", "dw_grad", "dw_input", "hadamard")


@dataclass(frozen=True)
class Change:
    """From a step on, the quantized layers that a pattern matches take other settings."""

    at: float
    """The optimizer steps before the change; or, below 1, their share of all."""
    pattern: str
    settings: tuple[tuple[str, QType | bool | None], ...]
    """The fields of `LayerSpec` that change, with their new values."""

    @classmethod
    def from_dict(cls, contents: object) -> "Change":
        """Read a mapping such as `{at: 0.9, match: mlp, set: {grad: none}}`."""
        if not isinstance(contents, Mapping) or contents.keys() - {"match"} != {"at", "set"}:
            raise ValueError(
                f"a change needs the keys 'at' and 'set', and may have 'match', not {contents!r}"
            )
        at = contents["at"]
        is_step = type(at) is int and at >= 1
        if not (is_step or (type(at) is float and 0 < at < 1)):
            raise ValueError(f"'at' is a whole number of steps, or a share below 1, not {at!r}")
        pattern = contents.get("match", "*")
        if not isinstance(pattern, str) or not pattern:
            raise ValueError(f"a pattern is a layer's name or part of one, not {pattern!r}")
        spec = LayerSpec.from_dict(contents["set"])
        names = list(contents["set"])
        if not names or not set(names) <= {*_FORWARD, *_BACKWARD}:
            raise ValueError(f"a change sets some of {', '.join(_FORWARD + _BACKWARD)}: {names}")
        return cls(at, pattern, tuple((name, getattr(spec, name)) for name in names))

    def to_dict(self) -> dict[str, Any]:
        """Invert `from_dict`."""
        settings: dict[str, Any] = dict(self.settings)
        for name, value in self.settings:
            if isinstance(value, QType):
                settings[name] = str(value)
        return {"at": self.at, "match": self.pattern, "set": settings}

    @property
    def qtypes(self) -> list[QType]:
        """The formats that it brings in."""
        return [value for _, value in self.settings if isinstance(value, QType)]

    @property
    def is_of_forward(self) -> bool:
        """Whether it changes what the model computes, and not only its gradients."""
        return any(name in _FORWARD for name, _ in self.settings)

    def steps_before(self, steps: int) -> int:
        """Return how many of a run's `steps` come before the change."""
        if self.at >= 1:
            return int(self.at)
        return math.floor(round(self.at * steps, 6))  # 0.29 * 100 falls just short of 29

    def applied_to(self, spec: LayerSpec) -> LayerSpec:
        """Return `spec` with the new settings. A new `grad` holds in both backward products."""
        settings: dict[str, Any] = dict(self.settings)
        if "grad" in settings:
            settings = {"dx_grad": None, "dw_grad": None} | settings
        return replace(spec, **settings)
