"""A `LayerSpec` says what one layer does to its operands."""

import difflib
import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from qat.qtypes import QType

# For these operands, the format "none" means the same as None.
_MAIN_OPERANDS = ("weight", "input", "grad", "output", "kv")
# These override a format in one backward product: None keeps it, and "none" means float.
_BACKWARD_OVERRIDES = ("dx_grad", "dx_weight", "dw_grad", "dw_input")
_OPERANDS = _MAIN_OPERANDS + _BACKWARD_OVERRIDES
_ROTATION_SIZES = (0, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


@dataclass(frozen=True, init=False, repr=False)
class LayerSpec:
    """The formats of a layer's operands, and its sparsity. `None` means not quantized.

    A layer computes three products: Y = X Wᵀ, dX = dY W and dW = dYᵀ X. Each operand is blocked
    along the axis that its product sums over.
    """

    weight: QType | None
    input: QType | None
    grad: QType | None
    """The format of dY in both backward products."""
    dx_grad: QType | None
    """The format of dY in dX, in place of `grad`."""
    dx_weight: QType | None
    """The format in which dX quantizes W afresh. `None` reuses the forward pass's W, and "none"
    takes the float W."""
    dw_grad: QType | None
    """The format of dY in dW, in place of `grad`."""
    dw_input: QType | None
    """The format in which dW quantizes X afresh. `None` reuses the forward pass's X, and "none"
    takes the float X."""
    hadamard: bool
    """Whether both operands of dW are rotated along the tokens before they are quantized."""
    output: QType | None
    kv: QType | None
    """The format of keys and values, in the attention modules that the rule matches."""
    kv_window: int
    """Each query sees the keys and values of this many of the latest positions in float."""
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
        kv_window: int = 0,
        sparsity: float | str = 0.0,
        threshold: float = 0.0,
        rotation: int = 0,
    ) -> None:
        values: dict[str, Any] = {
            "weight": weight,
            "input": input,
            "grad": grad,
            "output": output,
            "kv": kv,
            "dx_grad": dx_grad,
            "dx_weight": dx_weight,
            "dw_grad": dw_grad,
            "dw_input": dw_input,
        }
        for operand in _OPERANDS:
            values[operand] = _parse_format(operand, values[operand])
        sparsity = _parse_sparsity(sparsity)
        if not isinstance(hadamard, bool):
            raise ValueError(f"hadamard is true or false, not {hadamard!r}")
        if not isinstance(threshold, int | float) or not 0 <= threshold < math.inf:
            raise ValueError(f"threshold must be a finite number, at least 0, not {threshold!r}")
        if threshold and sparsity:
            raise ValueError("a layer takes either a sparsity or a threshold, not both")
        if type(rotation) is not int or rotation not in _ROTATION_SIZES:
            raise ValueError(f"rotation must be 0 or a power of two up to 1024, not {rotation!r}")
        if type(kv_window) is not int or kv_window < 0:
            raise ValueError(f"kv_window is a number of positions, at least 0, not {kv_window!r}")
        if kv_window and values["kv"] is None:
            raise ValueError("kv_window needs a format as kv")
        values["kv_window"] = kv_window
        values.update(hadamard=hadamard, sparsity=sparsity, threshold=threshold, rotation=rotation)
        for name, value in values.items():
            object.__setattr__(self, name, value)  # the class is frozen

    @property
    def changes_input(self) -> bool:
        """Whether the input is sparsified or rotated before it is quantized."""
        return bool(self.sparsity or self.threshold or self.rotation)

    @property
    def rounds_in_backward(self) -> bool:
        """Whether a backward product has formats of its own, as those of plain QAT do not."""
        return any(getattr(self, operand) for operand in ("grad", *_BACKWARD_OVERRIDES))

    @property
    def qtypes(self) -> list[QType]:
        """The formats of all the operands that have one."""
        formats = [getattr(self, operand) for operand in _OPERANDS]
        return [qtype for qtype in formats if qtype is not None]

    def to_dict(self) -> dict[str, Any]:
        """Return the settings that differ from the defaults, ready for JSON."""
        settings = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, QType):
                value = str(value)
            if value:
                settings[field.name] = value
        return settings

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "LayerSpec":
        """Build a spec from what `to_dict` returned, or from a mapping in a user's plan."""
        if not isinstance(values, Mapping):
            raise ValueError(f"a layer spec is a mapping such as {{weight: nvfp4}}, not {values!r}")
        known = [field.name for field in fields(cls)]
        for key in values:
            if key not in known:
                closest = difflib.get_close_matches(str(key), known, n=1, cutoff=0)[0]
                raise ValueError(f"a layer spec has no setting {key!r}. Did you mean {closest!r}?")
        return cls(**values)

    def __str__(self) -> str:
        settings = self.to_dict()
        if not settings:
            return "float"
        return ", ".join(f"{name}={value}" for name, value in settings.items())

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.to_dict().items())
        return f"LayerSpec({arguments})"


def _parse_format(operand: str, value: QType | str | None) -> QType | None:
    if value is None:
        return None
    qtype = QType(value)
    if operand in _MAIN_OPERANDS and str(qtype) == "none":
        return None
    if operand.endswith("grad") and str(qtype).startswith("nvf4"):
        warnings.warn(
            "nvf4 has no tensor scale, so gradients below about 0.006 vanish; use nvfp4",
            stacklevel=3,
        )
    return qtype


def _parse_sparsity(sparsity: float | str) -> float | str:
    """Return a ratio as a float, or a pattern as a plain "N:M"."""
    if isinstance(sparsity, str):
        pattern = re.fullmatch(r"([0-9]{1,2}):([0-9]{1,2})", sparsity.strip())
        if pattern and 0 < int(pattern[1]) < int(pattern[2]):
            return f"{int(pattern[1])}:{int(pattern[2])}"
    elif isinstance(sparsity, int | float) and 0 <= sparsity < 1:
        return float(sparsity)
    raise ValueError(f"sparsity is a ratio in [0, 1) or a pattern such as '2:4', not {sparsity!r}")
