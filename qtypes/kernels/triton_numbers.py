"""What the Triton kernels share: elements.py and sums.py, operation for operation.

All rounding is done on fp32 and integers, so it needs no FP8 or FP4 hardware. bf16 comes and goes
as int16, and offsets are 64 bits wide.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

INFINITY = tl.constexpr(0x7F800000)
FP32_MAX = tl.constexpr(3.4028234663852886e38)
_BF16_MAX = tl.constexpr(3.3895313892515355e38)


@triton.jit
def bits_of(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def divide(x, DIVISOR: tl.constexpr):
    return tl.div_rn(x, tl.full(x.shape, DIVISOR, tl.float32))


@triton.jit
def reciprocal(x):
    return tl.div_rn(tl.full(x.shape, 1.0, tl.float32), x)


@triton.jit
def power_of_two(exponent):
    return float_of(tl.maximum((exponent + 127) << 23, 1 << 22))


@triton.jit
def round_to(
    x, noise, MANTISSA: tl.constexpr, EMIN: tl.constexpr, LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr, GRID: tl.constexpr, STOCHASTIC: tl.constexpr,
):  # fmt: skip
    x = tl.minimum(tl.maximum(x, LOWEST), HIGHEST)
    size = bits_of(x) & 0x7FFFFFFF
    exponent = tl.maximum((size >> 23) - 127, EMIN)
    mantissa = tl.full(x.shape, MANTISSA, tl.int32)
    if GRID == 3:
        far = tl.abs(exponent)
        mantissa = (far <= 3).to(tl.int32) + (far <= 7).to(tl.int32) + (far <= 15).to(tl.int32)
    steps = float_of(size) * power_of_two(1 - exponent) * power_of_two(mantissa - 1)
    if GRID == 0 and not STOCHASTIC:
        steps = (steps + 8388608.0) - 8388608.0
    else:
        whole = steps.to(tl.int32).to(tl.float32)
        up = steps - whole > noise if STOCHASTIC else steps - whole >= 0.5
        steps = tl.where(up, whole + 1.0, whole)
    rounded = steps * power_of_two(-mantissa) * power_of_two(exponent)
    return float_of(bits_of(rounded) | (bits_of(x) ^ size))


@triton.jit
def to_bf16(x):
    return round_to(x, x, 7, -126, -_BF16_MAX, _BF16_MAX, 0, False)


@triton.jit
def no_negative_zero(x):
    return float_of(tl.where(bits_of(x) << 1 == 0, 0, bits_of(x)))


@triton.jit
def load_float(pointer, mask):
    x = tl.load(pointer, mask, other=0)
    return float_of(x.to(tl.int32) << 16) if x.dtype == tl.int16 else x.to(tl.float32)


@triton.jit
def store_float(pointer, y, broken, mask, TOP: tl.constexpr):
    """Saturated, and NaN where `broken`."""
    bits = tl.where(broken, 0x7FC00000, bits_of(tl.minimum(tl.maximum(y, -TOP), TOP)))
    if pointer.dtype.element_ty == tl.int16:
        tl.store(pointer, ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16), mask)
    else:
        tl.store(pointer, float_of(bits).to(pointer.dtype.element_ty), mask)


@triton.jit
def place_among(x, levels, COUNT: tl.constexpr, STEPS: tl.constexpr, NEAREST: tl.constexpr):
    """The index of the nearest level; or else of the last not above `x`, short of the top."""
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
    if S == 1:
        total = x
    else:
        a, b = tl.split(tl.permute(tl.reshape(x, (N, 2, S // 2)), (0, 2, 1)))
        total = folded_sum(a + b, N, S // 2)
    return total


@triton.jit
def mean_magnitude(size, COUNT: tl.constexpr, SPARE: tl.constexpr):
    exponent = tl.maximum(size >> 23, 1)
    top = tl.max(exponent, 1, keep_dims=True)
    units = (size - ((exponent - 1) << 23)).to(tl.int64) << SPARE
    total = tl.sum(units >> tl.minimum(top - exponent, 63).to(tl.int64), 1, keep_dims=True)
    mean = (2 * (total // COUNT) + (total % COUNT != 0).to(tl.int64)).to(tl.float32)
    return mean * power_of_two(top * 0 - 24 - SPARE) * power_of_two(top - 127)
