"""`ScaleRule`: how a format finds, applies and stores the scales of its blocks.

A *range* is what a rule reads off the values: the amax (largest magnitude) for most formats, the
signed extreme for `q4_0`, the mean magnitude for `ternary`, and the pair (max, -min) for `uintN`.
Frozen and learned scales are kept as ranges, so they pass through the same rule and are
representable.

Throughout this package, `tensor_amax` is the range of the entire tensor, whichever kind the rule
reads. The public functions call it `whole_range`.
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

    LARGEST = 0  # the amax
    SIGNED = 1  # the first value of the largest magnitude, with its sign
    BOTH_ENDS = 2  # the pair (max, -min), each at least 0
    MEAN = 3  # the mean magnitude


class Scales(NamedTuple):
    """The scales of some blocks, such that value = (element - zero) * step - offset."""

    stored: Tensor
    """What a file holds for each block. A second level makes `step` differ from it."""
    step: Tensor
    inverse: Tensor | None = None
    """If this is set, the format encodes with x * inverse, and not with x / step."""
    zero: Tensor | None = None
    second_level: tuple[Tensor, ...] = ()
    """Further scales, above the blocks or within them. Each rule says what it keeps here."""
    offset: Tensor | None = None


@dataclass(frozen=True)
class ScaleRule(ABC):
    """A way to get from a block's values to its scale, and to store that scale.

    Everything that depends on the rule is in this class or a subclass. A rule has no state: its
    parameters are in the `Format` that each method takes. A block lies along the last axis.
    """

    kernel: ClassVar[int]
    """The rule's case in `scales_of` of the C++ kernel, and its RULE in the Triton kernel."""
    is_free: ClassVar[bool] = False
    """Whether a descriptor may choose the scale's span and type."""
    takes_tiles: ClassVar[bool] = False
    """Whether blocks may have two dimensions."""
    is_float: ClassVar[bool] = False
    """Whether the scale is stored as a float, and so is fine enough to be learned."""
    has_doublings: ClassVar[bool] = False
    """Whether short runs within a block have bits that double the block's scale."""
    has_offset: ClassVar[bool] = False
    """Whether each block has an offset, which is subtracted after scaling."""

    def measure(self, fmt: "Format") -> Measure:
        """Return the kind of range that `ranges` gives, for the kernels to measure the same."""
        return Measure.LARGEST

    def range_width(self, fmt: "Format") -> int:
        """Return how many numbers make up the range of one block."""
        if self.measure(fmt) is Measure.BOTH_ENDS:
            return 2
        return 1

    def ranges(self, blocks: Tensor, fmt: "Format") -> Tensor:
        """Measure the range of each block of finite fp32 values."""
        return blocks.abs().amax(-1, keepdim=True)

    @abstractmethod
    def scales(self, ranges: Tensor, fmt: "Format", tensor_amax: Tensor | None = None) -> Scales:
        """Return the scales of blocks with these ranges, in a tensor of range `tensor_amax`."""

    def choose(
        self, blocks: Tensor, ranges: Tensor, fmt: "Format", tensor_amax: Tensor | None
    ) -> Scales:
        """Return the final scales of `blocks`.

        They are those of `scales`, unless the rule needs the values as well as their ranges.
        """
        return self.scales(ranges, fmt, tensor_amax)

    def multiplies(self, fmt: "Format") -> bool:
        """Return whether a kernel gets the reference's codes from x * inverse, with no division."""
        return False

    def encode(
        self, x: Tensor, scales: Scales, fmt: "Format", dither: Tensor | None = None
    ) -> Tensor:
        """Scale `x` and round it to the format's elements; stochastically, given a `dither`."""
        assert fmt.element is not None
        if scales.offset is not None:
            x = x + scales.offset
        if scales.inverse is None or dither is not None:
            # An inverse is only close to 1 / step, which would bias stochastic rounding.
            scaled = x / scales.step
        else:
            scaled = x * scales.inverse
        scaled = torch.where(scales.step == 0, 0.0, scaled)
        if scales.zero is not None:
            scaled = scaled + scales.zero
        return round_to(scaled, fmt.element, dither)

    def decode(self, elements: Tensor, scales: Scales) -> Tensor:
        """Return the values that `elements` stand for under `scales`."""
        if scales.zero is not None:
            elements = elements - scales.zero
        values = elements * scales.step
        if scales.offset is not None:
            values = values - scales.offset
        return values

    def bits(self, fmt: "Format") -> int:
        """Return how many bits `store` spends on each block."""
        return fmt.scale_bits

    @abstractmethod
    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        """Return the parts that a packed tensor holds beside its codes, by their stored names."""

    @abstractmethod
    def streams(self, parts: Mapping[str, Tensor], fmt: "Format") -> Scaling:
        """Describe to the kernels how to read the parts that `store` gave."""

    def search_factors(self, fmt: "Format") -> list[float]:
        """Return the multiples of a block's measured range that a search for scales tries.

        The factor 1 comes first, and so wins ties.
        """
        assert fmt.element is not None
        lowest = 0.7
        if fmt.element.bits <= 3:  # with so few levels, harder clipping pays
            lowest = 0.4
        return [1] + [lowest + (1.15 - lowest) * n / 15 for n in range(16)]

    def latent(self, rounded: Tensor, nearby: Tensor, fmt: "Format") -> Tensor:
        """Return latent weights that quantize to `rounded` when the blocks' ranges are given.

        Each value of `nearby` lies in the same rounding cell as that of `rounded`. So `nearby`
        serves, unless `choose` looks at the values too.
        """
        return nearby


def divide(x: Tensor, divisor: float) -> Tensor:
    """Divide exactly. Given a Python number, CUDA would multiply by its reciprocal instead."""
    return x / x.new_full((), divisor)


def signed_extreme(x: Tensor) -> Tensor:
    """Return the first value of the largest magnitude along the last axis, with its sign."""
    return x.gather(-1, x.abs().argmax(-1, keepdim=True))
