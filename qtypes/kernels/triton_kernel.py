"""The Triton quantizer: rules.py and noise.py, operation for operation.

A program holds N blocks of S values as an [N, S] tile. RULE is a `ScaleRule.kernel`, MEASURE a
`Measure` and GRID a `Grid`.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from qat.qtypes.kernels.triton_numbers import (
    FP32_MAX,
    INFINITY,
    bits_of,
    divide,
    float_of,
    folded_sum,
    load_float,
    mean_magnitude,
    no_negative_zero,
    place_among,
    power_of_two,
    reciprocal,
    round_to,
    store_float,
    to_bf16,
)


@triton.jit
def _uniform(position, seed):
    h = (position + tl.load(seed)).to(tl.uint32)
    h = (h ^ (h >> 16)) * 0x21F0AAAD
    h = (h ^ (h >> 15) ^ tl.load(seed + 1).to(tl.uint32)) * 0x735A2D97
    return ((h ^ (h >> 15)) >> 8).to(tl.float32) * 5.9604644775390625e-08


@triton.jit
def _butterfly(x, N: tl.constexpr, S: tl.constexpr, STRIDE: tl.constexpr):
    a, b = tl.split(tl.permute(tl.reshape(x, (N, S // (2 * STRIDE), 2, STRIDE)), (0, 1, 3, 2)))
    return tl.reshape(tl.permute(tl.join(a + b, a - b), (0, 1, 3, 2)), (N, S))


@triton.jit
def _run_maximum(size, N: tl.constexpr, S: tl.constexpr, RUN: tl.constexpr):
    """The largest of each run, at each of its places."""
    largest = tl.max(tl.reshape(size, (N, S // RUN, RUN)), 2, keep_dims=True)
    return tl.reshape(tl.broadcast_to(largest, (N, S // RUN, RUN)), (N, S))


@triton.jit
def _as_stored(x, SCALE_TYPE: tl.constexpr):
    if SCALE_TYPE == 1:
        x = to_bf16(x)
    elif SCALE_TYPE == 2:
        x = round_to(x, x, 10, -14, -65504.0, 65504.0, 0, False)
    return x


@triton.jit
def _over(x, step):
    return tl.where(
        step == 0, 0.0, tl.div_rn(x, tl.broadcast_to(tl.where(step == 0, 1.0, step), x.shape))
    )


@triton.jit
def _minifloat_step(
    main, gain, DIVISOR: tl.constexpr, MANTISSA: tl.constexpr, EMIN: tl.constexpr, TOP: tl.constexpr
):
    return tl.div_rn(
        round_to(gain * divide(main, DIVISOR), main, MANTISSA, EMIN, -TOP, TOP, 0, False), gain
    )


@triton.jit
def _e2m1_error(x, step, main, N: tl.constexpr, S: tl.constexpr):
    unit = power_of_two(tl.maximum(127 - ((bits_of(main) & 0x7FFFFFFF) >> 23), -126))
    miss = (round_to(_over(x, step), x, 1, 0, -6.0, 6.0, 0, False) * step - x) * unit
    return folded_sum(miss * miss, N, S)


@triton.jit
def quantize_kernel(
    source, target, whole_range, block_ranges, seed, levels, importance, factors,
    blocks, rows, cols,
    N: tl.constexpr, S: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
    SIGNS: tl.constexpr, LARGEST: tl.constexpr, TRIALS: tl.constexpr, TOP: tl.constexpr,
    RULE: tl.constexpr, MEASURE: tl.constexpr, SPARE: tl.constexpr, HAS_OFFSET: tl.constexpr,
    MULTIPLIES: tl.constexpr, ELEMENTWISE: tl.constexpr, DIVISOR: tl.constexpr,
    SCALE_TYPE: tl.constexpr, TENSOR_TOP: tl.constexpr, FOUR_OVER_SIX: tl.constexpr,
    SCALE_MANTISSA: tl.constexpr, SCALE_EMIN: tl.constexpr, SCALE_TOP: tl.constexpr,
    RCEIL: tl.constexpr, CARRY: tl.constexpr, OFFSET: tl.constexpr, LEAST: tl.constexpr,
    MOST: tl.constexpr, GRID: tl.constexpr, SIGN_BIT: tl.constexpr, MANTISSA: tl.constexpr,
    EMIN: tl.constexpr, LOWEST: tl.constexpr, HIGHEST: tl.constexpr, LEVELS: tl.constexpr,
    BITS: tl.constexpr,
):  # fmt: skip
    """`target` gets the quantized values; or with LARGEST the largest finite magnitude; or with
    `factors` the best of them for each block. The grid's second axis runs over a stack."""
    program, matrix = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    lane, k = tl.arange(0, N)[:, None], tl.arange(0, S)[None, :]
    rows, cols = tl.cast(rows, tl.int64), tl.cast(cols, tl.int64)
    down, across = tl.cdiv(rows, BLOCK_ROWS), tl.cdiv(cols, BLOCK_COLS)
    if BLOCK_COLS == 1:  # neighbouring lanes are neighbouring columns
        panels = tl.cdiv(cols, N)
        band, col = program // panels, program % panels * N + lane
        block, real = band * cols + col, col < cols
        row = band % down * BLOCK_ROWS + k
    else:
        block = program * N + lane
        band, real = block // across, block < blocks
        if BLOCK_ROWS == 1:
            row, col = band % down, block % across * BLOCK_COLS + k
        else:
            row = band % down * BLOCK_ROWS + k // BLOCK_COLS
            col = block % across * BLOCK_COLS + k % BLOCK_COLS
    position = (band // down * rows + row) * cols + col + matrix * rows * cols
    inside = real & (k < BLOCK_ROWS * BLOCK_COLS) & (row < rows) & (col < cols)
    block += matrix * blocks

    x = load_float(source + position, inside)
    if SIGNS != 0:
        x = x * tl.where((tl.full((1, S), SIGNS, tl.int32) >> (k % 16)) & 1 != 0, -0.25, 0.25)
        x = _butterfly(_butterfly(_butterfly(_butterfly(x, N, S, 1), N, S, 2), N, S, 4), N, S, 8)
    size = bits_of(x) & 0x7FFFFFFF
    broken = size >= INFINITY
    size = tl.where(broken, 0, size)
    if LARGEST:
        tl.atomic_max(target + matrix, tl.max(size))
        return

    x = tl.where(broken, 0.0, x)
    upper = tl.zeros((N, 1), tl.float32)
    lower, one = upper, upper + 1.0
    width: tl.constexpr = 2 if MEASURE == 2 else 1
    if ELEMENTWISE:
        if whole_range is not None:
            upper += tl.load(whole_range + matrix * width)
            if MEASURE == 2:
                lower += tl.load(whole_range + matrix * width + 1)
    else:
        broken = tl.max(broken.to(tl.int32), 1, keep_dims=True) != 0
        if block_ranges is not None:
            upper = tl.load(block_ranges + block * width, real, other=0.0)
            if MEASURE == 2:
                lower = tl.load(block_ranges + block * width + 1, real, other=0.0)
            given = tl.maximum(bits_of(upper) & 0x7FFFFFFF, bits_of(lower) & 0x7FFFFFFF)
            broken = broken | (given >= INFINITY)
        elif MEASURE == 1:  # the first value of the largest magnitude
            first = tl.min(
                tl.where(size == tl.max(size, 1, keep_dims=True), k, S), 1, keep_dims=True
            )
            upper = no_negative_zero(
                float_of(tl.sum(tl.where(k == first, bits_of(x), 0), 1, keep_dims=True))
            )
        elif MEASURE == 2:
            upper = float_of(tl.max(tl.where(x > 0, size, 0), 1, keep_dims=True))
            lower = float_of(tl.max(tl.where(x < 0, size, 0), 1, keep_dims=True))
        elif MEASURE == 3:
            upper = mean_magnitude(size, BLOCK_ROWS * BLOCK_COLS, SPARE)
        else:
            upper = float_of(tl.max(size, 1, keep_dims=True))

    best, least = one, float_of(tl.full((N, 1), INFINITY, tl.int32))
    if factors is not None:
        weights = tl.load(importance + position, inside, other=0.0)
    for trial in range(TRIALS):
        main, negative = upper, lower
        if factors is not None:
            factor = tl.load(factors + trial)
            main, negative = upper * factor, lower * factor
        step, inverse = one, one
        if RULE == 1:
            bits = bits_of(divide(main, HIGHEST) if RCEIL else main)
            biased = tl.where(bits <= 1 << 22, 0, (bits + CARRY) >> 23)
            exponent = tl.minimum(tl.maximum(biased - 127 - OFFSET, LEAST), MOST)
            step, inverse = power_of_two(exponent), power_of_two(-exponent)
        elif RULE == 2:
            gain = one
            if whole_range is not None:
                gain = reciprocal(one * tl.load(whole_range + matrix)) * TENSOR_TOP
                gain = tl.where(bits_of(gain) & 0x7FFFFFFF < INFINITY, gain, 1.0)
            step = _minifloat_step(main, gain, DIVISOR, SCALE_MANTISSA, SCALE_EMIN, SCALE_TOP)
            if FOUR_OVER_SIX:
                four = _minifloat_step(main, gain, 4.0, SCALE_MANTISSA, SCALE_EMIN, SCALE_TOP)
                step = tl.where(
                    _e2m1_error(x, four, main, N, S) < _e2m1_error(x, step, main, N, S), four, step
                )
        elif RULE == 3:
            step = tl.maximum(to_bf16(main * 0.142578125), 3.552713678800501e-15)
            step = round_to(step, step, 2, -48, -49152.0, 49152.0, 0, False)
            inverse = to_bf16(reciprocal(step))
            by_eight = (float_of(_run_maximum(size, N, S, 8)) * inverse >= 4.0).to(tl.int32)
            by_four = float_of(_run_maximum(size, N, S, 4)) * inverse >= power_of_two(by_eight + 1)
            doublings = by_eight + by_four.to(tl.int32)
            step, inverse = step * power_of_two(doublings), inverse * power_of_two(-doublings)
        elif RULE == 4:
            exact = tl.minimum(tl.maximum(divide(main, DIVISOR), -65504.0), 65504.0)
            step = _as_stored(exact, 2)
            inverse = _over(tl.where(step == 0, 0.0, one), tl.where(step == 0, 1.0, exact))
        elif RULE == 7:
            step = main
        elif RULE != 0:
            step = _as_stored(divide(tl.minimum(main + negative, FP32_MAX), DIVISOR), SCALE_TYPE)
            if HAS_OFFSET:
                negative = _as_stored(negative, SCALE_TYPE)

        if MULTIPLIES:
            scaled = tl.where(step == 0, 0.0, x * inverse) if RULE == 4 else x * inverse
        else:
            scaled = _over(x + negative if HAS_OFFSET else x, step)
        if MEASURE == 2 and not HAS_OFFSET:
            zero = tl.where(step == 0, 0.0, LOWEST + _over(negative, step))
            zero = no_negative_zero(round_to(zero, zero, MANTISSA, EMIN, LOWEST, HIGHEST, 0, False))
            scaled = scaled + zero
        noise = scaled if seed is None else _uniform(position, seed)
        clamped = tl.minimum(tl.maximum(scaled, LOWEST), HIGHEST)
        if GRID == 4:
            index = place_among(clamped, levels, LEVELS, BITS, seed is None)
            y = tl.load(levels + index)
            if seed is not None:
                above = tl.load(levels + index + 1)
                y = tl.where(tl.div_rn(clamped - y, above - y) > noise, above, y)
        elif GRID == 2 and seed is None:
            y = (clamped + (0.5 - LOWEST)).to(tl.int32).to(tl.float32) + LOWEST
        else:
            y = round_to(scaled, noise, MANTISSA, EMIN, LOWEST, HIGHEST, GRID, seed is not None)
            if not SIGN_BIT:
                y = no_negative_zero(y)
        if HAS_OFFSET:
            y = y * step - negative
        elif MEASURE == 2:
            y = (y - zero) * step
        else:
            y = y * step

        if factors is None:
            store_float(target + position, y, broken, inside, TOP)
        else:
            miss = tl.minimum(tl.maximum(y, -TOP), TOP) - x
            cost = folded_sum(tl.where(inside, miss * miss * weights, 0.0), N, S)
            best, least = tl.where(cost < least, factor, best), tl.where(cost < least, cost, least)
    if factors is not None:
        tl.store(target + block, best, real)
