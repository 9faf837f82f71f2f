"""The lean Triton kernels, for the common formats. `triton_lean_launch.covers` lists those.

A GPU keeps up with its memory only below 20 to 39 instructions a value. So these kernels decide
whatever they can once for each block: whether it is finite, and the reciprocal of its step.

A program holds one tile of a matrix, and the grid's third axis runs over a stack of matrices. T is
a `Tile` and F a `Rounding` of `triton_lean_launch.py`. Between loading and storing, a tile has the
shape [bands, block rows, blocks across, block columns], over which a block's numbers broadcast.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from qat.qtypes.kernels.triton_numbers import (
    FP32_MAX,
    INFINITY,
    bits_of,
    divide_or_zero,
    float_of,
    load_float,
    nearest_even,
    no_negative_zero,
    power_of_two,
    reciprocal,
    rotate,
    round_to,
    store_rounded,
    uniform,
)
from qat.qtypes.kernels.triton_scales import (
    float_step,
    global_scale_of,
    minifloat_scales,
    shared_exponent,
)

_NAN = tl.constexpr(0x7FC00000)  # as fp32 bits
_SIGN = tl.constexpr(-(2**31))
_POWER_OF_TWO = tl.constexpr(1)  # these two are values of `ScaleRule.kernel`
_NVFP4 = tl.constexpr(2)


@triton.jit
def _corner(T: tl.constexpr):
    """Return the first row and the first column of this program's tile."""
    return tl.program_id(1) * T.rows, tl.program_id(0) * T.cols


@triton.jit
def _window(base, top, left, rows, cols, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Return the addresses of a window into the matrices at `base`, and which lie inside those.

    Only the window's corner needs 64 bits.
    """
    row, col = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    corner = base + ((tl.program_id(2).to(tl.int64) * rows + top) * cols + left)
    return corner + (row * cols + col), (row < rows - top) & (col < cols - left)


@triton.jit
def _value_window(base, rows, cols, T: tl.constexpr):
    """Return the `_window` of the tile's values."""
    top, left = _corner(T)
    addresses, inside = _window(base, top, left, rows, cols, T.rows, T.cols)
    if T.vector:
        addresses = tl.max_contiguous(addresses, [1, T.vector])
    return addresses, inside


@triton.jit
def _block_window(base, rows, cols, T: tl.constexpr):
    """Return the `_window` of the tile's blocks, in matrices with one number for each block."""
    top, left = _corner(T)
    addresses, is_block = _window(
        base,
        top // T.block_rows,
        left // T.block_cols,
        tl.cdiv(rows, T.block_rows),
        tl.cdiv(cols, T.block_cols),
        T.rows // T.block_rows,
        T.cols // T.block_cols,
    )
    return addresses[:, None, :, None], is_block[:, None, :, None]


@triton.jit
def _load_values(source, rows, cols, T: tl.constexpr):
    addresses, inside = _value_window(source, rows, cols, T)
    return load_float(addresses, inside)


@triton.jit
def _store_values(target, x, rows, cols, T: tl.constexpr):
    addresses, inside = _value_window(target, rows, cols, T)
    store_rounded(addresses, tl.reshape(x, (T.rows, T.cols)), inside)


@triton.jit
def _load_for_blocks(source, rows, cols, T: tl.constexpr):
    addresses, is_block = _block_window(source, rows, cols, T)
    return tl.load(addresses, is_block, other=0.0)


@triton.jit
def _store_for_blocks(target, numbers, rows, cols, T: tl.constexpr):
    addresses, is_block = _block_window(target, rows, cols, T)
    store_rounded(addresses, numbers, is_block)


@triton.jit
def _lines(rows, cols, T: tl.constexpr, DOWN: tl.constexpr):
    """Return the indices of the tile's rows, or with DOWN of its columns, and which exist."""
    top, left = _corner(T)
    if DOWN:
        line = left + tl.arange(0, T.cols)[None, None, :, None]
        exists = line < cols
    else:
        line = top + tl.arange(0, T.rows)[:, None, None, None]
        exists = line < rows
    return line, exists


@triton.jit
def _in_blocks(x, T: tl.constexpr):
    return tl.reshape(
        x, (T.rows // T.block_rows, T.block_rows, T.cols // T.block_cols, T.block_cols)
    )


@triton.jit
def _is_broken(x):
    return bits_of(x) & 0x7FFFFFFF >= INFINITY


@triton.jit
def _nan_where(broken, x):
    return float_of(tl.where(broken, _NAN, bits_of(x)))


@triton.jit
def _update(up, down, rank, rows, cols, T: tl.constexpr):
    """Return the tile of `up @ down`, summed in fp32."""
    top, left = _corner(T)
    update = tl.zeros((T.rows, T.cols), tl.float32)
    for first in range(0, rank, 16):
        up_addresses, in_up = _window(up, top, first, rows, rank, T.rows, 16)
        down_addresses, in_down = _window(down, first, left, rank, cols, 16, T.cols)
        from_up = tl.load(up_addresses, in_up, other=0.0)
        from_down = tl.load(down_addresses, in_down, other=0.0)
        update = tl.dot(from_up, from_down, update, input_precision="ieee")
    return update


@triton.jit
def _load_tile(source, up, down, rank, rows, cols, T: tl.constexpr):
    """Return the tile in blocks, with `up @ down` added and the rotation applied if asked."""
    x = _load_values(source, rows, cols, T)
    if up is not None:
        x += _update(up, down, rank, rows, cols, T)
    if T.signs:
        if T.block_cols == 1:
            x = tl.trans(rotate(tl.trans(x), T.cols, T.rows, T.signs))
        else:
            x = rotate(x, T.rows, T.cols, T.signs)
    return _in_blocks(x, T)


@triton.jit
def _amax(x):
    """Return each block's amax, which is not finite if the block is broken."""
    return float_of(tl.max(tl.max(bits_of(x) & 0x7FFFFFFF, 3, keep_dims=True), 1, keep_dims=True))


@triton.jit
def _ranges(x, tensor_amax, block_ranges, line_ranges, multiplier, rows, cols, T: tl.constexpr):
    """Return the range behind each scale, and where the result is NaN."""
    if T.span == "tensor":
        block_range = tl.load(tensor_amax + tl.program_id(2) + tl.zeros((1, 1, 1, 1), tl.int32))
        broken = _is_broken(x)
    elif T.span == "column":
        line, exists = _lines(rows, cols, T, True)
        block_range = tl.load(line_ranges + line, exists, other=0.0)
        broken = _is_broken(block_range)
    else:
        block_range = _amax(x)
        broken = _is_broken(block_range)
        if block_ranges is not None:
            block_range = _load_for_blocks(block_ranges, rows, cols, T)
            if multiplier is not None:
                block_range *= multiplier
            broken |= _is_broken(block_range)
    return block_range, broken


@triton.jit
def _exponent(block_range, F: tl.constexpr):
    return shared_exponent(
        block_range, F.rceil, F.highest, F.carry, F.exp_offset, F.exp_min, F.exp_max
    )


@triton.jit
def _scales(block_range, tensor_amax, F: tl.constexpr):
    """Return each block's stored scale and its step. A power of two is stored as its exponent."""
    if F.rule == _POWER_OF_TWO:
        stored = _exponent(block_range, F)
        step = power_of_two(stored)
    elif F.rule == _NVFP4:
        global_scale = tl.full((1, 1, 1, 1), 1.0, tl.float32)
        if tensor_amax is not None:
            amax = global_scale * tl.load(tensor_amax + tl.program_id(2))
            global_scale = global_scale_of(amax, F.tensor_top)
        stored, step = minifloat_scales(
            block_range, global_scale, F.divisor, F.scale_mantissa, F.scale_emin, F.scale_max
        )
    else:
        stored = float_step(block_range + 0.0, F.divisor, F.scale_type)  # -0 becomes +0
        step = stored
    return stored, step


@triton.jit
def _clamp(x, unit, F: tl.constexpr):
    """Clamp `x` to `unit` times the element's range. With a sign bit, return its magnitude."""
    if F.sign_bit:  # noqa: SIM108
        x = tl.abs(x)
    else:
        x = tl.maximum(x, unit * F.lowest)
    return tl.minimum(x, unit * F.highest)


@triton.jit
def _quotient(x, divisor):
    """Return x / divisor, correctly rounded, from one reciprocal for each block.

    A fused multiply-add gives the remainder of the first estimate, and a second one corrects the
    estimate by it. Nothing may overflow or underflow, so the divisor must be near 1.
    """
    inverse = tl.broadcast_to(reciprocal(divisor), x.shape)
    estimate = x * inverse
    remainder = tl.fma(estimate, tl.broadcast_to(-divisor, x.shape), x)
    return tl.fma(remainder, inverse, estimate)


@triton.jit
def _nearest_elements(x, stored, step, F: tl.constexpr):
    """Compute `ScaleRule.encode` without a dither."""
    if F.rule == _POWER_OF_TWO:
        x *= power_of_two(-stored)
        scaled = _clamp(x, 1.0, F)
        sign = bits_of(x) & _SIGN
    else:
        # A power of two brings the step to between 2**-22 and 4, and takes its sign.
        exponent_bits = tl.minimum(bits_of(step) & INFINITY, 253 << 23)
        shift = float_of(((254 << 23) - exponent_bits) | (bits_of(step) & _SIGN))
        x *= shift
        unit = step * shift
        # Clamping first keeps the quotient finite, and makes it 0 where the step is 0.
        scaled = _quotient(_clamp(x, unit, F), tl.maximum(unit, 2.0**-22))
        sign = bits_of(x) & tl.where(step == 0, 0, _SIGN)
    if F.sign_bit:
        elements = float_of(bits_of(nearest_even(scaled, F.mantissa, F.emin)) | sign)
    else:  # the levels are evenly spaced, as fp32's are around this number
        carrier: tl.constexpr = 1.5 * 2.0 ** (23 + F.emin - F.mantissa)
        elements = (scaled + carrier) - carrier
    return elements


@triton.jit
def _elements(x, stored, step, seed, rows, cols, T: tl.constexpr, F: tl.constexpr):
    """Compute `ScaleRule.encode`. In a broken block, the result is arbitrary."""
    if seed is None:
        elements = _nearest_elements(x, stored, step, F)
    else:
        position, _ = _value_window(0, rows, cols, T)
        noise = _in_blocks(uniform(position, seed), T)
        if F.rule == _POWER_OF_TWO:  # noqa: SIM108
            scaled = x * power_of_two(-stored)
        else:
            scaled = divide_or_zero(x, step)
        elements = round_to(scaled, noise, F.mantissa, F.emin, F.lowest, F.highest, 0, True)
        if not F.sign_bit:
            elements = no_negative_zero(elements)
    return elements


@triton.jit
def round_kernel(
    source, target, tensor_amax, block_ranges, line_ranges, seed, multipliers, up, down,
    rank, rows, cols, T: tl.constexpr, F: tl.constexpr, DTYPE_MAX: tl.constexpr,
):  # fmt: skip
    """Write the quantized values of (source + up @ down) * multipliers; with no F, those values."""
    x = _load_tile(source, up, down, rank, rows, cols, T)
    multiplier = None
    if multipliers is not None:
        multiplier = _load_for_blocks(multipliers, rows, cols, T)
        x *= multiplier

    if F is not None:
        block_range, broken = _ranges(
            x, tensor_amax, block_ranges, line_ranges, multiplier, rows, cols, T
        )
        stored, step = _scales(block_range, tensor_amax, F)
        x = _elements(x, stored, step, seed, rows, cols, T, F) * _nan_where(broken, step)
        x = tl.clamp(x, -DTYPE_MAX, DTYPE_MAX, propagate_nan=tl.PropagateNan.ALL)
    _store_values(target, x, rows, cols, T)


@triton.jit
def amax_kernel(source, target, rows, cols, T: tl.constexpr):
    """Raise the int32 at `target` to the bits of the tile's largest finite magnitude."""
    magnitude = tl.abs(_load_tile(source, None, None, 0, rows, cols, T))
    finite = tl.where(magnitude <= FP32_MAX, magnitude, 0.0)
    tl.atomic_max(target, tl.max(bits_of(finite)), sem="relaxed")


@triton.jit
def gradient_kernel(
    grad, source, scaled_grad, log_grad, multipliers, up, down, rank, rows, cols, T: tl.constexpr
):
    """Compute `reference.adapted_gradients`. Without `scaled_grad`, only `log_grad` is written."""
    scaled = _in_blocks(_load_values(grad, rows, cols, T), T)
    scaled *= _load_for_blocks(multipliers, rows, cols, T)
    terms = scaled * _load_tile(source, up, down, rank, rows, cols, T)
    if scaled_grad is not None:
        _store_values(scaled_grad, scaled, rows, cols, T)
    sums = tl.sum(tl.sum(terms, 3, keep_dims=True), 1, keep_dims=True)
    _store_for_blocks(log_grad, sums, rows, cols, T)


@triton.jit
def _minifloat_codes(x, BITS: tl.constexpr, MANTISSA: tl.constexpr, EMIN: tl.constexpr):
    """Return the bit patterns of values that are on a minifloat's grid."""
    # This product gives the minifloat's subnormals and exponents the places of fp32's own.
    magnitude = bits_of(tl.abs(x) * 2.0 ** (-64 - EMIN) * 2.0**-62) >> (23 - MANTISSA)
    return magnitude | ((bits_of(x) >> 31) & (1 << (BITS - 1)))


@triton.jit
def _store_codes(target, codes, rows, cols, T: tl.constexpr, C: tl.constexpr):
    """Store the tile's codes, one or two in a byte."""
    top, left = _corner(T)
    codes = tl.reshape(codes, (T.rows, T.cols)).to(tl.uint8)
    if C.transposed:
        codes = tl.trans(codes)
        top, left, rows, cols = left, top, cols, rows
    height: tl.constexpr = codes.shape[0]
    width: tl.constexpr = codes.shape[1] // C.per_byte
    if C.per_byte == 2:
        low, high = tl.split(tl.reshape(codes, (height, width, 2)))
        codes = low | (high << 4)
    left, cols = left // C.per_byte, cols // C.per_byte
    addresses, inside = _window(target, top, left, rows, cols, height, width)
    tl.store(addresses, codes, inside)


@triton.jit
def _store_swizzled(target, codes, rows, cols, T: tl.constexpr, C: tl.constexpr):
    """Store the codes of the tile's scales in the order of `hardware.swizzle`."""
    top, left = _corner(T)
    size: tl.constexpr = T.block_rows if C.transposed else T.block_cols
    if C.transposed:
        line = left + tl.arange(0, T.cols)[None, :]
        block = top // size + tl.arange(0, T.rows // size)[:, None]
        lines, blocks = cols, rows // size
        each_line = tl.broadcast_to(codes, (T.rows // size, 1, codes.shape[2], T.block_cols))
        codes = tl.reshape(each_line, (T.rows // size, T.cols))
    else:
        line = top + tl.arange(0, T.rows)[:, None]
        block = left // size + tl.arange(0, T.cols // size)[None, :]
        lines, blocks = rows, cols // size
        each_line = tl.broadcast_to(codes, (codes.shape[0], T.block_rows, T.cols // size, 1))
        codes = tl.reshape(each_line, (T.rows, T.cols // size))
    tile = (line >> 7).to(tl.int64) * tl.cdiv(blocks, 4) + (block >> 2)
    position = tile * 512 + ((line & 31) * 16 + ((line >> 5) & 3) * 4 + (block & 3))
    tl.store(target + position, codes.to(tl.uint8), (line < lines) & (block < blocks))


@triton.jit
def _store_scales(
    target, stored, broken, rows, cols, T: tl.constexpr, F: tl.constexpr, C: tl.constexpr
):
    """Store the scales of the tile's blocks: as floats, or as the codes of E8M0 or E4M3."""
    if F.rule == _POWER_OF_TWO or F.rule == _NVFP4:
        if F.rule == _POWER_OF_TWO:
            codes = tl.where(broken, 0xFF, stored + 127)
        else:
            codes = tl.where(broken, 0x7F, _minifloat_codes(tl.maximum(stored, 0.0), 8, 3, -6))
            codes &= 0x7F
        if C.swizzled:
            _store_swizzled(target, codes, rows, cols, T, C)
        else:
            _store_for_blocks(target, codes, rows, cols, T)
    elif T.span == "tensor":
        top, left = _corner(T)
        if top + left == 0:
            tl.store(target + tl.zeros((1, 1, 1, 1), tl.int32), stored)
    elif T.span == "column":
        line, exists = _lines(rows, cols, T, True)
        top, _ = _corner(T)
        if top == 0:
            store_rounded(target + line, _nan_where(broken, stored), exists)
    else:
        _store_for_blocks(target, _nan_where(broken, stored), rows, cols, T)


@triton.jit
def _fold(
    elements, x, exponent, scales, misfit, line_ranges, rows, cols, T: tl.constexpr,
    F: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """Compute `hardware.fold`. Store the lines' scales, and return the elements and the broken."""
    line, exists = _lines(rows, cols, T, C.transposed)
    line_range = tl.load(line_ranges + line, exists, other=0.0)
    broken = _is_broken(line_range)
    line_exponent = _exponent(line_range, F)
    line_scale = power_of_two(line_exponent) * 2.0**-C.headroom
    top, left = _corner(T)
    is_first = left == 0
    if C.transposed:
        is_first = top == 0
    if is_first:
        tl.store(scales + line, _nan_where(broken, line_scale), exists)

    below = tl.maximum(line_exponent - exponent, 0)
    is_too_small = (below > C.spread) & (_amax(x) > 0) & ~broken
    tl.store(misfit + tl.zeros(is_too_small.shape, tl.int32), 1, is_too_small)
    return elements * power_of_two(C.headroom - tl.minimum(below, C.spread)), broken


@triton.jit
def encode_kernel(
    source, codes, scales, misfit, tensor_amax, block_ranges, line_ranges, seed, rows, cols,
    T: tl.constexpr, F: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """Write the codes and the scales of `source`, arranged as the `Coding` C says."""
    x = _load_tile(source, None, None, 0, rows, cols, T)
    block_range, broken = _ranges(x, tensor_amax, block_ranges, line_ranges, None, rows, cols, T)
    stored, step = _scales(block_range, tensor_amax, F)
    elements = _elements(x, stored, step, seed, rows, cols, T, F)
    if misfit is None:
        _store_scales(scales, stored, broken, rows, cols, T, F, C)
    else:
        elements, broken = _fold(
            elements, x, stored, scales, misfit, line_ranges, rows, cols, T, F, C
        )

    if F.sign_bit:
        values = _minifloat_codes(elements, C.bits, C.mantissa, C.emin)
    else:  # an integer is the low bits of its sum with this number
        values = bits_of(elements * 2.0 ** (F.mantissa - F.emin) + (1.5 * 2**23 + C.zero)) & 0xFF
    _store_codes(codes, tl.where(broken, C.broken, values), rows, cols, T, C)


@triton.jit
def scale_kernel(sums, target, row_scales, column_scales, rows, cols, T: tl.constexpr):
    """Compute `reference.scale_sums`."""
    row, is_row = _lines(rows, cols, T, False)
    col, is_col = _lines(rows, cols, T, True)
    x = _in_blocks(_load_values(sums, rows, cols, T), T)
    x = x * tl.load(row_scales + row, is_row) * tl.load(column_scales + col, is_col)
    _store_values(target, x, rows, cols, T)
