"""The scale rules that both Triton quantizers share: rules.py, operation for operation."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from qat.qtypes.kernels.triton_numbers import (
    FP32_MAX,
    INFINITY,
    bits_of,
    divide,
    nearest_even,
    reciprocal,
    to_bf16,
    with_sign_of,
)


@triton.jit
def to_minifloat(x, MANTISSA: tl.constexpr, EMIN: tl.constexpr, HIGHEST: tl.constexpr):
    """Round a scale to a minifloat, saturating."""
    return with_sign_of(nearest_even(tl.minimum(tl.abs(x), HIGHEST), MANTISSA, EMIN), x)


@triton.jit
def to_scale_type(x, SCALE_TYPE: tl.constexpr):
    """Round a scale to its stored type: 0 is fp32, 1 is bf16 and 2 is fp16."""
    if SCALE_TYPE == 1:
        x = to_bf16(x)
    elif SCALE_TYPE == 2:
        x = to_minifloat(x, 10, -14, 65504.0)
    return x


@triton.jit
def float_step(extent, DIVISOR: tl.constexpr, SCALE_TYPE: tl.constexpr):
    """Return the step that `AbsMax.scales` gives."""
    return to_scale_type(divide(tl.minimum(extent, FP32_MAX), DIVISOR), SCALE_TYPE)


@triton.jit
def shared_exponent(
    block_range, RCEIL: tl.constexpr, HIGHEST: tl.constexpr, CARRY: tl.constexpr,
    OFFSET: tl.constexpr, LEAST: tl.constexpr, MOST: tl.constexpr,
):  # fmt: skip
    """Return the exponent of the step that `PowerOfTwo.scales` gives."""
    if RCEIL:
        block_range = divide(block_range, HIGHEST)
    bits = bits_of(block_range)
    biased = tl.where(bits <= 1 << 22, 0, (bits + CARRY) >> 23)
    return tl.minimum(tl.maximum(biased - 127 - OFFSET, LEAST), MOST)


@triton.jit
def global_scale_of(tensor_amax, TENSOR_TOP: tl.constexpr):
    """Compute `Nvfp4.gain`."""
    global_scale = reciprocal(tensor_amax) * TENSOR_TOP
    return tl.where(bits_of(global_scale) & 0x7FFFFFFF < INFINITY, global_scale, 1.0)


@triton.jit
def minifloat_scales(
    block_range, global_scale, DIVISOR: tl.constexpr, MANTISSA: tl.constexpr, EMIN: tl.constexpr,
    HIGHEST: tl.constexpr,
):  # fmt: skip
    """Return the stored scale and the step that `Nvfp4.scales` gives."""
    stored = to_minifloat(global_scale * divide(block_range, DIVISOR), MANTISSA, EMIN, HIGHEST)
    return stored, tl.div_rn(stored, tl.broadcast_to(global_scale, stored.shape))
