"""The Triton kernel: rules.py, elements.py and noise.py, operation for operation.

A program holds N blocks of S values as an [N, S] tile. All rounding is done on fp32 and integers,
so it needs no FP8 or FP4 hardware. RULE is a `ScaleRule.kernel`, and GRID a `Grid`.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

_INFINITY = tl.constexpr(0x7F800000)
_FP32_MAX = tl.constexpr(3.4028234663852886e38)
_BF16_MAX = tl.constexpr(3.3895313892515355e38)


@triton.jit
def _bits(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _divide(x, DIVISOR: tl.constexpr):
    return tl.div_rn(x, tl.full(x.shape, DIVISOR, tl.float32))


@triton.jit
def _reciprocal(x):
    return tl.div_rn(tl.full(x.shape, 1.0, tl.float32), x)


@triton.jit
def _power_of_two(exponent):
    return _float(tl.maximum((exponent + 127) << 23, 1 << 22))


@triton.jit
def _round(
    x, noise, MANTISSA: tl.constexpr, EMIN: tl.constexpr, LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr, GRID: tl.constexpr, STOCHASTIC: tl.constexpr,
):  # fmt: skip
    x = tl.minimum(tl.maximum(x, LOWEST), HIGHEST)
    size = _bits(x) & 0x7FFFFFFF
    exponent = tl.maximum((size >> 23) - 127, EMIN)
    mantissa = tl.full(x.shape, MANTISSA, tl.int32)
    if GRID == 3:
        far = tl.abs(exponent)
        mantissa = (far <= 3).to(tl.int32) + (far <= 7).to(tl.int32) + (far <= 15).to(tl.int32)
    steps = _float(size) * _power_of_two(1 - exponent) * _power_of_two(mantissa - 1)
    if GRID == 0 and not STOCHASTIC:
        steps = (steps + 8388608.0) - 8388608.0
    else:
        whole = steps.to(tl.int32).to(tl.float32)
        up = steps - whole > noise if STOCHASTIC else steps - whole >= 0.5
        steps = tl.where(up, whole + 1.0, whole)
    rounded = steps * _power_of_two(-mantissa) * _power_of_two(exponent)
    return _float(_bits(rounded) | (_bits(x) ^ size))


@triton.jit
def _to_bf16(x):
    return _round(x, x, 7, -126, -_BF16_MAX, _BF16_MAX, 0, False)


@triton.jit
def _no_negative_zero(x):
    return _float(tl.where(_bits(x) << 1 == 0, 0, _bits(x)))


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
def quantize_kernel(
    source, target, whole_range, block_ranges, seed, blocks, rows, cols,
    N: tl.constexpr, S: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
    SIGNS: tl.constexpr, MEASURE: tl.constexpr, TOP: tl.constexpr,
    RULE: tl.constexpr, HAS_ZERO: tl.constexpr, MULTIPLIES: tl.constexpr,
    ELEMENTWISE: tl.constexpr, DIVISOR: tl.constexpr,
    SCALE_TYPE: tl.constexpr, TENSOR_TOP: tl.constexpr, RCEIL: tl.constexpr, CARRY: tl.constexpr,
    OFFSET: tl.constexpr, LIMIT: tl.constexpr, GRID: tl.constexpr, SIGN_BIT: tl.constexpr,
    MANTISSA: tl.constexpr, EMIN: tl.constexpr, LOWEST: tl.constexpr, HIGHEST: tl.constexpr,
):  # fmt: skip
    """bf16 comes and goes as int16. With MEASURE, `target` gets the largest finite magnitude."""
    program, lane, k = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, N)[:, None],
        tl.arange(0, S)[None, :],
    )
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
    position = (band // down * rows + row) * cols + col
    inside = real & (k < BLOCK_ROWS * BLOCK_COLS) & (row < rows) & (col < cols)

    x = tl.load(source + position, inside, other=0)
    x = _float(x.to(tl.int32) << 16) if x.dtype == tl.int16 else x.to(tl.float32)
    if SIGNS != 0:
        x = x * tl.where((tl.full((1, S), SIGNS, tl.int32) >> (k % 16)) & 1 != 0, -0.25, 0.25)
        x = _butterfly(_butterfly(_butterfly(_butterfly(x, N, S, 1), N, S, 2), N, S, 4), N, S, 8)
    size = _bits(x) & 0x7FFFFFFF
    broken = size >= _INFINITY
    size = tl.where(broken, 0, size)
    if MEASURE:
        tl.atomic_max(target, tl.max(size))
    else:
        x = tl.where(broken, 0.0, x)
        main = tl.zeros((N, 1), tl.float32)
        negative = main
        width: tl.constexpr = 2 if HAS_ZERO else 1
        if ELEMENTWISE:
            if whole_range is not None:
                main += tl.load(whole_range)
                if HAS_ZERO:
                    negative += tl.load(whole_range + 1)
        else:
            broken = tl.max(broken.to(tl.int32), 1, keep_dims=True) != 0
            if block_ranges is not None:
                main = tl.load(block_ranges + block * width, real, other=0.0)
                if HAS_ZERO:
                    negative = tl.load(block_ranges + block * width + 1, real, other=0.0)
                given = tl.maximum(_bits(main) & 0x7FFFFFFF, _bits(negative) & 0x7FFFFFFF)
                broken = broken | (given >= _INFINITY)
            elif HAS_ZERO:
                main = _float(tl.max(tl.where(x > 0, size, 0), 1, keep_dims=True))
                negative = _float(tl.max(tl.where(x < 0, size, 0), 1, keep_dims=True))
            else:
                main = _float(tl.max(size, 1, keep_dims=True))

        step = tl.full((N, 1), 1.0, tl.float32)
        inverse = step
        if RULE == 1:
            bits = _bits(_divide(main, HIGHEST) if RCEIL else main)
            biased = tl.where(bits <= 1 << 22, 0, (bits + CARRY) >> 23)
            exponent = tl.minimum(tl.maximum(biased - 127 - OFFSET, -LIMIT), LIMIT)
            step, inverse = _power_of_two(exponent), _power_of_two(-exponent)
        elif RULE == 2:
            gain = step
            if whole_range is not None:
                gain = _reciprocal(step * tl.load(whole_range)) * TENSOR_TOP
                gain = tl.where(_bits(gain) & 0x7FFFFFFF < _INFINITY, gain, 1.0)
            step = _round(gain * _divide(main, DIVISOR), main, 3, -6, -448.0, 448.0, 0, False)
            step = tl.div_rn(step, gain)
        elif RULE == 3:
            step = tl.maximum(_to_bf16(main * 0.142578125), 3.552713678800501e-15)
            step = _round(step, step, 2, -48, -49152.0, 49152.0, 0, False)
            inverse = _to_bf16(_reciprocal(step))
            by_eight = (_float(_run_maximum(size, N, S, 8)) * inverse >= 4.0).to(tl.int32)
            by_four = _float(_run_maximum(size, N, S, 4)) * inverse >= _power_of_two(by_eight + 1)
            doublings = by_eight + by_four.to(tl.int32)
            step, inverse = step * _power_of_two(doublings), inverse * _power_of_two(-doublings)
        elif RULE != 0:
            step = _divide(tl.minimum(main + negative, _FP32_MAX), DIVISOR)
            if SCALE_TYPE == 1:
                step = _to_bf16(step)
            elif SCALE_TYPE == 2:
                step = _round(step, step, 10, -14, -65504.0, 65504.0, 0, False)

        stochastic: tl.constexpr = seed is not None
        if MULTIPLIES:
            scaled = x * inverse
        else:
            divisor = tl.broadcast_to(tl.where(step == 0, 1.0, step), (N, S))
            scaled = tl.where(step == 0, 0.0, tl.div_rn(x, divisor))
        if HAS_ZERO:
            zero = tl.where(
                step == 0, 0.0, LOWEST + tl.div_rn(negative, tl.where(step == 0, 1.0, step))
            )
            zero = _no_negative_zero(_round(zero, zero, MANTISSA, EMIN, LOWEST, HIGHEST, 0, False))
            scaled = scaled + zero
        noise = _uniform(position, seed) if stochastic else scaled
        y = _round(scaled, noise, MANTISSA, EMIN, LOWEST, HIGHEST, GRID, stochastic)
        if not SIGN_BIT:
            y = _no_negative_zero(y)
        if HAS_ZERO:
            y = y - zero
        y = tl.minimum(tl.maximum(y * step, -TOP), TOP)
        bits = tl.where(broken, 0x7FC00000, _bits(y))
        if target.dtype.element_ty == tl.int16:
            tl.store(
                target + position, ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16), inside
            )
        else:
            tl.store(target + position, _float(bits).to(target.dtype.element_ty), inside)
