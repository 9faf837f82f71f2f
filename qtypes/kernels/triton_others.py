"""The Triton kernels for the reference's `unpack`, `keep_mask` and `round_panel`."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from qat.qtypes.kernels.triton_numbers import (
    INFINITY,
    bits_of,
    level_index,
    load_float,
    store_float,
)


@triton.jit
def _read_stream(data, table, index, mask, BITS: tl.constexpr):
    """Return the numbers at `index` of a `Stream`. A code may straddle up to three bytes."""
    if table is None:
        values = load_float(data + index, mask)
    else:
        byte, shift = data + (index * BITS >> 3), (index * BITS & 7).to(tl.int32)
        word = tl.load(byte, mask, other=0).to(tl.int32)
        if 8 % BITS != 0:
            word |= tl.load(byte + 1, mask & (shift + BITS > 8), other=0).to(tl.int32) << 8
        if BITS > 9:
            word |= tl.load(byte + 2, mask & (shift + BITS > 16), other=0).to(tl.int32) << 16
        values = tl.load(table + (word >> shift & (1 << BITS) - 1))
    return values


@triton.jit
def _read_scale(
    data,
    table,
    block,
    within,
    mask,
    BITS: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
):
    """Return a stream's number for the value at offset `within` of `block`, which holds SIZE."""
    index = block * PER_BLOCK
    if PER_BLOCK > 1:
        index += within // (SIZE // PER_BLOCK)
    return _read_stream(data, table, index, mask, BITS)


@triton.jit
def unpack_kernel(
    target, data0, table0, data1, table1, data2, table2, data3, table3, data4, table4,
    data5, table5, data6, table6, rows, cols,
    BITS: tl.constexpr, PER_BLOCK: tl.constexpr, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr, DTYPE_MAX: tl.constexpr,
):  # fmt: skip
    """Compute `reference.unpack`. A program takes WIDTH values of one row.

    Each stream is a pair of data and table. Stream 0 is the codes, 1 to 3 are the factors, 4 is
    the zero points, and 5 and 6 are the offsets. BITS and PER_BLOCK have an entry for each.
    """
    program, rows, cols = (
        tl.program_id(0).to(tl.int64),
        tl.cast(rows, tl.int64),
        tl.cast(cols, tl.int64),
    )
    line, col = (
        program // tl.cdiv(cols, WIDTH),
        program % tl.cdiv(cols, WIDTH) * WIDTH + tl.arange(0, WIDTH),
    )
    row, inside = line % rows, col < cols
    band = line // rows * tl.cdiv(rows, BLOCK_ROWS) + row // BLOCK_ROWS
    block = band * tl.cdiv(cols, BLOCK_COLS) + col // BLOCK_COLS
    within = row % BLOCK_ROWS * BLOCK_COLS + col % BLOCK_COLS
    size: tl.constexpr = BLOCK_ROWS * BLOCK_COLS

    y = _read_stream(data0, table0, line * cols + col, inside, BITS[0])
    step = _read_scale(data1, table1, block, within, inside, BITS[1], PER_BLOCK[1], size)
    if data2 is not None:
        step *= _read_scale(data2, table2, block, within, inside, BITS[2], PER_BLOCK[2], size)
    if data3 is not None:
        step *= _read_scale(data3, table3, block, within, inside, BITS[3], PER_BLOCK[3], size)
    if data4 is not None:
        y -= _read_scale(data4, table4, block, within, inside, BITS[4], PER_BLOCK[4], size)
    y *= step
    if data5 is not None:
        offset = _read_scale(data5, table5, block, within, inside, BITS[5], PER_BLOCK[5], size)
        if data6 is not None:
            offset *= _read_scale(data6, table6, block, within, inside, BITS[6], PER_BLOCK[6], size)
        y -= offset
    store_float(target + line * cols + col, y, y != y, inside, DTYPE_MAX)


@triton.jit
def select_kernel(source, keep, rows, width, drop, N: tl.constexpr, S: tl.constexpr):
    """Compute `reference.keep_mask`. A program takes N rows, each padded to S values."""
    row, k = tl.program_id(0).to(tl.int64) * N + tl.arange(0, N)[:, None], tl.arange(0, S)[None, :]
    position, inside = row * width + k, (row < rows) & (k < width)
    # The bits of |x| are ordered as the magnitudes are. All NaNs are equal, and padding is last.
    magnitude = tl.minimum(
        bits_of(load_float(source + position, inside)) & 0x7FFFFFFF, INFINITY + 1
    )
    magnitude = tl.where(inside, magnitude, 0x7FFFFFFF)
    # Build, bit by bit, the largest threshold that has at most `drop` magnitudes below it.
    threshold = tl.zeros((N, 1), tl.int32)
    for step in range(31):
        candidate = threshold | 1 << (30 - step)
        threshold = tl.where(
            tl.sum((magnitude < candidate).to(tl.int32), 1, keep_dims=True) <= drop,
            candidate,
            threshold,
        )
    ties_to_drop = drop - tl.sum((magnitude < threshold).to(tl.int32), 1, keep_dims=True)
    kept = (magnitude > threshold) | (
        (magnitude == threshold)
        & (tl.cumsum((magnitude == threshold).to(tl.int32), 1) > ties_to_drop)
    )
    tl.store(keep + position, kept.to(tl.uint8), inside)


@triton.jit
def panel_kernel(
    targets, rounded, feedback, steps, zeros, levels, rows, matrix_stride, COLUMNS: tl.constexpr,
    PADDED_COLUMNS: tl.constexpr, N: tl.constexpr, LEVELS: tl.constexpr, BITS: tl.constexpr,
):  # fmt: skip
    """Run `reference.round_panel`. A program holds N of the weight's rows, in every column.

    The grid's second axis runs over a batch of weights.
    """
    matrix = tl.program_id(1).to(tl.int64)
    targets += matrix * matrix_stride
    rounded += matrix * matrix_stride
    steps += matrix * matrix_stride
    if zeros is not None:
        zeros += matrix * matrix_stride
    feedback += matrix * (COLUMNS * COLUMNS)
    row, k = (
        tl.program_id(0).to(tl.int64) * N + tl.arange(0, N)[None, :],
        tl.arange(0, PADDED_COLUMNS)[:, None],
    )
    rows = tl.cast(rows, tl.int64)
    is_row = row < rows
    tile = tl.load(targets + k * rows + row, is_row & (k < COLUMNS), other=0.0)
    for j in range(COLUMNS):
        x = tl.sum(tl.where(k == j, tile, 0.0), 0, keep_dims=True)  # selects column j of the tile
        position = j * rows + row
        step = tl.load(steps + position, is_row, other=0.0)
        scaled = tl.where(step == 0, 0.0, tl.div_rn(x, tl.where(step == 0, 1.0, step)))
        zero = 0.0 if zeros is None else tl.load(zeros + position, is_row, other=0.0)
        nearest = (
            tl.load(levels + level_index(scaled + zero, levels, LEVELS, BITS, True)) - zero
        ) * step
        move = tl.load(rounded + position, is_row, other=0.0) - nearest
        coefficient = tl.load(feedback + k * COLUMNS + j, k < COLUMNS, other=0.0)
        tile = tl.where(k > j, tile + coefficient * move, tile)
        tl.debug_barrier()  # every thread has read what the next line overwrites
        tl.store(rounded + position, nearest, is_row)
    tl.store(targets + k * rows + row, tile, is_row & (k < COLUMNS))
