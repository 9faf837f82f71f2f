"""Scale rules: from a block's values to its range, and from a range to a scale.

A *range* is what a rule reads off the values: the largest magnitude for most formats, the signed
extreme for `q4_0`, the mean magnitude for `ternary`, and the pair (max, -min) for `uintN`. Frozen
and learned scales are kept as ranges, so they pass through the same rule and are representable.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from qat.qtypes.elements import BF16, E4M3, E6M2, FP16, Element, power_of_two, round_to
from qat.qtypes.table import SCALE_TYPES, Format, Rule

FP32_MAX = torch.finfo(torch.float32).max
HIFX_SEVENTH = 0.142578125  # bf16(1/7)


class Scales(NamedTuple):
    """value = (element - zero) * step."""

    stored: Tensor  # what a file holds; differs from `step` only under NVFP4's tensor scale
    step: Tensor
    inverse: Tensor | None = None  # formats that encode with x * inverse, not x / step
    zero: Tensor | None = None


def ranges_of(blocks: Tensor, fmt: Format) -> Tensor:
    """The range of each block (the last axis) of finite fp32 values."""
    if fmt.rule is Rule.MINMAX:
        return torch.stack((blocks.amax(-1), -blocks.amin(-1)), -1).clamp(min=0).abs()
    if fmt.rule is Rule.MEAN:
        # A sum in fp64 cannot overflow, and its order does not show in fp32.
        total = blocks.abs().sum(-1, keepdim=True, dtype=torch.float64)
        return divide(total, blocks.shape[-1]).float()
    if fmt.divisor < 0:
        return blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) + 0.0
    return blocks.abs().amax(-1, keepdim=True)


def scales_of(ranges: Tensor, fmt: Format, tensor_range: Tensor | None = None) -> Scales:
    """The scales that `fmt` gives to blocks of these ranges."""
    assert fmt.element is not None
    if fmt.rule is Rule.NONE:
        return Scales(ranges.new_ones(()), ranges.new_ones(()))
    if fmt.rule is Rule.POW2:
        step = power_of_two(_shared_exponent(ranges, fmt, fmt.element))
        return Scales(step, step)
    if fmt.rule is Rule.NVFP4:
        gain = tensor_gain(tensor_range, fmt) if tensor_range is not None else ranges.new_ones(())
        stored = round_to(gain * divide(ranges, fmt.divisor), E4M3)
        return Scales(stored, stored / gain)
    if fmt.rule is Rule.HIFX:
        step = round_to(round_to(ranges * HIFX_SEVENTH, BF16).clamp(min=2.0**E6M2.emin), E6M2)
        return Scales(step, step, round_to(step.reciprocal(), BF16))
    if fmt.rule is Rule.GGML:
        exact = divide(ranges, fmt.divisor).clamp(FP16.lowest, FP16.highest)
        step = round_to(exact, FP16)
        return Scales(step, step, exact.reciprocal())

    width = ranges.sum(-1, keepdim=True).clamp(max=FP32_MAX)
    step = divide(width, fmt.divisor)
    if scale_type := SCALE_TYPES[fmt.scale_type]:
        step = round_to(step, scale_type)
    if fmt.rule is not Rule.MINMAX:
        return Scales(step, step)
    zero = torch.where(step == 0, 0.0, fmt.element.lowest + ranges[..., 1:] / step)
    return Scales(step, step, zero=round_to(zero, fmt.element))


def tensor_gain(tensor_range: Tensor, fmt: Format) -> Tensor:
    """NVFP4's G. A reciprocal and a product, since compressed-tensors rounds it that way."""
    gain = tensor_range.reciprocal() * fmt.tensor_top
    return torch.where(gain.isfinite(), gain, 1.0)


def exponent_carry(fmt: Format, element: Element) -> int:
    """What to add to the bits of an fp32 range so that its exponent is rounded by the rule."""
    return {
        "floor": 0,
        "ceil": 0x7FFFFF,
        "rceil": 0x7FFFFF,
        "even": 1 << (22 - element.mantissa),
        "nearest": 0x800000 - 0x3504F4,  # the first mantissa above sqrt(2)
    }[fmt.exponent_rule]


def exponent_offset(fmt: Format, element: Element) -> int:
    """The element's `emax`, unless the rule has divided by the largest value already."""
    return 0 if fmt.exponent_rule == "rceil" else math.floor(math.log2(element.highest))


def exponent_limit(fmt: Format) -> int:
    return (1 << (fmt.scale_bits - 1)) - 1


def _shared_exponent(ranges: Tensor, fmt: Format, element: Element) -> Tensor:
    if fmt.exponent_rule == "rceil":
        ranges = divide(ranges, element.highest)
    bits = ranges.contiguous().view(torch.int32)
    biased = torch.where(bits <= 1 << 22, 0, (bits + exponent_carry(fmt, element)) >> 23)
    limit = exponent_limit(fmt)
    return (biased - 127 - exponent_offset(fmt, element)).clamp(-limit, limit)


def divide(x: Tensor, divisor: float) -> Tensor:
    """A true division: CUDA would multiply by the reciprocal of a Python number."""
    return x / x.new_full((), divisor)
