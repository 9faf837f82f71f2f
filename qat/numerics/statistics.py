"""Rounds samples with the reference quantizer, and sums what the table's statistics are made of.

Samples of one format and shape, from any layers, go through together. That keeps the number of
kernel launches small. Zeros count nowhere, so padding and sparsity dilute no share.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from qat.numerics.sampling import Sample
from qat.qtypes import hadamard, reference
from qat.qtypes.blocks import Layout, layout_of
from qat.qtypes.elements import Element, constant, signed_levels

CODE_BINS = 32
SCALE_BINS = 256
"""There is a bin for each exponent of fp32, counted from `LOWEST_EXPONENT`."""
LOWEST_EXPONENT = -127
# A scale that maps the amax exactly to the last level may still miss it by a rounding error.
_CLIPPING_MARGIN = 1 + 2**-20


class Sums(NamedTuple):
    """Sums over values x whose rounding errors are e. Each field has a row for each sample."""

    peak: Tensor
    """The sample's amax, by which x and e are divided so that their squares fit fp32."""
    moments: Tensor
    """Σx², Σe², Σex and Σe, in units of `peak`."""
    counts: Tensor
    """How many values are not zero, how many of those round to zero, and how many clip."""
    codes: Tensor
    """How many values fall in each of `code_bins`."""
    scales: Tensor
    """How many values have a scale with each exponent."""


def sum_samples(samples: Sequence[Sample], dtype: torch.dtype, seed: Tensor) -> tuple[Sums, Tensor]:
    """Return the samples' sums, and a row of the elements that each sample was rounded to.

    Args:
        samples: They share their format, their shape and the kinds of ranges that they have.
        dtype: That of the product, in which the rounded values are held.
        seed: The seed of the noise, if the format rounds stochastically.
    """
    fmt = samples[0].qtype.format
    element = fmt.element
    assert element is not None
    tiles = reference.to_fp32(torch.cat([sample.tiles for sample in samples]))
    if samples[0].rotate:
        tiles = hadamard.rotate(tiles, -1)
    layout = layout_of(tiles.shape, fmt, -1)
    amax = _for_each_block([sample.amax for sample in samples], layout)
    block_ranges = _for_each_block([sample.block_ranges for sample in samples], layout)
    noise_seed = None
    if fmt.stochastic:
        noise_seed = seed
    encoded = reference.encode(tiles, fmt, -1, amax, block_ranges, noise_seed)

    # A block that holds a NaN or an infinity is left out. The operand's `largest` tells of it.
    rows = (len(samples), -1)
    x = layout.split(tiles).masked_fill(encoded.broken, 0)
    is_counted = x != 0
    rounded = reference.decode(encoded, fmt, dtype).float().where(is_counted, 0)
    elements = encoded.elements.where(is_counted, 0).reshape(rows)
    scales = _scale_histogram(encoded.scales.step, is_counted, len(samples))
    x = x.reshape(rows)
    rounded = rounded.reshape(rows)
    is_counted = is_counted.reshape(rows)

    magnitudes = x.abs()
    is_last_level = (elements == element.lowest) | (elements == element.highest)
    survives = rounded != 0
    clips = is_last_level & survives & (magnitudes > rounded.abs() * _clipping_margin(dtype))
    nonzero = is_counted.sum(1)
    counts = torch.stack((nonzero, nonzero - survives.sum(1), clips.sum(1)), 1)

    peak = magnitudes.amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    errors = (rounded - x) / peak
    x = x / peak
    terms = (x.square(), errors.square(), errors * x, errors)
    moments = torch.stack([term.sum(1) for term in terms], 1)

    bins = torch.bucketize(elements, constant(code_bins(element)[1:], x.device), right=True)
    codes = counts.new_zeros(len(samples), CODE_BINS).scatter_add_(1, bins, is_counted.long())
    return Sums(peak, moments, counts, codes, scales), elements


@cache
def code_bins(element: Element) -> tuple[float, ...]:
    """Return the lowest level of each bin. Neighbours share one if there are too many levels."""
    levels = signed_levels(element).tolist()
    return tuple(levels[:: math.ceil(len(levels) / CODE_BINS)])


def _clipping_margin(dtype: torch.dtype) -> float:
    """Return how far a value may lie past the last level, which is itself rounded to `dtype`."""
    return max(_CLIPPING_MARGIN, 1 + torch.finfo(dtype).eps / 2)


def _for_each_block(ranges: Sequence[Tensor | None], layout: Layout) -> Tensor | None:
    """Join the samples' ranges, and repeat each tile's for all of its blocks."""
    present = [tensor for tensor in ranges if tensor is not None]
    if not present:
        return None
    joined = torch.cat(present)
    blocks_in_a_tile = math.prod(layout.counts) // len(joined)
    return joined[:, None].expand(-1, blocks_in_a_tile, -1).reshape(*layout.counts, -1)


def _scale_histogram(step: Tensor, is_counted: Tensor, samples: int) -> Tensor:
    """Count the values under each exponent of their scale, which a block or a value may have."""
    step, _ = torch.broadcast_tensors(step, is_counted[..., :1])
    weights = is_counted.long().sum_to_size(step.shape).reshape(samples, -1)
    exponents = (step.contiguous().view(torch.int32) >> 23) & (SCALE_BINS - 1)
    bins = exponents.long().reshape(samples, -1)
    return weights.new_zeros(samples, SCALE_BINS).scatter_add_(1, bins, weights)
