"""The general Triton quantizer, which repeats rules.py operation for operation, for any format.

A program holds N blocks as an [N, S] tile, where S is the block size padded to a power of two.
RULE is a `ScaleRule.kernel`, MEASURE a `Measure` and GRID a `Grid`; `triton_launch.py` derives
these and the other constants from the format. A `magnitude` is the int32 bits of |x|, which are
ordered as the magnitudes themselves are.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from qat.qtypes.kernels.triton_numbers import (
    INFINITY,
    bits_of,
    divide,
    divide_or_zero,
    float_of,
    folded_sum,
    level_index,
    load_float,
    mean_magnitude,
    no_negative_zero,
    power_of_two,
    reciprocal,
    rotate,
    round_to,
    store_float,
    to_bf16,
    uniform,
)
from qat.qtypes.kernels.triton_scales import (
    float_step,
    global_scale_of,
    minifloat_scales,
    shared_exponent,
    to_scale_type,
)


@triton.jit
def _run_amax(magnitude, N: tl.constexpr, S: tl.constexpr, RUN: tl.constexpr):
    """Return, for each value, the largest magnitude in its run of RUN values."""
    largest = tl.max(tl.reshape(magnitude, (N, S // RUN, RUN)), 2, keep_dims=True)
    return tl.reshape(tl.broadcast_to(largest, (N, S // RUN, RUN)), (N, S))


@triton.jit
def _e2m1_error(x, step, block_range, N: tl.constexpr, S: tl.constexpr):
    """Return each block's squared error in E2M1 under `step`, as `Nvfp4.choose` measures it."""
    normalizer = power_of_two(tl.maximum(127 - ((bits_of(block_range) & 0x7FFFFFFF) >> 23), -126))
    residual = (
        round_to(divide_or_zero(x, step), x, 1, 0, -6.0, 6.0, 0, False) * step - x
    ) * normalizer
    return folded_sum(residual * residual, N, S)


@triton.jit
def quantize_kernel(
    source, target, tensor_amax, block_ranges, seed, levels, importance, factors, multipliers,
    blocks, rows, cols,
    N: tl.constexpr, S: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
    SIGNS: tl.constexpr, AMAX_ONLY: tl.constexpr, TRIALS: tl.constexpr, DTYPE_MAX: tl.constexpr,
    RULE: tl.constexpr, MEASURE: tl.constexpr, SPARE: tl.constexpr, HAS_OFFSET: tl.constexpr,
    MULTIPLIES: tl.constexpr, ELEMENTWISE: tl.constexpr, DIVISOR: tl.constexpr,
    SCALE_TYPE: tl.constexpr, TENSOR_TOP: tl.constexpr, FOUR_OVER_SIX: tl.constexpr,
    SCALE_MANTISSA: tl.constexpr, SCALE_EMIN: tl.constexpr, SCALE_MAX: tl.constexpr,
    RCEIL: tl.constexpr, CARRY: tl.constexpr, EXP_OFFSET: tl.constexpr, EXP_MIN: tl.constexpr,
    EXP_MAX: tl.constexpr, GRID: tl.constexpr, SIGN_BIT: tl.constexpr, MANTISSA: tl.constexpr,
    EMIN: tl.constexpr, LOWEST: tl.constexpr, HIGHEST: tl.constexpr, LEVELS: tl.constexpr,
    BITS: tl.constexpr,
):  # fmt: skip
    """Do one of three jobs on `source`, and write the result to `target`.

    By default, the result is the quantized values. With AMAX_ONLY, it is the largest finite
    magnitude. With `factors`, it is the best of those TRIALS factors for each block. The grid's
    second axis runs over a stack of matrices.
    """
    # Find each value's position in memory. `lane` counts the tile's blocks, `k` the values of a
    # block, and `band` the rows of blocks. `is_block` and `inside` mask the padding.
    program, matrix = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    lane, k = tl.arange(0, N)[:, None], tl.arange(0, S)[None, :]
    rows, cols = tl.cast(rows, tl.int64), tl.cast(cols, tl.int64)
    down, across = tl.cdiv(rows, BLOCK_ROWS), tl.cdiv(cols, BLOCK_COLS)
    if BLOCK_COLS == 1:  # neighbouring lanes are neighbouring columns
        programs_per_band = tl.cdiv(cols, N)
        band, col = program // programs_per_band, program % programs_per_band * N + lane
        block, is_block = band * cols + col, col < cols
        row = band % down * BLOCK_ROWS + k
    else:
        block = program * N + lane
        band, is_block = block // across, block < blocks
        if BLOCK_ROWS == 1:
            row, col = band % down, block % across * BLOCK_COLS + k
        else:
            row = band % down * BLOCK_ROWS + k // BLOCK_COLS
            col = block % across * BLOCK_COLS + k % BLOCK_COLS
    position = (band // down * rows + row) * cols + col + matrix * rows * cols
    inside = is_block & (k < BLOCK_ROWS * BLOCK_COLS) & (row < rows) & (col < cols)
    block += matrix * blocks

    # Load the tile, scale or rotate it if asked, and mark each NaN and infinity as `broken`.
    x = load_float(source + position, inside)
    if multipliers is not None:
        x *= tl.load(multipliers + block, is_block, other=0.0)
    if SIGNS != 0:
        x = rotate(x, N, S, SIGNS)
    magnitude = bits_of(x) & 0x7FFFFFFF
    broken = magnitude >= INFINITY
    magnitude = tl.where(broken, 0, magnitude)
    if AMAX_ONLY:
        tl.atomic_max(target + matrix, tl.max(magnitude))
        return

    # Load or measure each block's range. It is `upper`, or the pair (upper, lower) = (max, -min).
    x = tl.where(broken, 0.0, x)
    upper = tl.zeros((N, 1), tl.float32)
    lower, one = upper, upper + 1.0
    range_width: tl.constexpr = 2 if MEASURE == 2 else 1
    if ELEMENTWISE:
        if tensor_amax is not None:
            upper += tl.load(tensor_amax + matrix * range_width)
            if MEASURE == 2:
                lower += tl.load(tensor_amax + matrix * range_width + 1)
    else:
        broken = tl.max(broken.to(tl.int32), 1, keep_dims=True) != 0
        if block_ranges is not None:
            upper = tl.load(block_ranges + block * range_width, is_block, other=0.0)
            if MEASURE == 2:
                lower = tl.load(block_ranges + block * range_width + 1, is_block, other=0.0)
            range_bits = tl.maximum(bits_of(upper) & 0x7FFFFFFF, bits_of(lower) & 0x7FFFFFFF)
            broken = broken | (range_bits >= INFINITY)
        elif MEASURE == 1:  # SIGNED: the first value of the largest magnitude
            first = tl.min(
                tl.where(magnitude == tl.max(magnitude, 1, keep_dims=True), k, S), 1, keep_dims=True
            )
            upper = no_negative_zero(
                float_of(tl.sum(tl.where(k == first, bits_of(x), 0), 1, keep_dims=True))
            )
        elif MEASURE == 2:  # BOTH_ENDS
            upper = float_of(tl.max(tl.where(x > 0, magnitude, 0), 1, keep_dims=True))
            lower = float_of(tl.max(tl.where(x < 0, magnitude, 0), 1, keep_dims=True))
        elif MEASURE == 3:  # MEAN
            upper = mean_magnitude(magnitude, BLOCK_ROWS * BLOCK_COLS, SPARE)
        else:  # LARGEST
            upper = float_of(tl.max(magnitude, 1, keep_dims=True))

    # Quantize the tile once, or once for each factor of a search.
    best, least_error = one, float_of(tl.full((N, 1), INFINITY, tl.int32))
    if factors is not None:
        weights = tl.load(importance + position, inside, other=0.0)
    for trial in range(TRIALS):
        block_range, below_zero = upper, lower
        if factors is not None:
            factor = tl.load(factors + trial)
            block_range, below_zero = upper * factor, lower * factor

        # Turn the ranges into scales. RULE 0, `Unscaled`, keeps these ones.
        step, inverse = one, one
        if RULE == 1:  # PowerOfTwo
            exponent = shared_exponent(
                block_range, RCEIL, HIGHEST, CARRY, EXP_OFFSET, EXP_MIN, EXP_MAX
            )
            step, inverse = power_of_two(exponent), power_of_two(-exponent)
        elif RULE == 2:  # Nvfp4
            global_scale = one
            if tensor_amax is not None:
                global_scale = global_scale_of(one * tl.load(tensor_amax + matrix), TENSOR_TOP)
            _, step = minifloat_scales(
                block_range, global_scale, DIVISOR, SCALE_MANTISSA, SCALE_EMIN, SCALE_MAX
            )
            if FOUR_OVER_SIX:
                _, step_to_four = minifloat_scales(
                    block_range, global_scale, 4.0, SCALE_MANTISSA, SCALE_EMIN, SCALE_MAX
                )
                step = tl.where(
                    _e2m1_error(x, step_to_four, block_range, N, S)
                    < _e2m1_error(x, step, block_range, N, S),
                    step_to_four,
                    step,
                )
        elif RULE == 3:  # HiFloat: the numbers are bf16(1/7), 2**-48 and the fields of E6M2
            step = tl.maximum(to_bf16(block_range * 0.142578125), 3.552713678800501e-15)
            step = round_to(step, step, 2, -48, -49152.0, 49152.0, 0, False)
            inverse = to_bf16(reciprocal(step))
            by_eight = (float_of(_run_amax(magnitude, N, S, 8)) * inverse >= 4.0).to(tl.int32)
            by_four = float_of(_run_amax(magnitude, N, S, 4)) * inverse >= power_of_two(
                by_eight + 1
            )
            doublings = by_eight + by_four.to(tl.int32)
            step, inverse = step * power_of_two(doublings), inverse * power_of_two(-doublings)
        elif RULE == 4:  # Ggml
            exact = tl.minimum(tl.maximum(divide(block_range, DIVISOR), -65504.0), 65504.0)
            step = to_scale_type(exact, 2)
            inverse = divide_or_zero(tl.where(step == 0, 0.0, one), tl.where(step == 0, 1.0, exact))
        elif RULE == 7:  # Precomputed
            step = block_range
        elif RULE != 0:  # AbsMax, MinMax, AbsMean and Affine
            step = float_step(block_range + below_zero, DIVISOR, SCALE_TYPE)
            if HAS_OFFSET:
                below_zero = to_scale_type(below_zero, SCALE_TYPE)

        # Scale the values and round them to elements, as `ScaleRule.encode` does.
        if MULTIPLIES:
            scaled = tl.where(step == 0, 0.0, x * inverse) if RULE == 4 else x * inverse
        else:
            scaled = divide_or_zero(x + below_zero if HAS_OFFSET else x, step)
        if MEASURE == 2 and not HAS_OFFSET:  # MinMax has a zero point
            zero = tl.where(step == 0, 0.0, LOWEST + divide_or_zero(below_zero, step))
            zero = no_negative_zero(round_to(zero, zero, MANTISSA, EMIN, LOWEST, HIGHEST, 0, False))
            scaled = scaled + zero
        noise = scaled if seed is None else uniform(position, seed)  # unread without a seed
        clamped = tl.minimum(tl.maximum(scaled, LOWEST), HIGHEST)
        if GRID == 4:  # LISTED
            index = level_index(clamped, levels, LEVELS, BITS, seed is None)
            y = tl.load(levels + index)
            if seed is not None:
                above = tl.load(levels + index + 1)
                y = tl.where(tl.div_rn(clamped - y, above - y) > noise, above, y)
        elif GRID == 2 and seed is None:  # UP
            y = (clamped + (0.5 - LOWEST)).to(tl.int32).to(tl.float32) + LOWEST
        else:
            y = round_to(scaled, noise, MANTISSA, EMIN, LOWEST, HIGHEST, GRID, seed is not None)
            if not SIGN_BIT:
                y = no_negative_zero(y)

        # Dequantize, as `ScaleRule.decode` does.
        if HAS_OFFSET:
            y = y * step - below_zero
        elif MEASURE == 2:
            y = (y - zero) * step
        else:
            y = y * step

        if factors is None:
            store_float(target + position, y, broken, inside, DTYPE_MAX)
        else:
            residual = tl.minimum(tl.maximum(y, -DTYPE_MAX), DTYPE_MAX) - x
            error = folded_sum(tl.where(inside, residual * residual * weights, 0.0), N, S)
            best, least_error = (
                tl.where(error < least_error, factor, best),
                tl.where(error < least_error, error, least_error),
            )
    if factors is not None:
        tl.store(target + block, best, is_block)
