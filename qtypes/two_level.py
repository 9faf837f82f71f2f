"""Rules that round the scales of a few small blocks, which `Format.inner` describes, together.

They work on few numbers, so every backend runs this code, and hands its kernel the result.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qat.qtypes.codes import Scaling, Stream, code_values, pack_bits, to_codes
from qat.qtypes.elements import FP16, Element, constant, integer, power_of_two, round_to, unsigned
from qat.qtypes.rules import Parts, PowerOfTwo, Unscaled, exponent_constants
from qat.qtypes.scales import Measure, ScaleRule, Scales, divide

if TYPE_CHECKING:
    from qat.qtypes.table import Format


class Given(Unscaled):
    """What a kernel is told of a two-level format: each small block's range is its step."""

    kernel = 7

    def multiplies(self, fmt: "Format") -> bool:
        return False


class GivenWithOffset(Given):
    has_offset = True

    def measure(self, fmt: "Format") -> Measure:
        return Measure.BOTH_ENDS


class TwoLevel(ScaleRule):
    """A block's range is those of its small blocks, side by side. `scales` gives a step for each
    of them, and `choose` one for each value."""

    def range_width(self, fmt: "Format") -> int:
        inner = inner_of(fmt)
        return count_of(fmt) * inner.rule.range_width(inner)

    def ranges(self, blocks: Tensor, fmt: "Format") -> Tensor:
        inner = inner_of(fmt)
        return inner.rule.ranges(blocks.unflatten(-1, (count_of(fmt), -1)), inner).flatten(-2)

    def choose(self, blocks: Tensor, ranges: Tensor, fmt: "Format", whole: Tensor | None) -> Scales:
        scales, size = self.scales(ranges, fmt), inner_of(fmt).block[1]
        offset = None if scales.offset is None else scales.offset.repeat_interleave(size, -1)
        return scales._replace(step=scales.step.repeat_interleave(size, -1), offset=offset)

    @staticmethod
    def wanted(ranges: Tensor, fmt: "Format") -> Scales:
        """What the small blocks would take alone, as [..., small blocks, 1]."""
        inner = inner_of(fmt)
        return inner.rule.scales(ranges.unflatten(-1, (count_of(fmt), -1)), inner)


class SuperBlock(TwoLevel):
    """llama.cpp's K-quants: steps, and any offsets, are small integers times an fp16 factor."""

    is_float = True

    def scales(self, ranges: Tensor, fmt: "Format", whole: Tensor | None = None) -> Scales:
        wanted, element = self.wanted(ranges, fmt), self.element(fmt)
        factor, steps = _multiples(wanted.step[..., 0], element)
        if wanted.offset is None:
            return Scales(factor, factor * steps, second_level=(steps,))
        other, offsets = _multiples(wanted.offset[..., 0], element)
        return Scales(factor, factor * steps, None, None, (steps, other, offsets), other * offsets)

    @staticmethod
    def element(fmt: "Format") -> Element:
        inner = inner_of(fmt)
        signed = inner.rule.measure(inner) is Measure.SIGNED
        return integer(fmt.scale_bits) if signed else unsigned(fmt.scale_bits)

    def bits(self, fmt: "Format") -> int:
        return (16 + count_of(fmt) * fmt.scale_bits) * (1 + inner_of(fmt).rule.has_offset)

    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        element, values = self.element(fmt), (scales.stored, *scales.second_level)
        return {
            name: pack_bits(to_codes(part, element), element.bits)
            if name.startswith("sub")
            else part.flatten().half()
            for name, part in zip(
                ("scales", "subscales", "offsets", "suboffsets"), values, strict=False
            )
        }

    def streams(self, parts: Parts, fmt: "Format") -> Scaling:
        table = code_values(self.element(fmt), parts["scales"].device)
        factors, *offsets = (
            (Stream(parts[name]), Stream(parts[f"sub{name}"], table, count_of(fmt)))
            for name in ("scales", "offsets")
            if name in parts
        )
        return Scaling(factors, None, offsets[0] if offsets else ())


class SharedExponent(TwoLevel):
    """Powers of two, stored as the largest and how far each lies below it."""

    def scales(self, ranges: Tensor, fmt: "Format", whole: Tensor | None = None) -> Scales:
        exponents = (self.wanted(ranges, fmt).step[..., 0].view(torch.int32) >> 23) - 127
        top = exponents.amax(-1, keepdim=True)
        drops = (top - exponents).clamp(max=(1 << fmt.scale_bits) - 1)
        return Scales(power_of_two(top), power_of_two(top - drops), second_level=(drops,))

    def bits(self, fmt: "Format") -> int:
        return self._largest(fmt).scale_bits + count_of(fmt) * fmt.scale_bits

    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        drops = pack_bits(scales.second_level[0], fmt.scale_bits)
        return PowerOfTwo().store(scales, self._largest(fmt)) | {"subscales": drops}

    def streams(self, parts: Parts, fmt: "Format") -> Scaling:
        table = constant(tuple(0.5**n for n in range(1 << fmt.scale_bits)), parts["scales"].device)
        (largest,) = PowerOfTwo().streams(parts, self._largest(fmt)).factors
        return Scaling((largest, Stream(parts["subscales"], table, count_of(fmt))))

    @staticmethod
    def _largest(fmt: "Format") -> "Format":
        """In 8 bits at most, since fp32 has no more exponents."""
        inner = inner_of(fmt)
        lowest = exponent_constants(inner)[2]
        return replace(inner, scale_bits=min(inner.scale_bits, 8), lowest_exponent=lowest)


def inner_of(fmt: "Format") -> "Format":
    assert fmt.inner is not None
    return fmt.inner


def count_of(fmt: "Format") -> int:
    return fmt.block[1] // inner_of(fmt).block[1]


def _multiples(values: Tensor, element: Element) -> tuple[Tensor, Tensor]:
    """An fp16 factor that puts the extreme at the far end of `element`, and the multiples."""
    extreme = values.gather(-1, values.abs().argmax(-1, keepdim=True))
    factor = round_to(divide(extreme, element.lowest or element.highest), FP16)
    return factor, round_to(torch.where(factor == 0, 0.0, values / factor), element)
