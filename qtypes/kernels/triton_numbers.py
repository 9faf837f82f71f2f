"""The arithmetic that the Triton kernels share: elements.py and sums.py, operation for operation.

All rounding is done on fp32 and integers, so it needs no FP8 or FP4 hardware. bf16 comes and goes
as int16, and offsets are 64 bits wide. A `magnitude` is the int32 bits of |x|.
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
def to_bf16(x):
    """Round fp32 to the nearest bf16 value, saturating, and keep it in fp32."""
    return round_to(x, x, 7, -126, -_BF16_MAX, _BF16_MAX, 0, False)


@triton.jit
def no_negative_zero(x):
    """Turn -0 into +0."""
    return float_of(tl.where(bits_of(x) << 1 == 0, 0, bits_of(x)))


@triton.jit
def load_float(pointer, mask):
    """Load values as fp32, with 0 outside `mask`. An int16 pointer stands for bf16."""
    x = tl.load(pointer, mask, other=0)
    return float_of(x.to(tl.int32) << 16) if x.dtype == tl.int16 else x.to(tl.float32)


@triton.jit
def store_float(pointer, y, broken, mask, DTYPE_MAX: tl.constexpr):
    """Store fp32 `y` in the pointer's type, saturated, and as NaN where `broken` is set."""
    bits = tl.where(broken, 0x7FC00000, bits_of(tl.minimum(tl.maximum(y, -DTYPE_MAX), DTYPE_MAX)))
    if pointer.dtype.element_ty == tl.int16:  # round to bf16, with ties to even
        tl.store(pointer, ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16), mask)
    else:
        tl.store(pointer, float_of(bits).to(pointer.dtype.element_ty), mask)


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
