"""The scale rules of one level. `ScaleRule` documents their methods.

The C++ and Triton kernels repeat each rule's arithmetic operation for operation, so a change to
even its order must be made in all three places.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from qat.qtypes.codes import (
    Scaling,
    Stream,
    code_values,
    index_in,
    pack_bits,
    pad_with_nan,
    to_codes,
)
from qat.qtypes.elements import BF16, E2M1, E6M2, FP16, constant, levels, power_of_two, round_to
from qat.qtypes.scales import FP32_MAX, Measure, ScaleRule, Scales, divide, signed_extreme
from qat.qtypes.sums import folded_sum, mean_magnitude

if TYPE_CHECKING:
    from qat.qtypes.table import Format

SCALE_TYPES = {"fp32": None, "bf16": BF16, "fp16": FP16}
"""The element to which each type of float scale is rounded. The kernels share the order."""
_SCALE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Parts = Mapping[str, Tensor]


class Unscaled(ScaleRule):
    """The rule of formats that have no scale: values are rounded to the elements as they are."""

    kernel = 0

    def scales(self, ranges: Tensor, fmt: "Format", tensor_amax: Tensor | None = None) -> Scales:
        return Scales(ranges.new_ones(()), ranges.new_ones(()))

    def multiplies(self, fmt: "Format") -> bool:
        return True

    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        return {}

    def streams(self, parts: Parts, fmt: "Format") -> Scaling:
        one = Stream(constant((1.0,), parts["codes"].device), per_block=0)
        return Scaling((one,))


class _CodedScale(ScaleRule):
    """A rule whose scale is stored as its index in a table."""

    @abstractmethod
    def table(self, fmt: "Format") -> Tensor:
        """Return every scale that can be stored, in ascending order."""

    def code_bits(self, fmt: "Format") -> int:
        """Return the width of an index into the table."""
        return fmt.scale_bits

    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        table = self.table(fmt).to(scales.stored.device)
        return {"scales": pack_bits(index_in(scales.stored, table), self.code_bits(fmt))}

    def streams(self, parts: Parts, fmt: "Format") -> Scaling:
        codes = parts["scales"]
        return Scaling((Stream(codes, _decoding_table(self, fmt, codes.device)),))


class PowerOfTwo(_CodedScale):
    """The scale is a power of two that follows the block's amax, as in OCP Microscaling."""

    kernel = 1
    takes_tiles = True

    def scales(self, ranges: Tensor, fmt: "Format", tensor_amax: Tensor | None = None) -> Scales:
        assert fmt.element is not None
        carry, offset, lowest, highest = exponent_constants(fmt)
        if fmt.exponent_rule == "rceil":
            ranges = divide(ranges, fmt.element.highest)
        bits = ranges.contiguous().view(torch.int32)
        # The bits 1 << 22 are those of 2**-127, the least scale. No rule rounds up from below it.
        biased_exponent = torch.where(bits <= 1 << 22, 0, (bits + carry) >> 23)
        step = power_of_two((biased_exponent - 127 - offset).clamp(lowest, highest))
        return Scales(step, step)

    def multiplies(self, fmt: "Format") -> bool:
        return True

    def table(self, fmt: "Format") -> Tensor:
        limits = exponent_constants(fmt)
        exponents = range(limits.lowest, limits.highest + 1)
        return torch.tensor([2.0**exponent for exponent in exponents], dtype=torch.float32)

    def search_factors(self, fmt: "Format") -> list[float]:
        return [1, 2, 0.5]


class Nvfp4(_CodedScale):
    """The scale is a minifloat such as E4M3, under an optional global scale for the tensor.

    The global scale is the `second_level` of the scales, and is stored under the name "gain".
    """

    kernel = 2
    takes_tiles = True

    def scales(self, ranges: Tensor, fmt: "Format", tensor_amax: Tensor | None = None) -> Scales:
        second_level: tuple[Tensor, ...] = ()
        if tensor_amax is None:
            global_scale = ranges.new_ones(())
        else:
            global_scale = self.gain(tensor_amax, fmt)
            second_level = (global_scale,)
        stored = round_to(global_scale * divide(ranges, fmt.divisor), fmt.scale_element)
        return Scales(stored, stored / global_scale, second_level=second_level)

    @staticmethod
    def gain(tensor_amax: Tensor, fmt: "Format") -> Tensor:
        """Return the global scale, which maps the tensor's amax to `fmt.tensor_top`."""
        # This is a reciprocal and a product because compressed-tensors rounds it that way.
        global_scale = tensor_amax.reciprocal() * fmt.tensor_top
        return torch.where(global_scale.isfinite(), global_scale, 1.0)

    def choose(
        self, blocks: Tensor, ranges: Tensor, fmt: "Format", tensor_amax: Tensor | None
    ) -> Scales:
        """Under `:4over6`, map each block's amax to 4 where that errs less than 6 does."""
        to_six = self.scales(ranges, fmt, tensor_amax)
        if not fmt.four_over_six:
            return to_six
        to_four = self.scales(ranges, replace(fmt, divisor=4), tensor_amax)

        # Errors are relative to a power of two near the block's range, so no square overflows.
        normalizer = power_of_two((127 - (ranges.abs().view(torch.int32) >> 23)).clamp(min=-126))

        def squared_error(scales: Scales) -> Tensor:
            values = self.decode(self.encode(blocks, scales, fmt), scales)
            return folded_sum(((values - blocks) * normalizer).square())

        four_is_better = squared_error(to_four) < squared_error(to_six)
        return to_six._replace(
            stored=torch.where(four_is_better, to_four.stored, to_six.stored),
            step=torch.where(four_is_better, to_four.step, to_six.step),
        )

    def table(self, fmt: "Format") -> Tensor:
        return levels(fmt.scale_element)

    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        parts = super().store(scales, fmt)
        if scales.second_level:
            parts["gain"] = scales.second_level[0]
        return parts

    def streams(self, parts: Parts, fmt: "Format") -> Scaling:
        scaling = super().streams(parts, fmt)
        if "gain" not in parts:
            return scaling
        (block_scales,) = scaling.factors
        assert block_scales.table is not None
        return Scaling((Stream(block_scales.data, block_scales.table / parts["gain"]),))

    def search_factors(self, fmt: "Format") -> list[float]:
        if fmt.element != E2M1:
            return super().search_factors(fmt)
        # Mapping the largest value to 4 or 5 often fits better than to 6.
        return [2 ** (n / 9) for n in (0, -2, -1, 1, 2, 3, 4, 5, 6)]

    def latent(self, rounded: Tensor, nearby: Tensor, fmt: "Format") -> Tensor:
        if fmt.four_over_six:  # other values could change the choice between 4 and 6
            return rounded
        return nearby


class HiFloat(_CodedScale):
    """The scale is an E6M2 for each 64 values, with a doubling bit for each run of 8 and of 4.

    The two arrays of doubling bits are the `second_level` of the scales.
    """

    kernel = 3
    has_doublings = True
    _SEVENTH = 0.142578125  # bf16(1/7)

    def scales(self, ranges: Tensor, fmt: "Format", tensor_amax: Tensor | None = None) -> Scales:
        in_bf16 = round_to(ranges * self._SEVENTH, BF16)
        step = round_to(in_bf16.clamp(min=2.0**E6M2.emin), E6M2)
        return Scales(step, step, inverse=round_to(step.reciprocal(), BF16))

    def choose(
        self, blocks: Tensor, ranges: Tensor, fmt: "Format", tensor_amax: Tensor | None
    ) -> Scales:
        """Set the doubling bits, and return a step for each value.

        A run of 8 doubles if its scaled amax reaches 4. A run of 4 doubles if its scaled amax
        still reaches 2 after that.
        """
        scales = self.scales(ranges, fmt)
        assert scales.inverse is not None
        amax_of_fours = blocks.abs().unflatten(-1, (16, 4)).amax(-1) * scales.inverse
        by_eight = amax_of_fours.unflatten(-1, (8, 2)).amax(-1) >= 4
        by_four = amax_of_fours >= torch.where(by_eight, 4.0, 2.0).repeat_interleave(2, -1)

        run_factors = (1 + by_eight.float()).repeat_interleave(2, -1) * (1 + by_four.float())
        factors = run_factors[..., None].expand(*run_factors.shape, 4).flatten(-2)
        return Scales(
            stored=scales.stored,
            step=scales.step * factors,
            inverse=scales.inverse / factors,
            second_level=(by_eight, by_four),
        )

    def multiplies(self, fmt: "Format") -> bool:
        return not fmt.stochastic

    def table(self, fmt: "Format") -> Tensor:
        return levels(E6M2)[4:]  # a stored scale is never zero or subnormal

    def code_bits(self, fmt: "Format") -> int:
        return 8  # `fmt.scale_bits` counts the doubling bits too

    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        by_eight, by_four = scales.second_level
        parts = super().store(scales, fmt)
        parts["by_eight"] = pack_bits(by_eight, 1)
        parts["by_four"] = pack_bits(by_four, 1)
        return parts

    def streams(self, parts: Parts, fmt: "Format") -> Scaling:
        (block_scales,) = super().streams(parts, fmt).factors
        doubling = constant((1.0, 2.0), parts["scales"].device)
        by_eight = Stream(parts["by_eight"], doubling, per_block=8)
        by_four = Stream(parts["by_four"], doubling, per_block=16)
        return Scaling((block_scales, by_eight, by_four))

    def search_factors(self, fmt: "Format") -> list[float]:
        return [2 ** (n / 5) for n in (0, -2, -1, 1, 2, 3)]

    def latent(self, rounded: Tensor, nearby: Tensor, fmt: "Format") -> Tensor:
        # The slight growth keeps the values that set a doubling bit at or above its threshold.
        return rounded * (1 + 2**-7)


class _FloatScale(ScaleRule):
    """A rule whose scale is stored as a float of the format's `scale_type`."""

    is_float = True

    def bits(self, fmt: "Format") -> int:
        return 8 * _SCALE_DTYPES[fmt.scale_type].itemsize

    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        return {"scales": scales.stored.flatten().to(_SCALE_DTYPES[fmt.scale_type])}

    def streams(self, parts: Parts, fmt: "Format") -> Scaling:
        per_block = 0 if fmt.elementwise else 1
        return Scaling((Stream(parts["scales"], per_block=per_block),))


class Ggml(_FloatScale):
    """llama.cpp's rule: the codes come from the exact scale, and the values from its fp16 rounding.

    With a negative divisor, the range is the block's extreme with its sign, so that the extreme
    lands on the lowest level.
    """

    kernel = 4

    def measure(self, fmt: "Format") -> Measure:
        if fmt.divisor < 0:
            return Measure.SIGNED
        return Measure.LARGEST

    def ranges(self, blocks: Tensor, fmt: "Format") -> Tensor:
        if fmt.divisor > 0:
            return super().ranges(blocks, fmt)
        return signed_extreme(blocks) + 0.0  # adding 0 turns -0 into +0

    def scales(self, ranges: Tensor, fmt: "Format", tensor_amax: Tensor | None = None) -> Scales:
        exact = divide(ranges, fmt.divisor).clamp(FP16.lowest, FP16.highest)
        step = round_to(exact, FP16)
        return Scales(step, step, inverse=exact.reciprocal())

    def multiplies(self, fmt: "Format") -> bool:
        return not fmt.stochastic

    def search_factors(self, fmt: "Format") -> list[float]:
        assert fmt.element is not None
        factors = super().search_factors(fmt)
        if fmt.divisor < 0:
            # With a signed scale, the extreme may go to the highest level just as well.
            to_highest = fmt.divisor / fmt.element.highest
            factors += [to_highest * factor for factor in factors[1::2]]
        return factors


class AbsMax(_FloatScale):
    """The scale is the block's amax over the format's divisor."""

    kernel = 5
    is_free = True

    def scales(self, ranges: Tensor, fmt: "Format", tensor_amax: Tensor | None = None) -> Scales:
        # Where a range is the pair (max, -min), the sum is the distance between the two ends.
        extent = ranges.sum(-1, keepdim=True).clamp(max=FP32_MAX)
        step = _round_to_scale_type(divide(extent, fmt.divisor), fmt)
        return Scales(step, step)

    def search_factors(self, fmt: "Format") -> list[float]:
        element = fmt.element
        assert element is not None
        factors = super().search_factors(fmt)
        # A narrow integer has one more level below zero than above. A negative scale gives that
        # level to the positive side, where the block's extreme may lie.
        is_lopsided = element.bits <= 4 and element.lowest == -element.highest - 1
        if is_lopsided and self.measure(fmt) is Measure.LARGEST and not fmt.positive_scales:
            factors += [-factor for factor in factors]
        return factors


class MinMax(AbsMax):
    """The levels span the block's minimum, its maximum and 0, with an integer zero point."""

    def measure(self, fmt: "Format") -> Measure:
        return Measure.BOTH_ENDS

    def ranges(self, blocks: Tensor, fmt: "Format") -> Tensor:
        return _both_ends(blocks)

    def scales(self, ranges: Tensor, fmt: "Format", tensor_amax: Tensor | None = None) -> Scales:
        assert fmt.element is not None
        step = super().scales(ranges, fmt).step
        zero = torch.where(step == 0, 0.0, fmt.element.lowest + ranges[..., 1:] / step)
        return Scales(step, step, zero=round_to(zero, fmt.element))

    def bits(self, fmt: "Format") -> int:
        assert fmt.element is not None
        return super().bits(fmt) + fmt.element.bits

    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        assert fmt.element is not None and scales.zero is not None
        parts = super().store(scales, fmt)
        parts["zeros"] = pack_bits(to_codes(scales.zero, fmt.element), fmt.element.bits)
        return parts

    def streams(self, parts: Parts, fmt: "Format") -> Scaling:
        assert fmt.element is not None
        (block_scales,) = super().streams(parts, fmt).factors
        table = code_values(fmt.element, parts["zeros"].device)
        zeros = Stream(parts["zeros"], table, block_scales.per_block)
        return Scaling((block_scales,), zero=zeros)


class Affine(_FloatScale):
    """The levels span the block's minimum, its maximum and 0, with a float offset, as in Q4_1."""

    kernel = 6
    has_offset = True

    def measure(self, fmt: "Format") -> Measure:
        return Measure.BOTH_ENDS

    def ranges(self, blocks: Tensor, fmt: "Format") -> Tensor:
        return _both_ends(blocks)

    def scales(self, ranges: Tensor, fmt: "Format", tensor_amax: Tensor | None = None) -> Scales:
        step = AbsMax().scales(ranges, fmt).step
        return Scales(step, step, offset=_round_to_scale_type(ranges[..., 1:], fmt))

    def bits(self, fmt: "Format") -> int:
        return 2 * super().bits(fmt)

    def store(self, scales: Scales, fmt: "Format") -> dict[str, Tensor]:
        assert scales.offset is not None
        parts = super().store(scales, fmt)
        parts["offsets"] = scales.offset.flatten().to(_SCALE_DTYPES[fmt.scale_type])
        return parts

    def streams(self, parts: Parts, fmt: "Format") -> Scaling:
        factors = super().streams(parts, fmt).factors
        return Scaling(factors, offsets=(Stream(parts["offsets"]),))


class GroupedAffine(Affine):
    """The same rule in MLX's formats, whose descriptors may choose the size of a group."""


class AbsMean(AbsMax):
    """The scale is the block's mean magnitude, as in BitNet."""

    def measure(self, fmt: "Format") -> Measure:
        return Measure.MEAN

    def ranges(self, blocks: Tensor, fmt: "Format") -> Tensor:
        return mean_magnitude(blocks)


class ExponentConstants(NamedTuple):
    """The numbers with which `PowerOfTwo` and the kernels turn an fp32 range into an exponent."""

    carry: int
    """Adding this to the range's bits rounds its exponent by the format's `exponent_rule`."""
    offset: int
    """This is subtracted from the exponent: the element's emax, or 0 if the range was divided."""
    lowest: int
    """The lowest exponent that can be stored."""
    highest: int
    """The highest exponent that can be stored."""


def exponent_constants(fmt: "Format") -> ExponentConstants:
    """Return the constants behind the power-of-two scales of `fmt`."""
    assert fmt.element is not None
    carries = {
        "floor": 0,
        "ceil": 0x7FFFFF,
        "rceil": 0x7FFFFF,
        "even": 1 << (22 - fmt.element.mantissa),
        "nearest": 0x800000 - 0x3504F4,  # the first mantissa above sqrt(2) carries
    }
    offset = 0
    if fmt.exponent_rule != "rceil":
        offset = math.floor(math.log2(fmt.element.highest))
    bias = (1 << (fmt.scale_bits - 1)) - 1
    lowest = fmt.lowest_exponent
    if lowest is None:
        lowest = -bias
    highest = lowest + 2 * bias
    return ExponentConstants(
        carries[fmt.exponent_rule], offset, max(lowest, -127), min(highest, 127)
    )


def _both_ends(blocks: Tensor) -> Tensor:
    """Return (max, -min) of each block, with each at least +0."""
    return torch.stack((blocks.amax(-1), -blocks.amin(-1)), -1).clamp(min=0).abs()


def _round_to_scale_type(x: Tensor, fmt: "Format") -> Tensor:
    element = SCALE_TYPES[fmt.scale_type]
    if element is None:
        return x
    return round_to(x, element)


@cache
def _decoding_table(rule: _CodedScale, fmt: "Format", device: torch.device) -> Tensor:
    """Return the scale that each code stands for, made once for each device."""
    return pad_with_nan(rule.table(fmt), rule.code_bits(fmt)).to(device)
