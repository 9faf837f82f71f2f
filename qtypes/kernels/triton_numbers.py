"""The arithmetic that the Triton kernels share, operation for operation as plain torch has it.

All rounding is done on fp32 and integers, so it needs no FP8 or FP4 hardware. In the interpreter,
bf16 comes and goes as int16. A `magnitude` is the int32 bits of |x|.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

INFINITY = tl.constexpr(0x7F800000)  # as fp32 bits; the magnitude of a NaN is larger still
FP32_MAX = tl.constexpr(3.4028234663852886e38)
_BF16_MAX = tl.constexpr(3.3895313892515355e38)


@triton.jit
def bits_of(x):
    """Reinterpret fp32 as int32."""
    return x.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits):
    """Reinterpret int32 as fp32."""
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def divide(x, DIVISOR: tl.constexpr):
    """Divide by a constant, correctly rounded. Triton's `/` is only approximate."""
    return tl.div_rn(x, tl.full(x.shape, DIVISOR, tl.float32))


@triton.jit
def reciprocal(x):
    """Return 1 / x, correctly rounded."""
    return tl.div_rn(tl.full(x.shape, 1.0, tl.float32), x)


@triton.jit
def power_of_two(exponent):
    """Compute `elements.power_of_two`."""
    return float_of(tl.maximum((exponent + 127) << 23, 1 << 22))


@triton.jit
def round_to(
    x, noise, MANTISSA: tl.constexpr, EMIN: tl.constexpr, LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr, GRID: tl.constexpr, STOCHASTIC: tl.constexpr,
):  # fmt: skip
    """Compute `elements.round_to` for the grids EVEN (0), AWAY (1) and TAPERED (3).

    `noise` is read only if STOCHASTIC is set, and then UP (2) is covered too.
    """
    x = tl.minimum(tl.maximum(x, LOWEST), HIGHEST)
    magnitude = bits_of(x) & 0x7FFFFFFF
    exponent = tl.maximum((magnitude >> 23) - 127, EMIN)
    mantissa = tl.full(x.shape, MANTISSA, tl.int32)
    if GRID == 3:
        distance = tl.abs(exponent)
        mantissa = (
            (distance <= 3).to(tl.int32)
            + (distance <= 7).to(tl.int32)
            + (distance <= 15).to(tl.int32)
        )
    steps = float_of(magnitude) * power_of_two(1 - exponent) * power_of_two(mantissa - 1)
    if GRID == 0 and not STOCHASTIC:
        steps = (steps + 8388608.0) - 8388608.0  # adding 2**23 rounds to the even integer
    else:
        floor = steps.to(tl.int32).to(tl.float32)
        goes_up = steps - floor > noise if STOCHASTIC else steps - floor >= 0.5
        steps = tl.where(goes_up, floor + 1.0, floor)
    rounded = steps * power_of_two(-mantissa) * power_of_two(exponent)
    return float_of(bits_of(rounded) | (bits_of(x) ^ magnitude))  # with the sign of x


@triton.jit
def nearest_even(x, MANTISSA: tl.constexpr, EMIN: tl.constexpr):
    """Round `x`, which is at least 0 and below 2**100, to a minifloat with no highest value.

    The sum with a large power of two has the minifloat's spacing, so fp32's own rounding serves.
    """
    binade = tl.maximum(float_of(bits_of(x) & INFINITY), 2.0**EMIN)
    factor = tl.full(x.shape, 2.0 ** (23 - MANTISSA), tl.float32)
    return tl.fma(binade, -factor, tl.fma(binade, factor, x))


@triton.jit
def with_sign_of(x, other):
    """Give `x`, which is at least +0, the sign of `other`."""
    return float_of(bits_of(x) | (bits_of(other) & -(2**31)))


@triton.jit
def _bf16_bits(bits):
    """Round the bits of fp32 so that the upper half is the nearest bf16, with ties to even."""
    return bits + 0x7FFF + ((bits >> 16) & 1)


@triton.jit
def to_bf16(x):
    """Round fp32 to the nearest bf16 value, saturating, and keep it in fp32."""
    return float_of(_bf16_bits(bits_of(tl.clamp(x, -_BF16_MAX, _BF16_MAX))) & -(2**16))


@triton.jit
def no_negative_zero(x):
    """Turn -0 into +0."""
    return float_of(tl.where(bits_of(x) << 1 == 0, 0, bits_of(x)))


@triton.jit
def load_float(pointer, mask):
    """Load values as fp32, with 0 outside `mask`. An int16 pointer stands for bf16."""
    x = tl.load(pointer, mask, other=0)
    if x.dtype == tl.int16 or x.dtype == tl.bfloat16:
        x = float_of(x.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    return x.to(tl.float32)


@triton.jit
def store_rounded(pointer, y, mask):
    """Store fp32 `y` in the pointer's type. An int16 pointer stands for bf16."""
    if pointer.dtype.element_ty == tl.int16:
        bits = tl.where(y == y, bits_of(y), 0x7FC00000)
        tl.store(pointer, (_bf16_bits(bits) >> 16).to(tl.int16), mask)
    else:
        tl.store(pointer, y.to(pointer.dtype.element_ty), mask)


@triton.jit
def store_float(pointer, y, broken, mask, DTYPE_MAX: tl.constexpr):
    """Store fp32 `y` in the pointer's type, saturated, and as NaN where `broken` is set."""
    bits = tl.where(broken, 0x7FC00000, bits_of(tl.minimum(tl.maximum(y, -DTYPE_MAX), DTYPE_MAX)))
    store_rounded(pointer, float_of(bits), mask)


@triton.jit
def level_index(x, levels, COUNT: tl.constexpr, STEPS: tl.constexpr, NEAREST: tl.constexpr):
    """Find `x` among COUNT ascending levels, by a binary search of STEPS steps.

    With NEAREST, the result is the index of the nearest level. Otherwise it is that of the last
    level that is not above `x`, but never the highest, so that a next level exists.
    """
    low = tl.zeros(x.shape, tl.int32)
    for step in tl.static_range(STEPS):
        middle = tl.minimum(low + (1 << (STEPS - 1 - step)), COUNT - (1 if NEAREST else 2))
        if NEAREST:
            low = tl.where(
                x > (tl.load(levels + middle - 1) + tl.load(levels + middle)) * 0.5, middle, low
            )
        else:
            low = tl.where(x >= tl.load(levels + middle), middle, low)
    return low


@triton.jit
def folded_sum(x, N: tl.constexpr, S: tl.constexpr):
    """Compute `sums.folded_sum` over each row of an [N, S] tile."""
    if S == 1:
        total = x
    else:
        a, b = tl.split(tl.permute(tl.reshape(x, (N, 2, S // 2)), (0, 2, 1)))
        total = folded_sum(a + b, N, S // 2)
    return total


@triton.jit
def mean_magnitude(magnitude, COUNT: tl.constexpr, SPARE: tl.constexpr):
    """Compute `sums.mean_magnitude` over each row of a tile, whose blocks hold COUNT values."""
    exponent = tl.maximum(magnitude >> 23, 1)
    largest_exponent = tl.max(exponent, 1, keep_dims=True)
    mantissa = (magnitude - ((exponent - 1) << 23)).to(tl.int64) << SPARE
    total = tl.sum(
        mantissa >> tl.minimum(largest_exponent - exponent, 63).to(tl.int64), 1, keep_dims=True
    )
    mean = (2 * (total // COUNT) + (total % COUNT != 0).to(tl.int64)).to(tl.float32)
    return (
        mean
        * power_of_two(largest_exponent * 0 - 24 - SPARE)
        * power_of_two(largest_exponent - 127)
    )


@triton.jit
def uniform(position, seed):
    """Return `noise.uniform` at these positions. The last factor is 2**-24."""
    state = (position + tl.load(seed)).to(tl.uint32)
    state = (state ^ (state >> 16)) * 0x21F0AAAD
    state = (state ^ (state >> 15) ^ tl.load(seed + 1).to(tl.uint32)) * 0x735A2D97
    return ((state ^ (state >> 15)) >> 8).to(tl.float32) * 5.9604644775390625e-08


@triton.jit
def _butterfly(x, N: tl.constexpr, S: tl.constexpr, STRIDE: tl.constexpr):
    """Apply one stage of `hadamard.rotate`, to the pairs of values that lie STRIDE apart."""
    a, b = tl.split(tl.permute(tl.reshape(x, (N, S // (2 * STRIDE), 2, STRIDE)), (0, 1, 3, 2)))
    return tl.reshape(tl.permute(tl.join(a + b, a - b), (0, 1, 3, 2)), (N, S))


@triton.jit
def divide_or_zero(x, step):
    """Return x / step, correctly rounded, or 0 where the step is 0."""
    return tl.where(
        step == 0, 0.0, tl.div_rn(x, tl.broadcast_to(tl.where(step == 0, 1.0, step), x.shape))
    )


@triton.jit
def rotate(x, N: tl.constexpr, S: tl.constexpr, SIGNS: tl.constexpr):
    """Compute `hadamard.rotate` along each row of an [N, S] tile."""
    is_negated = (tl.full((1, S), SIGNS, tl.int32) >> (tl.arange(0, S)[None, :] % 16)) & 1 != 0
    x = x * tl.where(is_negated, -0.25, 0.25)
    return _butterfly(_butterfly(_butterfly(_butterfly(x, N, S, 1), N, S, 2), N, S, 4), N, S, 8)
