"""The scale rules."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qat.qtypes.codes import Scaling, Stream, code_values, index_in, pack_bits, padded, to_codes
from qat.qtypes.elements import BF16, E2M1, E6M2, FP16, constant, levels, power_of_two, round_to
from qat.qtypes.scales import FP32_MAX, Measure, ScaleRule, Scales, divide
from qat.qtypes.sums import folded_sum, mean_magnitude

if TYPE_CHECKING:
    from qat.qtypes.table import Format

SCALE_TYPES = {"fp32": None, "bf16": BF16, "fp16": FP16}
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Parts = Mapping[str, Tensor]


class Unscaled(ScaleRule):
    kernel = 0

    def scales(self, ranges: Tensor, fmt: "Format", whole: Tensor | None = None) -> Scales:
        return Scales(ranges.new_ones(()), ranges.new_ones(()))

    def multiplies(self, fmt: "Format") -> bool:
        return True

    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        return {}

    def streams(self, parts: Parts, fmt: "Format") -> Scaling:
        return Scaling((Stream(constant((1.0,), parts["codes"].device), per_block=0),))


class _Coded(ScaleRule):
    """The scale is stored as its place in a table."""

    @abstractmethod
    def table(self, fmt: "Format") -> Tensor: ...

    def code_bits(self, fmt: "Format") -> int:
        return fmt.scale_bits

    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        table = self.table(fmt).to(scales.stored.device)
        return {"scales": pack_bits(index_in(scales.stored, table), self.code_bits(fmt))}

    def streams(self, parts: Parts, fmt: "Format") -> Scaling:
        return Scaling((Stream(parts["scales"], _scale_table(self, fmt, parts["scales"].device)),))


class PowerOfTwo(_Coded):
    """A power of two from the largest magnitude (OCP Microscaling)."""

    kernel, takes_tiles = 1, True

    def scales(self, ranges: Tensor, fmt: "Format", whole: Tensor | None = None) -> Scales:
        assert fmt.element is not None
        carry, offset, lowest, highest = exponent_constants(fmt)
        if fmt.exponent_rule == "rceil":
            ranges = divide(ranges, fmt.element.highest)
        bits = ranges.contiguous().view(torch.int32)
        biased = torch.where(bits <= 1 << 22, 0, (bits + carry) >> 23)
        step = power_of_two((biased - 127 - offset).clamp(lowest, highest))
        return Scales(step, step)

    def multiplies(self, fmt: "Format") -> bool:
        return True

    def table(self, fmt: "Format") -> Tensor:
        lowest, highest = exponent_constants(fmt)[2:]
        return torch.tensor([2.0**e for e in range(lowest, highest + 1)], dtype=torch.float32)

    def search_factors(self, fmt: "Format") -> list[float]:
        return [1, 2, 0.5]


class Nvfp4(_Coded):
    """A minifloat such as E4M3, under an optional tensor scale."""

    kernel, takes_tiles = 2, True

    def scales(self, ranges: Tensor, fmt: "Format", whole: Tensor | None = None) -> Scales:
        gain = ranges.new_ones(()) if whole is None else self.gain(whole, fmt)
        stored = round_to(gain * divide(ranges, fmt.divisor), fmt.scale_element)
        return Scales(stored, stored / gain, second_level=() if whole is None else (gain,))

    @staticmethod
    def gain(whole: Tensor, fmt: "Format") -> Tensor:
        """A reciprocal and a product, since compressed-tensors rounds it that way."""
        gain = whole.reciprocal() * fmt.tensor_top
        return torch.where(gain.isfinite(), gain, 1.0)

    def choose(self, blocks: Tensor, ranges: Tensor, fmt: "Format", whole: Tensor | None) -> Scales:
        six = self.scales(ranges, fmt, whole)
        if not fmt.four_over_six:
            return six
        four = self.scales(ranges, replace(fmt, divisor=4), whole)

        # Relative to a power of two near the block's range, so that no square overflows.
        unit = power_of_two((127 - (ranges.abs().view(torch.int32) >> 23)).clamp(min=-126))

        def error(scales: Scales) -> Tensor:
            values = self.decode(self.encode(blocks, scales, fmt), scales)
            return folded_sum(((values - blocks) * unit).square())

        better = error(four) < error(six)
        return six._replace(
            stored=four.stored.where(better, six.stored), step=four.step.where(better, six.step)
        )

    def table(self, fmt: "Format") -> Tensor:
        return levels(fmt.scale_element)

    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        return super().store(scales, fmt) | dict(zip(["gain"], scales.second_level, strict=False))

    def streams(self, parts: Parts, fmt: "Format") -> Scaling:
        (scales,) = super().streams(parts, fmt).factors
        assert scales.table is not None
        return Scaling(
            (scales._replace(table=scales.table / parts["gain"]) if "gain" in parts else scales,)
        )

    def search_factors(self, fmt: "Format") -> list[float]:
        if fmt.element != E2M1:
            return super().search_factors(fmt)
        # Mapping the largest value to 4 or 5 often fits better than to 6.
        return [2 ** (n / 9) for n in (0, -2, -1, 1, 2, 3, 4, 5, 6)]

    def latent(self, rounded: Tensor, nearby: Tensor, fmt: "Format") -> Tensor:
        return rounded if fmt.four_over_six else nearby


class HiFloat(_Coded):
    """E6M2, with a doubling bit for each run of 8 and of 4."""

    kernel, has_doublings = 3, True
    _SEVENTH = 0.142578125  # bf16(1/7)

    def scales(self, ranges: Tensor, fmt: "Format", whole: Tensor | None = None) -> Scales:
        step = round_to(round_to(ranges * self._SEVENTH, BF16).clamp(min=2.0**E6M2.emin), E6M2)
        return Scales(step, step, round_to(step.reciprocal(), BF16))

    def choose(self, blocks: Tensor, ranges: Tensor, fmt: "Format", whole: Tensor | None) -> Scales:
        scales = self.scales(ranges, fmt)
        assert scales.inverse is not None
        fours = blocks.abs().unflatten(-1, (16, 4)).amax(-1) * scales.inverse
        by_eight = fours.unflatten(-1, (8, 2)).amax(-1) >= 4
        by_four = fours >= torch.where(by_eight, 4.0, 2.0).repeat_interleave(2, -1)
        return self._doubled(scales, by_eight, by_four)

    def multiplies(self, fmt: "Format") -> bool:
        return not fmt.stochastic

    def table(self, fmt: "Format") -> Tensor:
        return levels(E6M2)[4:]  # it has no zero and no subnormals

    def code_bits(self, fmt: "Format") -> int:
        return 8

    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        by_eight, by_four = (pack_bits(flags, 1) for flags in scales.second_level)
        return super().store(scales, fmt) | {"by_eight": by_eight, "by_four": by_four}

    def streams(self, parts: Parts, fmt: "Format") -> Scaling:
        doubling = constant((1.0, 2.0), parts["scales"].device)
        flags = Stream(parts["by_eight"], doubling, 8), Stream(parts["by_four"], doubling, 16)
        return Scaling((*super().streams(parts, fmt).factors, *flags))

    def search_factors(self, fmt: "Format") -> list[float]:
        return [2 ** (n / 5) for n in (0, -2, -1, 1, 2, 3)]

    def latent(self, rounded: Tensor, nearby: Tensor, fmt: "Format") -> Tensor:
        return rounded * (1 + 2**-7)  # the values that set the doublings stay on their thresholds

    @staticmethod
    def _doubled(scales: Scales, by_eight: Tensor, by_four: Tensor) -> Scales:
        """A step for each value."""
        by_run = (1 + by_eight.float()).repeat_interleave(2, -1) * (1 + by_four.float())
        factor = by_run[..., None].expand(*by_run.shape, 4).flatten(-2)
        inverse = None if scales.inverse is None else scales.inverse / factor
        return Scales(scales.stored, scales.step * factor, inverse, None, (by_eight, by_four))


class _Float(ScaleRule):
    """The scale is stored in its `scale_type`."""

    is_float = True

    def bits(self, fmt: "Format") -> int:
        return 8 * _DTYPES[fmt.scale_type].itemsize

    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        return {"scales": scales.stored.flatten().to(_DTYPES[fmt.scale_type])}

    def streams(self, parts: Parts, fmt: "Format") -> Scaling:
        return Scaling((Stream(parts["scales"], per_block=int(not fmt.elementwise)),))


class Ggml(_Float):
    """llama.cpp: codes from the exact scale, values from its fp16 rounding. With a negative
    divisor, the scale takes the sign of the block's extreme."""

    kernel = 4

    def measure(self, fmt: "Format") -> Measure:
        return Measure.SIGNED if fmt.divisor < 0 else Measure.LARGEST

    def ranges(self, blocks: Tensor, fmt: "Format") -> Tensor:
        if fmt.divisor > 0:
            return super().ranges(blocks, fmt)
        return blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) + 0.0

    def scales(self, ranges: Tensor, fmt: "Format", whole: Tensor | None = None) -> Scales:
        exact = divide(ranges, fmt.divisor).clamp(FP16.lowest, FP16.highest)
        step = round_to(exact, FP16)
        return Scales(step, step, exact.reciprocal())

    def multiplies(self, fmt: "Format") -> bool:
        return not fmt.stochastic

    def search_factors(self, fmt: "Format") -> list[float]:
        """With a signed scale, the extreme may go to either end of the levels."""
        assert fmt.element is not None
        factors, turned = super().search_factors(fmt), fmt.divisor / fmt.element.highest
        return factors + [turned * factor for factor in factors[1::2] if fmt.divisor < 0]


class AbsMax(_Float):
    """The largest magnitude over the format's divisor."""

    kernel, is_free = 5, True

    def scales(self, ranges: Tensor, fmt: "Format", whole: Tensor | None = None) -> Scales:
        step = divide(ranges.sum(-1, keepdim=True).clamp(max=FP32_MAX), fmt.divisor)
        if scale_type := SCALE_TYPES[fmt.scale_type]:
            step = round_to(step, scale_type)
        return Scales(step, step)

    def search_factors(self, fmt: "Format") -> list[float]:
        """A narrow integer has a level more below zero. A negative scale gives it to the other
        side, where the block's largest value may lie."""
        assert fmt.element is not None
        factors, element = super().search_factors(fmt), fmt.element
        lopsided = element.bits <= 4 and element.lowest == -element.highest - 1
        signed = lopsided and self.measure(fmt) is Measure.LARGEST
        return factors + [-factor for factor in factors if signed]


class MinMax(AbsMax):
    """A range that includes 0, with an integer zero point."""

    def measure(self, fmt: "Format") -> Measure:
        return Measure.BOTH_ENDS

    def ranges(self, blocks: Tensor, fmt: "Format") -> Tensor:
        return torch.stack((blocks.amax(-1), -blocks.amin(-1)), -1).clamp(min=0).abs()

    def scales(self, ranges: Tensor, fmt: "Format", whole: Tensor | None = None) -> Scales:
        assert fmt.element is not None
        step = super().scales(ranges, fmt).step
        zero = torch.where(step == 0, 0.0, fmt.element.lowest + ranges[..., 1:] / step)
        return Scales(step, step, zero=round_to(zero, fmt.element))

    def bits(self, fmt: "Format") -> int:
        assert fmt.element is not None
        return super().bits(fmt) + fmt.element.bits

    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        assert fmt.element is not None and scales.zero is not None
        zeros = pack_bits(to_codes(scales.zero, fmt.element), fmt.element.bits)
        return super().store(scales, fmt) | {"zeros": zeros}

    def streams(self, parts: Parts, fmt: "Format") -> Scaling:
        assert fmt.element is not None
        table = code_values(fmt.element, parts["zeros"].device)
        zero = Stream(parts["zeros"], table, int(not fmt.elementwise))
        return super().streams(parts, fmt)._replace(zero=zero)


class Affine(_Float):
    """A range that includes 0, whose lower end is subtracted after scaling, as in Q4_1."""

    kernel, has_offset = 6, True
    measure, ranges = MinMax.measure, MinMax.ranges

    def scales(self, ranges: Tensor, fmt: "Format", whole: Tensor | None = None) -> Scales:
        step, offset = AbsMax().scales(ranges, fmt).step, ranges[..., 1:]
        if scale_type := SCALE_TYPES[fmt.scale_type]:
            offset = round_to(offset, scale_type)
        return Scales(step, step, offset=offset)

    def bits(self, fmt: "Format") -> int:
        return 2 * super().bits(fmt)

    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        assert scales.offset is not None
        offsets = scales.offset.flatten().to(_DTYPES[fmt.scale_type])
        return super().store(scales, fmt) | {"offsets": offsets}

    def streams(self, parts: Parts, fmt: "Format") -> Scaling:
        return super().streams(parts, fmt)._replace(offsets=(Stream(parts["offsets"]),))


class AbsMean(AbsMax):
    """The mean magnitude, as in BitNet."""

    def measure(self, fmt: "Format") -> Measure:
        return Measure.MEAN

    def ranges(self, blocks: Tensor, fmt: "Format") -> Tensor:
        return mean_magnitude(blocks)


def exponent_constants(fmt: "Format") -> tuple[int, int, int, int]:
    """For a power of two: what to add to the bits of an fp32 range so that its exponent is rounded
    by the rule; the element's `emax`, unless the range was divided; and the lowest and
    highest exponent."""
    assert fmt.element is not None
    carry = {
        "floor": 0,
        "ceil": 0x7FFFFF,
        "rceil": 0x7FFFFF,
        "even": 1 << (22 - fmt.element.mantissa),
        "nearest": 0x800000 - 0x3504F4,  # the first mantissa above sqrt(2)
    }[fmt.exponent_rule]
    offset = 0 if fmt.exponent_rule == "rceil" else math.floor(math.log2(fmt.element.highest))
    reach = (1 << (fmt.scale_bits - 1)) - 1
    lowest = -reach if fmt.lowest_exponent is None else fmt.lowest_exponent
    return carry, offset, max(lowest, -127), min(lowest + 2 * reach, 127)


@cache
def _scale_table(rule: _Coded, fmt: "Format", device: torch.device) -> Tensor:
    return padded(rule.table(fmt), rule.code_bits(fmt)).to(device)
