"""`LayerSpec`: what one layer does to its operands."""

import difflib
import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from qat.qtypes import QType

_FORWARD = ("weight", "input", "grad", "output", "kv")
_BACKWARD = ("dx_grad", "dx_weight", "dw_grad", "dw_input")


@dataclass(frozen=True, init=False, repr=False)
class LayerSpec:
    """The formats of a layer's operands, and its sparsity. `None` means not quantized.

    A layer computes three products: Y = X Wᵀ, dX = dY W and dW = dYᵀ X. Each operand is blocked
    along the axis that its product sums over.
    """

    weight: QType | None
    input: QType | None
    grad: QType | None
    """dY in both backward products."""
    dx_grad: QType | None
    """dY in dX, in place of `grad`."""
    dx_weight: QType | None
    """W in dX, quantized afresh. `None` reuses the forward pass's W; "none" takes the float W."""
    dw_grad: QType | None
    """dY in dW, in place of `grad`."""
    dw_input: QType | None
    """X in dW, quantized afresh. `None` reuses the forward pass's X; "none" takes the float X."""
    hadamard: bool
    """Rotate both operands of dW along the tokens before quantizing them."""
    output: QType | None
    kv: QType | None
    """Keys and values, in the attention modules that the rule matches."""
    sparsity: float | str
    """The share of each token's inputs to zero, smallest first, or "N:M" to keep N of every M."""
    threshold: float
    """Inputs of a smaller magnitude are zeroed."""
    rotation: int
    """The size of a Hadamard rotation of X and W along `in`, done at run time; 0 for none."""

    def __init__(
        self,
        weight: QType | str | None = None,
        input: QType | str | None = None,
        grad: QType | str | None = None,
        *,
        dx_grad: QType | str | None = None,
        dx_weight: QType | str | None = None,
        dw_grad: QType | str | None = None,
        dw_input: QType | str | None = None,
        hadamard: bool = False,
        output: QType | str | None = None,
        kv: QType | str | None = None,
        sparsity: float | str = 0.0,
        threshold: float = 0.0,
        rotation: int = 0,
    ) -> None:
        values = dict(locals())
        for name in (*_FORWARD, *_BACKWARD):
            qtype = None if values[name] is None else QType(values[name])
            values[name] = None if name in _FORWARD and str(qtype) == "none" else qtype
            if name.endswith("grad") and str(qtype).startswith("nvf4"):
                warnings.warn(
                    "nvf4 has no tensor scale, so gradients below about 0.006 vanish; use nvfp4",
                    stacklevel=2,
                )
        values["sparsity"] = _checked_sparsity(sparsity)
        if not isinstance(hadamard, bool):
            raise ValueError(f"hadamard is true or false, not {hadamard!r}")
        if not isinstance(threshold, int | float) or not 0 <= threshold < math.inf:
            raise ValueError(f"threshold must be a finite number, at least 0, not {threshold!r}")
        if threshold and values["sparsity"]:
            raise ValueError("a layer takes either a sparsity or a threshold, not both")
        if type(rotation) is not int or rotation not in (0, *(2**n for n in range(1, 11))):
            raise ValueError(f"rotation must be 0 or a power of two up to 1024, not {rotation!r}")
        for field in fields(self):
            object.__setattr__(self, field.name, values[field.name])

    @property
    def changes_input(self) -> bool:
        """Whether the input is thinned or rotated before it is quantized."""
        return bool(self.sparsity or self.threshold or self.rotation)

    @property
    def qtypes(self) -> list[QType]:
        values = (getattr(self, name) for name in (*_FORWARD, *_BACKWARD))
        return [qtype for qtype in values if qtype is not None]

    def to_dict(self) -> dict[str, Any]:
        """The settings that differ from the defaults, ready for JSON."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {k: str(v) if isinstance(v, QType) else v for k, v in values.items() if v}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "LayerSpec":
        if not isinstance(values, Mapping):
            raise ValueError(f"a layer spec is a mapping such as {{weight: nvfp4}}, not {values!r}")
        known = [field.name for field in fields(cls)]
        for key in values:
            if key not in known:
                closest = difflib.get_close_matches(str(key), known, n=1, cutoff=0)[0]
                raise ValueError(f"a layer spec has no setting {key!r}. Did you mean {closest!r}?")
        return cls(**values)

    def __str__(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.to_dict().items()) or "float"

    def __repr__(self) -> str:
        return f"LayerSpec({', '.join(f'{k}={v!r}' for k, v in self.to_dict().items())})"


def _checked_sparsity(sparsity: float | str) -> float | str:
    if isinstance(sparsity, str):
        pattern = re.fullmatch(r"([0-9]{1,2}):([0-9]{1,2})", sparsity.strip())
        if pattern and 0 < int(pattern[1]) < int(pattern[2]):
            return f"{int(pattern[1])}:{int(pattern[2])}"
    elif isinstance(sparsity, int | float) and 0 <= sparsity < 1:
        return float(sparsity)
    raise ValueError(f"sparsity is a ratio in [0, 1) or a pattern such as '2:4', not {sparsity!r}")
