"""`ScaleRule`: how a format finds, applies and stores the scales of its blocks.

A *range* is what a rule reads off the values: the largest magnitude for most formats, the signed
extreme for `q4_0`, the mean magnitude for `ternary`, and the pair (max, -min) for `uintN`. Frozen
and learned scales are kept as ranges, so they pass through the same rule and are representable.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch
from torch import Tensor

from qat.qtypes.codes import Scaling
from qat.qtypes.elements import round_to

if TYPE_CHECKING:
    from qat.qtypes.table import Format

FP32_MAX = torch.finfo(torch.float32).max


class Measure(IntEnum):
    """Which range a rule reads off a block. The kernels share the numbers."""

    LARGEST = 0
    SIGNED = 1
    BOTH_ENDS = 2
    MEAN = 3


class Scales(NamedTuple):
    """value = (element - zero) * step - offset."""

    stored: Tensor  # what a file holds for each block; a second level makes `step` differ from it
    step: Tensor
    inverse: Tensor | None = None  # formats that encode with x * inverse, not x / step
    zero: Tensor | None = None
    second_level: tuple[Tensor, ...] = ()  # above the blocks or within them; the rule's own
    offset: Tensor | None = None


@dataclass(frozen=True)
class ScaleRule(ABC):
    """All that depends on the rule is here or in a subclass. Blocks lie along the last axis."""

    kernel: ClassVar[int]
    """Its case in the `scales_of` of the C++ kernel, and in the Triton kernel."""
    is_free: ClassVar[bool] = False
    """Whether a descriptor may choose the scale's span and type."""
    takes_tiles: ClassVar[bool] = False
    """Whether blocks may have two dimensions."""
    is_float: ClassVar[bool] = False
    """Whether the scale is stored as a float, and so is fine enough to be learned."""
    has_doublings: ClassVar[bool] = False
    has_offset: ClassVar[bool] = False

    def measure(self, fmt: "Format") -> Measure:
        return Measure.LARGEST

    def range_width(self, fmt: "Format") -> int:
        """How many numbers make a range."""
        return 2 if self.measure(fmt) is Measure.BOTH_ENDS else 1

    def ranges(self, blocks: Tensor, fmt: "Format") -> Tensor:
        """The range of each block of finite fp32 values."""
        return blocks.abs().amax(-1, keepdim=True)

    @abstractmethod
    def scales(self, ranges: Tensor, fmt: "Format", whole: Tensor | None = None) -> Scales:
        """The scales of blocks with these ranges, in a tensor whose range is `whole`."""

    def choose(self, blocks: Tensor, ranges: Tensor, fmt: "Format", whole: Tensor | None) -> Scales:
        """`scales`, for a rule that looks at the values again."""
        return self.scales(ranges, fmt, whole)

    def multiplies(self, fmt: "Format") -> bool:
        """Whether a kernel gets the reference's codes from x * inverse."""
        return False

    def encode(
        self, x: Tensor, scales: Scales, fmt: "Format", dither: Tensor | None = None
    ) -> Tensor:
        assert fmt.element is not None
        # An inverse is only close to 1 / step, which would bias stochastic rounding.
        inverse = scales.inverse if dither is None else None
        x = x if scales.offset is None else x + scales.offset
        scaled = x / scales.step if inverse is None else x * inverse
        scaled = torch.where(scales.step == 0, 0.0, scaled)
        if scales.zero is not None:
            scaled = scaled + scales.zero
        return round_to(scaled, fmt.element, dither)

    def decode(self, elements: Tensor, scales: Scales) -> Tensor:
        values = (elements if scales.zero is None else elements - scales.zero) * scales.step
        return values if scales.offset is None else values - scales.offset

    def bits(self, fmt: "Format") -> int:
        """What `store` takes for each block."""
        return fmt.scale_bits

    @abstractmethod
    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        """The parts of a packed tensor, beside its codes."""

    @abstractmethod
    def streams(self, parts: Mapping[str, Tensor], fmt: "Format") -> Scaling:
        """How to read what `store` gave."""

    def search_factors(self, fmt: "Format") -> list[float]:
        """Multiples of a block's own range for a search to try. 1 comes first, and wins ties."""
        assert fmt.element is not None
        lowest = 0.4 if fmt.element.bits <= 3 else 0.7
        return [1, *(lowest + (1.15 - lowest) * n / 15 for n in range(16))]

    def latent(self, rounded: Tensor, nearby: Tensor, fmt: "Format") -> Tensor:
        """Values that give `rounded` under given ranges. `nearby` lie in the same cells, and serve
        unless the scales follow the values."""
        return nearby


def divide(x: Tensor, divisor: float) -> Tensor:
    """A true division: CUDA would multiply by the reciprocal of a Python number."""
    return x / x.new_full((), divisor)
