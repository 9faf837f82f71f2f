"""The quantizer in plain torch: the specification of every kernel, and their fallback.

`scales.py` explains the words *range* and `tensor_amax`.
"""

import math
from collections.abc import Callable
from functools import reduce, wraps
from typing import NamedTuple

import torch
from torch import Tensor

from qat.qtypes import hadamard, hardware, noise
from qat.qtypes.blocks import Adaptation, Layout, layout_of
from qat.qtypes.codes import Scaling, Stream, pack_bits, to_codes
from qat.qtypes.elements import Element
from qat.qtypes.scales import FP32_MAX, Scales
from qat.qtypes.sums import folded_sum
from qat.qtypes.table import Format


class Encoded(NamedTuple):
    """Quantized blocks, before codes are assigned. The last axis runs over a block."""

    elements: Tensor
    scales: Scales
    broken: Tensor  # true for the blocks that held a NaN or an infinity


def to_fp32(x: Tensor) -> Tensor:
    """Convert `x` to fp32, keeping finite fp64 values finite."""
    if x.dtype == torch.float64:
        x = torch.where(x.isfinite(), x.clamp(-FP32_MAX, FP32_MAX), x)
    return x.float()


def zero_non_finite(x: Tensor) -> Tensor:
    """Replace each NaN and infinity with 0."""
    return x.nan_to_num(0.0, 0.0, 0.0)


def tensor_range(x: Tensor, fmt: Format, dim: int = -1, rotate: bool = False) -> Tensor:
    """Return the range of all the finite values of `x`, after any rotation along `dim`."""
    if rotate:
        x = hadamard.rotate(x, dim)
    finite = zero_non_finite(to_fp32(x)).flatten()
    if finite.numel() == 0:
        finite = finite.new_zeros(1)
    return fmt.rule.ranges(finite, fmt)


def matrix_ranges(stack: Tensor, fmt: Format) -> Tensor:
    """Return the `tensor_range` of each matrix of a stack, one in each row."""
    return fmt.rule.ranges(zero_non_finite(to_fp32(stack)).flatten(1), fmt)


def encode(
    x: Tensor,
    fmt: Format,
    dim: int,
    tensor_amax: Tensor | None = None,
    block_ranges: Tensor | None = None,
    seed: Tensor | None = None,
) -> Encoded:
    """Split `x` into blocks along `dim`, choose their scales and round their elements.

    A format with a tensor scale needs `tensor_amax`. `block_ranges` replace the ranges that would
    be measured, and a `seed` makes the rounding stochastic.
    """
    layout = layout_of(x.shape, fmt, dim)
    blocks = layout.split(to_fp32(x))
    broken = ~blocks.isfinite().all(-1, keepdim=True)
    blocks = zero_non_finite(blocks)
    if fmt.span == "tensor":
        assert tensor_amax is not None
        ranges = tensor_amax
    elif block_ranges is not None:
        ranges = block_ranges.reshape(*layout.counts, -1)
        broken = broken | ~ranges.isfinite().all(-1, keepdim=True)
        ranges = zero_non_finite(ranges)
    else:
        ranges = fmt.rule.ranges(blocks, fmt)

    scales = fmt.rule.choose(blocks, ranges, fmt, tensor_amax)
    dither = None
    if seed is not None:
        dither = layout.split(noise.uniform(x.shape, seed))
    return Encoded(fmt.rule.encode(blocks, scales, fmt, dither), scales, broken)


def decode(encoded: Encoded, fmt: Format, dtype: torch.dtype) -> Tensor:
    """Return the blocks' values, saturated to `dtype`. A broken block is NaN throughout."""
    values = fmt.rule.decode(encoded.elements, encoded.scales)
    return _saturate(values.masked_fill_(encoded.broken, torch.nan), dtype)


def matrix_axis(stack_dim: int) -> int:
    """Return the axis of one matrix that is the axis `stack_dim` of a stack of matrices."""
    return stack_dim % 3 - 1


def accepts_stacks(quantize_one: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Let a backend's `quantize` take a stack of matrices with a row of `tensor_amax` for each."""

    @wraps(quantize_one)
    def quantize_stack(
        x: Tensor,
        fmt: Format,
        dim: int,
        tensor_amax: Tensor | None,
        block_ranges: Tensor | None,
        seed: Tensor | None,
        rotate: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        if tensor_amax is None or tensor_amax.ndim < 2:
            return quantize_one(x, fmt, dim, tensor_amax, block_ranges, seed, rotate, dtype)
        axis = matrix_axis(dim)
        quantized = []
        for index, matrix in enumerate(x):
            amax = tensor_amax[index]
            ranges = None
            if block_ranges is not None:
                ranges = block_ranges.reshape(len(x), -1)[index]
            matrix_seed = None
            if seed is not None:  # the noise follows a value's position in the stack
                matrix_seed = noise.advanced(seed, index * matrix.numel())
            quantized.append(
                quantize_one(matrix, fmt, axis, amax, ranges, matrix_seed, rotate, dtype)
            )
        return torch.stack(quantized)

    return quantize_stack


@accepts_stacks
def quantize(
    x: Tensor,
    fmt: Format,
    dim: int,
    tensor_amax: Tensor | None,
    block_ranges: Tensor | None,
    seed: Tensor | None,
    rotate: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Rotate `x` if asked, quantize it as `encode` does, and dequantize it to `dtype`."""
    if rotate:
        x = hadamard.rotate(x, dim)
    if fmt.element is None:
        return x.to(dtype, copy=True, memory_format=torch.contiguous_format)
    encoded = encode(x, fmt, dim, tensor_amax, block_ranges, seed)
    return layout_of(x.shape, fmt, dim).join(decode(encoded, fmt, dtype), x.shape)


def adapt(weight: Tensor, layout: Layout, adaptation: Adaptation, dtype: torch.dtype) -> Tensor:
    """Return the adapted weight, computed in fp32. `layout` has the blocks of the multipliers.

    `up @ down` is a matrix product, so its last bit may differ between backends. Within one
    backend, `quantize_adapted` rounds the very values that this function gives.
    """
    multipliers, up, down = adaptation
    adapted = weight
    if up is not None and down is not None:
        with torch.autocast(weight.device.type, enabled=False):
            adapted = torch.addmm(weight.float(), up, down)
    if multipliers is not None:
        adapted = layout.join(layout.split(adapted) * multipliers, weight.shape)
    return adapted.to(dtype)


def adapted_ranges(block_ranges: Tensor | None, adaptation: Adaptation) -> Tensor | None:
    """Return the ranges of an adapted weight's blocks, given those of the weight."""
    if block_ranges is None or adaptation.multipliers is None:
        return block_ranges
    return block_ranges * adaptation.multipliers


def quantize_adapted(
    weight: Tensor,
    fmt: Format,
    tensor_amax: Tensor | None,
    block_ranges: Tensor | None,
    adaptation: Adaptation,
    dtype: torch.dtype,
) -> Tensor:
    """Adapt a matrix and the ranges of its blocks, and quantize it to nearest along its rows."""
    adapted = adapt(weight, layout_of(weight.shape, fmt, -1), adaptation, torch.float32)
    block_ranges = adapted_ranges(block_ranges, adaptation)
    return quantize(adapted, fmt, -1, tensor_amax, block_ranges, None, False, dtype)


def adapted_gradients(
    grad: Tensor, weight: Tensor, layout: Layout, adaptation: Adaptation, dtype: torch.dtype | None
) -> tuple[Tensor | None, Tensor]:
    """Take the gradient of an adapted weight back through its multipliers.

    The order of each block's sum may differ between backends.

    Returns:
        The gradient of W + up @ down in `dtype`, or None without a `dtype`; and the gradient of
        the multipliers' logarithms.
    """
    multipliers = adaptation.multipliers
    assert multipliers is not None
    updated = adapt(weight, layout, adaptation._replace(multipliers=None), torch.float32)
    blocks = layout.split(grad)
    log_grad = (blocks * layout.split(updated)).sum(-1, keepdim=True) * multipliers
    if dtype is None:
        return None, log_grad
    return layout.join(blocks * multipliers, grad.shape).to(dtype), log_grad


def pack(
    x: Tensor,
    fmt: Format,
    dim: int,
    tensor_amax: Tensor | None,
    block_ranges: Tensor | None,
    seed: Tensor | None,
) -> dict[str, Tensor]:
    """Quantize `x` as `encode` does, and return the parts of a `PackedTensor`."""
    assert fmt.element is not None
    elements, scales = _with_nan(encode(x, fmt, dim, tensor_amax, block_ranges, seed), fmt)
    codes = to_codes(layout_of(x.shape, fmt, dim).join(elements, x.shape), fmt.element)
    return {"codes": pack_bits(codes, fmt.element.bits), **fmt.rule.store(scales, fmt)}


def encode_operand(
    x: Tensor,
    fmt: Format,
    dim: int,
    tensor_amax: Tensor | None,
    block_ranges: Tensor | None,
    seed: Tensor | None,
    rotate: bool,
    carrier: Element | None,
) -> hardware.Codes:
    """Quantize a matrix of whole blocks as `quantize` does, for a product that sums over `dim`.

    `dim` is 0 or 1. With a `carrier`, the block scales are folded into the elements.
    """
    assert fmt.element is not None
    if rotate:
        x = hadamard.rotate(x, dim)
    layout = layout_of(x.shape, fmt, dim)
    elements, scales = _with_nan(encode(x, fmt, dim, tensor_amax, block_ranges, seed), fmt)
    elements = layout.join(elements, x.shape).movedim(dim, 1)
    if fmt.span == "tensor":
        return hardware.Codes(hardware.to_bytes(elements, fmt.element), scales.step)

    def by_line(numbers: Tensor) -> Tensor:
        """Return a number of each block as [lines, blocks]. Each line of a tile repeats it."""
        shape = [len(elements) // fmt.block[0], -1]
        if dim == 0:
            shape.reverse()
        return numbers.reshape(shape).movedim(dim, 1).repeat_interleave(fmt.block[0], 0)

    if carrier is not None:
        is_zero = by_line((layout.split(x) == 0).all(-1))
        return hardware.fold(elements, by_line(scales.stored), is_zero, fmt, carrier)
    data = hardware.to_bytes(elements, fmt.element)
    if fmt.span == "row":
        return hardware.Codes(data, by_line(scales.stored))
    return hardware.Codes(data, hardware.swizzle(by_line(fmt.rule.store(scales, fmt)["scales"])))


def scale_sums(
    sums: Tensor, row_scales: Tensor, column_scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """Turn the int32 result of an int8 product into its values. Both scales are [lines, 1]."""
    return (sums * row_scales).mul_(column_scales.T).to(dtype)


def keep_mask(x: Tensor, drop: int) -> Tensor:
    """Return a mask that is False at the `drop` smallest magnitudes along the last axis.

    Among equal magnitudes, the first are dropped.
    """
    smallest = x.abs().argsort(dim=-1, stable=True)[..., :drop]
    return x.new_ones(x.shape, dtype=torch.bool).scatter_(-1, smallest, False)


def unpack(codes: Stream, scaling: Scaling, layout: Layout, dtype: torch.dtype) -> Tensor:
    """Return the values of a packed tensor, as [batch, rows, cols]."""

    def read_for_blocks(stream: Stream) -> Tensor:
        """Decode a stream of the scaling, in a shape that broadcasts over the blocks' values."""
        per_block = stream.per_block
        if per_block == 0:
            return stream.read(1)
        numbers = stream.read(math.prod(layout.counts) * per_block).view(*layout.counts, per_block)
        if per_block == 1:
            return numbers
        return numbers.repeat_interleave(layout.block_size // per_block, -1)

    values = layout.split(codes.read(math.prod(layout.shape)))
    if scaling.zero is not None:
        values = values - read_for_blocks(scaling.zero)
    values = values * reduce(torch.mul, map(read_for_blocks, scaling.factors))
    if scaling.offsets:
        values -= reduce(torch.mul, map(read_for_blocks, scaling.offsets))
    return layout.join(_saturate(values, dtype), layout.shape)


def best_factors(
    blocks: Tensor,
    importance: Tensor,
    fmt: Format,
    tensor_amax: Tensor | None,
    ranges: Tensor,
    factors: Tensor,
) -> Tensor:
    """Find, for each block, the factor on its range that gives the least weighted squared error.

    Args:
        blocks: [count, block size], finite.
        importance: The weight of each value's squared error, in the same shape.
        fmt: A format of one level that rounds to nearest.
        tensor_amax: The range behind the tensor scale, if the format has one.
        ranges: [count, range width], the blocks' measured ranges.
        factors: The candidates. Of two that are equally good, the earlier wins.

    Returns:
        The best factors, as [count, 1].
    """
    best = factors[:1].expand(len(blocks), 1)
    least_error = torch.full_like(best, torch.inf)
    for factor in factors:
        scales = fmt.rule.choose(blocks, ranges * factor, fmt, tensor_amax)
        values = fmt.rule.decode(fmt.rule.encode(blocks, scales, fmt), scales)
        error = folded_sum((_saturate(values, blocks.dtype) - blocks).square() * importance)
        is_better = error < least_error
        best = torch.where(is_better, factor, best)
        least_error = torch.where(is_better, error, least_error)
    return best


def round_panel(
    targets: Tensor,
    rounded: Tensor,
    feedback: Tensor,
    step: Tensor,
    zero: Tensor | None,
    levels: Tensor,
) -> None:
    """Run GPTQ's inner loop over a panel of the weight's columns, changing two arguments in place.

    The panel is transposed: index j selects one of the weight's columns. In turn, `rounded[j]`
    moves to the grid point (level - zero) * step that is nearest to `targets[j]`, and each later
    `targets[k]` makes up for `feedback[k, j]` of that move.

    All arguments but `levels` may have a first axis over a batch of weights.

    Args:
        targets: [columns, rows], the values to be rounded. Changed in place.
        rounded: [columns, rows], the values before this pass. Changed in place.
        feedback: [columns, columns]. Only the part below the diagonal counts.
        step: [columns, rows], each value's scale.
        zero: [columns, rows], each value's zero point, if the format has any.
        levels: The element's values, ascending.
    """
    midpoints = (levels[:-1] + levels[1:]) * 0.5
    for j in range(targets.shape[-2]):
        column = (..., slice(j, j + 1), slice(None))
        scaled = torch.where(step[column] == 0, 0.0, targets[column] / step[column])
        if zero is None:
            nearest = levels[torch.bucketize(scaled, midpoints)]
        else:
            nearest = levels[torch.bucketize(scaled + zero[column], midpoints)] - zero[column]
        nearest = nearest * step[column]
        targets[..., j + 1 :, :] += feedback[..., j + 1 :, j, None] * (rounded[column] - nearest)
        rounded[column] = nearest


def _with_nan(encoded: Encoded, fmt: Format) -> tuple[Tensor, Scales]:
    """Return the elements and the scales as they are stored.

    A broken block has a NaN scale, and elements of 0. Where blocks have no scales of their own,
    the element is NaN.
    """
    elements, scales, broken = encoded
    if fmt.elementwise:
        return elements.masked_fill_(broken, torch.nan), scales
    stored = scales.stored.masked_fill(broken, torch.nan)
    return elements.masked_fill_(broken, 0.0), scales._replace(stored=stored)


def _saturate(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Clamp fp32 `values` in place to the finite range of `dtype`, and convert them to it."""
    limit = min(torch.finfo(dtype).max, FP32_MAX)
    return values.clamp_(-limit, limit).to(dtype)
