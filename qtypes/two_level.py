"""The scale rules of two-level formats, such as llama.cpp's K-quants.

A block of such a format is a few sub-blocks, which `Format.inner` describes. Each sub-block has a
scale, and the scales of one block are quantized together. They are few numbers, so every backend
runs this code for them, and hands its kernel the result.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qat.qtypes.codes import Scaling, Stream, code_values, pack_bits, to_codes
from qat.qtypes.elements import FP16, Element, constant, integer, power_of_two, round_to, unsigned
from qat.qtypes.rules import Parts, PowerOfTwo, Unscaled, exponent_constants
from qat.qtypes.scales import Measure, ScaleRule, Scales, divide, signed_extreme

if TYPE_CHECKING:
    from qat.qtypes.table import Format


class TwoLevel(ScaleRule):
    """The base of the two-level rules.

    A block's range is the ranges of its sub-blocks, side by side. `scales` gives a step for each
    sub-block, and `choose` repeats it for each value.
    """

    def range_width(self, fmt: "Format") -> int:
        inner = inner_format(fmt)
        return sub_block_count(fmt) * inner.rule.range_width(inner)

    def ranges(self, blocks: Tensor, fmt: "Format") -> Tensor:
        inner = inner_format(fmt)
        sub_blocks = blocks.unflatten(-1, (sub_block_count(fmt), -1))
        return inner.rule.ranges(sub_blocks, inner).flatten(-2)

    def choose(
        self, blocks: Tensor, ranges: Tensor, fmt: "Format", tensor_amax: Tensor | None
    ) -> Scales:
        scales = self.scales(ranges, fmt)
        sub_block_size = inner_format(fmt).block[1]
        offset = scales.offset
        if offset is not None:
            offset = offset.repeat_interleave(sub_block_size, -1)
        step = scales.step.repeat_interleave(sub_block_size, -1)
        return scales._replace(step=step, offset=offset)

    @staticmethod
    def inner_scales(ranges: Tensor, fmt: "Format") -> Scales:
        """Return the scales that the sub-blocks would take alone, as [..., sub-blocks, 1]."""
        inner = inner_format(fmt)
        return inner.rule.scales(ranges.unflatten(-1, (sub_block_count(fmt), -1)), inner)


class SuperBlock(TwoLevel):
    """The rule of K-quants: each step, and any offset, is a small integer times an fp16 factor.

    The steps' factor is the `stored` scale. The `second_level` holds the steps' integers, followed
    by the factor and the integers of the offsets if there are any.
    """

    is_float = True

    def scales(self, ranges: Tensor, fmt: "Format", tensor_amax: Tensor | None = None) -> Scales:
        inner = self.inner_scales(ranges, fmt)
        element = self.subscale_element(fmt)
        factor, subscales = _as_multiples(inner.step[..., 0], element)
        if inner.offset is None:
            return Scales(factor, factor * subscales, second_level=(subscales,))
        offset_factor, suboffsets = _as_multiples(inner.offset[..., 0], element)
        return Scales(
            stored=factor,
            step=factor * subscales,
            second_level=(subscales, offset_factor, suboffsets),
            offset=offset_factor * suboffsets,
        )

    @staticmethod
    def subscale_element(fmt: "Format") -> Element:
        """Return the integer type in which a sub-block's step and offset are stored."""
        inner = inner_format(fmt)
        if inner.rule.measure(inner) is Measure.SIGNED:
            return integer(fmt.scale_bits)
        return unsigned(fmt.scale_bits)

    def bits(self, fmt: "Format") -> int:
        step_bits = 16 + sub_block_count(fmt) * fmt.scale_bits
        if inner_format(fmt).rule.has_offset:
            return 2 * step_bits
        return step_bits

    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        element = self.subscale_element(fmt)
        subscales, *offset_parts = scales.second_level
        parts = {
            "scales": scales.stored.flatten().half(),
            "subscales": pack_bits(to_codes(subscales, element), element.bits),
        }
        if offset_parts:
            offset_factor, suboffsets = offset_parts
            parts["offsets"] = offset_factor.flatten().half()
            parts["suboffsets"] = pack_bits(to_codes(suboffsets, element), element.bits)
        return parts

    def streams(self, parts: Parts, fmt: "Format") -> Scaling:
        table = code_values(self.subscale_element(fmt), parts["scales"].device)
        count = sub_block_count(fmt)
        factors = (Stream(parts["scales"]), Stream(parts["subscales"], table, count))
        if "offsets" not in parts:
            return Scaling(factors)
        offsets = (Stream(parts["offsets"]), Stream(parts["suboffsets"], table, count))
        return Scaling(factors, offsets=offsets)


class SharedExponent(TwoLevel):
    """The steps are powers of two, stored as the block's largest and how far each lies below it.

    The differences between the exponents are the `second_level` of the scales.
    """

    def scales(self, ranges: Tensor, fmt: "Format", tensor_amax: Tensor | None = None) -> Scales:
        steps = self.inner_scales(ranges, fmt).step[..., 0]
        exponents = (steps.view(torch.int32) >> 23) - 127
        largest = exponents.amax(-1, keepdim=True)
        differences = (largest - exponents).clamp(max=(1 << fmt.scale_bits) - 1)
        return Scales(
            stored=power_of_two(largest),
            step=power_of_two(largest - differences),
            second_level=(differences,),
        )

    def bits(self, fmt: "Format") -> int:
        return self._outer_format(fmt).scale_bits + sub_block_count(fmt) * fmt.scale_bits

    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        (differences,) = scales.second_level
        parts = PowerOfTwo().store(scales, self._outer_format(fmt))
        parts["subscales"] = pack_bits(differences, fmt.scale_bits)
        return parts

    def streams(self, parts: Parts, fmt: "Format") -> Scaling:
        table = constant(tuple(0.5**n for n in range(1 << fmt.scale_bits)), parts["scales"].device)
        (largest,) = PowerOfTwo().streams(parts, self._outer_format(fmt)).factors
        return Scaling((largest, Stream(parts["subscales"], table, sub_block_count(fmt))))

    @staticmethod
    def _outer_format(fmt: "Format") -> "Format":
        """Return the format under which `PowerOfTwo` stores each block's largest step.

        That takes 8 bits at most, since fp32 has no more exponents.
        """
        inner = inner_format(fmt)
        lowest = exponent_constants(inner).lowest
        return replace(inner, scale_bits=min(inner.scale_bits, 8), lowest_exponent=lowest)


class Precomputed(Unscaled):
    """The rule that a kernel is told for a two-level format.

    The kernel's blocks are the sub-blocks, and what it is given as their ranges are their steps.
    """

    kernel = 7

    def multiplies(self, fmt: "Format") -> bool:
        return False


class PrecomputedWithOffset(Precomputed):
    """A `Precomputed` rule in which each sub-block's range is the pair (step, offset)."""

    has_offset = True

    def measure(self, fmt: "Format") -> Measure:
        return Measure.BOTH_ENDS


def inner_format(fmt: "Format") -> "Format":
    """Return the format of the sub-blocks of a two-level format."""
    assert fmt.inner is not None
    return fmt.inner


def sub_block_count(fmt: "Format") -> int:
    """Return how many sub-blocks make up a block of a two-level format."""
    return fmt.block[1] // inner_format(fmt).block[1]


def _as_multiples(values: Tensor, element: Element) -> tuple[Tensor, Tensor]:
    """Approximate `values` as an fp16 factor times integers of `element`, and return both.

    The factor puts the extreme value on the level that is farthest from zero.
    """
    farthest_level = element.lowest
    if farthest_level == 0:  # the integers are unsigned
        farthest_level = element.highest
    factor = round_to(divide(signed_extreme(values), farthest_level), FP16)
    return factor, round_to(torch.where(factor == 0, 0.0, values / factor), element)
