"""Stores the matrix of squared distances, or the RBF kernel of them."""

import triton
import triton.language as tl
from torch import Tensor

from fastbdl.backends.triton.launching import ceil_div, launch, pick, split_span
from fastbdl.backends.triton.tiles import (
    DIRECT_COLUMNS,
    INFINITE_BITS,
    SEGMENT,
    direct_tile,
    extent,
    finite_or_nan,
    gram_tile,
    load_columns,
    load_precision,
    magnitude_bits,
    paired_distances,
    rbf,
    row_starts,
)

_LEAST_SPAN = 256
_MOST_SPAN = 256 * SEGMENT.value  # a float32 sum of this many segments loses at most 1e-5


@triton.jit
def _finish(distances, lengthscale):
    distances = finite_or_nan(distances)
    if lengthscale is not None:
        distances = rbf(distances, load_precision(lengthscale))
    return distances


@triton.jit(do_not_specialize=["n", "d"])
def _direct_distances(x, y, lengthscale, out, n, m, d, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """out[i, j] = sum_c (x[i, c] - y[j, c])^2, for d <= WIDTH."""
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(m, TILE)
    i = program // across * TILE + tl.arange(0, TILE)[:, None]
    j = program % across * TILE + tl.arange(0, TILE)[None, :]
    left = load_columns(x + i * d, i < n, d, WIDTH)
    right = load_columns(y + j * d, j < m, d, WIDTH)
    tile = _finish(direct_tile(left, right, WIDTH), lengthscale)
    tl.store(out + i * m + j, tile, (i < n) & (j < m))


@triton.jit(do_not_specialize=["n", "first"])
def _gram_distances(
    x, y, lengthscale, out, n, m, d, span, first,
    TILE: tl.constexpr, DEPTH: tl.constexpr, SYMMETRIC: tl.constexpr, SAME: tl.constexpr,
):  # fmt: skip
    """out[s, i, j] = |x[i] - y[j]|^2 over the s-th `span` of columns."""
    if SYMMETRIC:  # Each argument that goes unread frees registers.
        y, n, first = x, m, 0
    program, across = tl.program_id(0), tl.cdiv(m, TILE)
    row, column = (program // across).to(tl.int64) * TILE, (program % across).to(tl.int64) * TILE
    if SYMMETRIC and row > column:
        return
    split = tl.program_id(1).to(tl.int64)
    start = split * span
    rows, columns = extent(row, n, TILE), extent(column, m, TILE)
    x, y = x + row * d + start, y + column * d + start
    length = tl.minimum(d - start, span).to(tl.int32)
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    inside = (i < rows) & (j < columns)
    # Here x[i] may well be y[i], and each such pair would take a round of its own.
    diagonal = row + first == column
    wanted = inside & (~diagonal | (i < j if SYMMETRIC else i != j))
    if not SYMMETRIC:  # The diagonal's entries, in one register for the time of the products.
        count = tl.where(diagonal, tl.minimum(rows, columns), 0)
    tile, finite = gram_tile(x, y, wanted, rows, columns, d, length, TILE, DEPTH, SAME)

    out += split * n * m
    wanted = magnitude_bits(tile) != INFINITE_BITS  # as before, without holding registers meanwhile
    tile = _finish(tile, lengthscale)
    tl.store(out + (row + i) * m + column + j, tile, wanted)
    if SYMMETRIC:
        tl.store(out + (column + j) * m + row + i, tile, wanted)
    if diagonal if SYMMETRIC else count > 0:
        r, count = tl.arange(0, TILE), tl.minimum(rows, columns) if SYMMETRIC else count
        own = tl.full((TILE,), 0.0, tl.float32)
        if ~finite | (not SYMMETRIC):
            left, right = row_starts(x, count, d, TILE), row_starts(y, count, d, TILE)
            own = paired_distances(left, right, length, TILE, DEPTH)
        tl.store(out + (row + r) * m + column + r, _finish(own, lengthscale), r < count)


@triton.jit(do_not_specialize=["splits", "size"])
def _add_splits(parts, lengthscale, out, splits, size, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    """out[e] = sum_s parts[s, e], in float64 and in the same order for every entry."""
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.full((SPLITS, BLOCK), 0.0, tl.float64)
    for start in range(0, splits, SPLITS):
        split = start + tl.arange(0, SPLITS)[:, None].to(tl.int64)
        inside = (split < splits) & (entry < size)[None, :]
        total += tl.load(parts + split * size + entry[None, :], inside, 0.0).to(tl.float64)
    tl.store(out + entry, _finish(tl.sum(total, 0).to(tl.float32), lengthscale), entry < size)


def fill_matrix(
    x: Tensor, y: Tensor | None, lengthscale: Tensor | None, out: Tensor, first: int = 0
) -> Tensor:
    """`pair_matrix` into `out`. It is no slower if x repeats y from row `first`, a tile's edge."""
    other = x if y is None else y
    (n, d), m = x.shape, len(other)
    direct = d <= DIRECT_COLUMNS
    setting = pick("direct_distances", x, d) if direct else pick("gram", x, max(n, m))
    tiles = ceil_div(n, setting["TILE"]) * ceil_div(m, setting["TILE"])
    if direct:
        launch(_direct_distances, (tiles,), x, other, lengthscale, out, n, m, d, **setting)
        return out
    span = split_span(d, tiles if y is not None else ceil_div(tiles, 2), _LEAST_SPAN, _MOST_SPAN)
    splits = ceil_div(d, span)
    parts = out if splits == 1 else out.new_empty(splits, n, m)
    launch(
        _gram_distances, (tiles, splits),
        x, other, lengthscale if splits == 1 else None, parts, n, m, d, span, first,
        SYMMETRIC=y is None, SAME=y is None and tiles == 1, **setting,
    )  # fmt: skip
    if splits > 1:
        setting = pick("add_splits", x)
        grid = (ceil_div(n * m, setting["BLOCK"]),)
        launch(_add_splits, grid, parts, lengthscale, out, splits, n * m, **setting)
    return out
