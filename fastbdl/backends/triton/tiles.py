"""One tile of squared distances, in registers: from direct differences or from products."""

import triton
import triton.language as tl

DIRECT_COLUMNS = 8  # up to here, differences cost less than a product padded to a whole tile
# Columns whose products are summed before they cancel. Rounding then costs at most 1e-6 of the
# norms, and a pair counts only if its distance is at least _CANCELS of them.
SEGMENT = tl.constexpr(1024)
_CANCELS = tl.constexpr(1 / 8)
INFINITE_BITS = tl.constexpr(0x7F800000)


@triton.jit
def finite_or_nan(value):
    return value * 0.0 + value


@triton.jit
def magnitude_bits(value):
    """The bits of |value| as int32, which sort as it does. NaN comes after infinity."""
    return value.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def rbf(distances, precision):
    """exp(-D / (2 l^2)), for precision = 1 / l^2."""
    return tl.exp2(distances * (precision * -0.7213475204444817))


@triton.jit
def load_precision(lengthscale):
    value = tl.load(lengthscale)
    return 1.0 / (value * value)


@triton.jit
def extent(start, total, SIZE: tl.constexpr):
    """How many of the SIZE indices from `start` are below `total`, as int32."""
    return tl.minimum(total - start, SIZE).to(tl.int32)


@triton.jit
def row_starts(first, count, stride, SIZE: tl.constexpr):
    """(SIZE, 1) pointers to `count` rows. The last is repeated, which costs less than a mask."""
    return first + tl.minimum(tl.arange(0, SIZE), count - 1)[:, None].to(tl.int64) * stride


@triton.jit
def load_columns(rows, inside, d, WIDTH: tl.constexpr):
    """A tuple of WIDTH columns of the rows that start at these pointers, zero past the d-th."""
    columns = ()
    for c in tl.static_range(WIDTH):
        columns += (tl.load(rows + c, inside & (c < d), 0.0),)
    return columns


@triton.jit
def direct_tile(left, right, WIDTH: tl.constexpr):
    """sum_c (left[c] - right[c])^2, for tuples of columns that broadcast."""
    difference = left[0] - right[0]
    tile = difference * difference
    for c in tl.static_range(1, WIDTH):
        difference = left[c] - right[c]
        tile = tl.fma(difference, difference, tile)
    return tile


@triton.jit
def paired_distances(x, y, length, PAIRS: tl.constexpr, DEPTH: tl.constexpr):
    """|x[p] - y[p]|^2 over `length` columns, for (PAIRS, 1) pointers to the starts of rows."""
    k = tl.arange(0, DEPTH)[None, :]
    total = tl.full((PAIRS,), 0.0, tl.float32)
    for begin in range(0, length, SEGMENT):
        squares = tl.full((PAIRS, DEPTH), 0.0, tl.float32)
        for start in range(begin, begin + extent(begin, length, SEGMENT), DEPTH):
            mask = k < length - start
            difference = tl.load(x + start + k, mask, 0.0) - tl.load(y + start + k, mask, 0.0)
            squares += difference * difference
        total += tl.sum(squares, 1)
    return total


@triton.jit
def _products_about(
    centre, x, y, begin, end,
    TILE: tl.constexpr, DEPTH: tl.constexpr, SAME: tl.constexpr,
):  # fmt: skip
    """a.b, |a|^2 and |b|^2, for a = x[i] - centre and b = y[j] - centre over a range of columns."""
    k = tl.arange(0, DEPTH)[None, :]
    products = tl.full((TILE, TILE), 0.0, tl.float32)
    x_squares = tl.full((TILE, DEPTH), 0.0, tl.float32)
    y_squares = tl.full((TILE, DEPTH), 0.0, tl.float32)
    for start in range(begin, end, DEPTH):
        inside = k < end - start
        origin = tl.load(centre + start + k, inside, 0.0)
        a = tl.load(x + start + k, inside, 0.0) - origin
        b = a if SAME else tl.load(y + start + k, inside, 0.0) - origin
        products = tl.dot(a, tl.trans(b), products, input_precision="tf32x3")
        x_squares += a * a
        y_squares += b * b
    return products, tl.sum(x_squares, 1), tl.sum(y_squares, 1)


@triton.jit
def gram_tile(
    x, y, wanted, rows, columns, d, length,
    TILE: tl.constexpr, DEPTH: tl.constexpr, SAME: tl.constexpr,
):  # fmt: skip
    """D[i, j] = |a|^2 + |b|^2 - 2 a.b over `length` columns, with a = x[i] - c and b = y[j] - c.

    The centre c is y's first row. While some pair cancels, the tile is redone about one of that
    pair's rows, from x and y in turn. A round settles all that row's pairs, and its whole cluster.

    Returns the tile, infinite just where it is not `wanted`, and whether x's rows are surely
    finite. SAME says that y is x.
    """
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    left, right = row_starts(x, rows, d, TILE), row_starts(y, columns, d, TILE)
    # Registers are short, so the sign bit of an entry says that it still lacks this segment.
    bits = tl.where(wanted, 0, INFINITE_BITS)
    finite = tl.full((), 1, tl.int1)
    for start in range(0, length, SEGMENT):
        bits = tl.where(bits < INFINITE_BITS, ~bits, bits)
        pair, from_x = tl.full((), 0, tl.int32), tl.full((), 0, tl.int1)
        while pair < TILE * TILE:
            row, column = tl.where(from_x, pair % TILE, -1), tl.where(from_x, -1, pair // TILE)
            centre = x + row.to(tl.int64) * d if from_x else y + column.to(tl.int64) * d
            end = start + extent(start, length, SEGMENT)
            products, x_norms, y_norms = _products_about(
                centre, left, right, start, end, TILE, DEPTH, SAME
            )
            finite &= tl.sum(x_norms * 0.0, 0) == 0
            norms = x_norms[:, None] + y_norms[None, :]
            part = norms - 2 * products
            # This is NaN, and so settles nothing, if a norm has overflowed.
            settled = (part - norms * _CANCELS >= 0) | (i == row) | (j == column)
            total = magnitude_bits(finite_or_nan((~bits).to(tl.float32, bitcast=True) + part))
            bits = tl.where((bits < 0) & settled, total, bits)
            first = tl.min(tl.where(bits < 0, j, TILE), 1)
            pair, from_x = tl.min(first * TILE + tl.arange(0, TILE), 0), ~from_x
    return bits.to(tl.float32, bitcast=True), finite
