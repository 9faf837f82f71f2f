"""The Triton kernels for the reference's `unpack`, `keep_mask` and `round_panel`."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from qat.qtypes.kernels.triton_numbers import (
    INFINITY,
    bits_of,
    load_float,
    place_among,
    store_float,
)


@triton.jit
def _read(data, table, index, mask, BITS: tl.constexpr):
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
def _scale(
    data, table, block, within, mask, BITS: tl.constexpr, EACH: tl.constexpr, SIZE: tl.constexpr
):
    index = block * EACH
    if EACH > 1:
        index += within // (SIZE // EACH)
    return _read(data, table, index, mask, BITS)


@triton.jit
def unpack_kernel(
    target, data0, table0, data1, table1, data2, table2, data3, table3, data4, table4,
    data5, table5, data6, table6, rows, cols,
    BITS: tl.constexpr, EACH: tl.constexpr, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr, TOP: tl.constexpr,
):  # fmt: skip
    """The streams are the codes, three factors, the zero points and two offsets. A program takes
    WIDTH values of a row."""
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

    y = _read(data0, table0, line * cols + col, inside, BITS[0])
    step = _scale(data1, table1, block, within, inside, BITS[1], EACH[1], size)
    if data2 is not None:
        step *= _scale(data2, table2, block, within, inside, BITS[2], EACH[2], size)
    if data3 is not None:
        step *= _scale(data3, table3, block, within, inside, BITS[3], EACH[3], size)
    if data4 is not None:
        y -= _scale(data4, table4, block, within, inside, BITS[4], EACH[4], size)
    y *= step
    if data5 is not None:
        offset = _scale(data5, table5, block, within, inside, BITS[5], EACH[5], size)
        if data6 is not None:
            offset *= _scale(data6, table6, block, within, inside, BITS[6], EACH[6], size)
        y -= offset
    store_float(target + line * cols + col, y, y != y, inside, TOP)


@triton.jit
def select_kernel(source, keep, rows, width, drop, N: tl.constexpr, S: tl.constexpr):
    """Finds each row's cut bit by bit. A program takes N rows."""
    row, k = tl.program_id(0).to(tl.int64) * N + tl.arange(0, N)[:, None], tl.arange(0, S)[None, :]
    position, inside = row * width + k, (row < rows) & (k < width)
    size = tl.minimum(bits_of(load_float(source + position, inside)) & 0x7FFFFFFF, INFINITY + 1)
    size = tl.where(inside, size, 0x7FFFFFFF)
    cut = tl.zeros((N, 1), tl.int32)
    for step in range(31):
        candidate = cut | 1 << (30 - step)
        cut = tl.where(
            tl.sum((size < candidate).to(tl.int32), 1, keep_dims=True) <= drop, candidate, cut
        )
    left = drop - tl.sum((size < cut).to(tl.int32), 1, keep_dims=True)
    kept = (size > cut) | ((size == cut) & (tl.cumsum((size == cut).to(tl.int32), 1) > left))
    tl.store(keep + position, kept.to(tl.uint8), inside)


@triton.jit
def panel_kernel(
    wanted, rounded, pulls, steps, zeros, levels, rows, COLUMNS: tl.constexpr,
    P: tl.constexpr, N: tl.constexpr, LEVELS: tl.constexpr, BITS: tl.constexpr,
):  # fmt: skip
    """A program holds N of the weight's rows, across the panel's columns."""
    row, k = tl.program_id(0).to(tl.int64) * N + tl.arange(0, N)[None, :], tl.arange(0, P)[:, None]
    rows = tl.cast(rows, tl.int64)
    real = row < rows
    tile = tl.load(wanted + k * rows + row, real & (k < COLUMNS), other=0.0)
    for j in range(COLUMNS):
        x = tl.sum(tl.where(k == j, tile, 0.0), 0, keep_dims=True)
        at = j * rows + row
        step = tl.load(steps + at, real, other=0.0)
        scaled = tl.where(step == 0, 0.0, tl.div_rn(x, tl.where(step == 0, 1.0, step)))
        zero = 0.0 if zeros is None else tl.load(zeros + at, real, other=0.0)
        found = (
            tl.load(levels + place_among(scaled + zero, levels, LEVELS, BITS, True)) - zero
        ) * step
        move = tl.load(rounded + at, real, other=0.0) - found
        pull = tl.load(pulls + k * COLUMNS + j, k < COLUMNS, other=0.0)
        tile = tl.where(k > j, tile + pull * move, tile)
        tl.debug_barrier()  # every thread has read what the next line overwrites
        tl.store(rounded + at, found, real)
    tl.store(wanted + k * rows + row, tile, real & (k < COLUMNS))
