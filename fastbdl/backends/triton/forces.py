"""Sums the forces of `laws.py`: for few columns, for few particles, and for many of both.

The kernels take the same first arguments. If `mirrored`, g[j, i] counts as well as g[i, j]. With
STEIN the ratio counts twice, and a program stores one float64 in place of its forces: their product
with their rows' scores, plus its pairs' traces.
"""

import triton
import triton.language as tl

from fastbdl.backends.triton.laws import close_limit, factors, is_close, read, stein_trace
from fastbdl.backends.triton.tiles import (
    direct_tile,
    extent,
    finite_or_nan,
    load_columns,
    load_precision,
)

# Terms in one float32 sum, each from DEPTH particles. That loses at most 4e-6.
CHUNKS = tl.constexpr(128)


@triton.jit(do_not_specialize=["n", "m", "d", "mirrored"])
def direct_forces(
    x, y, score, lengthscale, matrix, grad, out, n, m, d,
    matrix_row, matrix_column, grad_row, grad_column, mirrored, scale,
    LAW: tl.constexpr, STEIN: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """out[i] = scale sum_j weight (score[j] + ratio (x[i] - y[j])), for d <= WIDTH.

    With no matrix, the distances come from the same differences and are never stored.
    """
    strides = (matrix_row, matrix_column, grad_row, grad_column)
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    precision = 1.0 if lengthscale is None else load_precision(lengthscale)
    own = load_columns(x + i * d, i < n, d, WIDTH)
    totals = ()
    for _ in tl.static_range(WIDTH):
        totals += (tl.full((ROWS, 1), 0.0, tl.float64),)
    stein = tl.full((ROWS, 1), 0.0, tl.float64)
    for begin in range(0, m, CHUNKS * DEPTH):
        sums = ()
        for _ in tl.static_range(WIDTH):
            sums += (tl.full((ROWS, DEPTH), 0.0, tl.float32),)
        traces = tl.full((ROWS, DEPTH), 0.0, tl.float32)
        for start in range(0, extent(begin, m, CHUNKS * DEPTH), DEPTH):
            j = begin + start + tl.arange(0, DEPTH)[None, :].to(tl.int64)
            others = load_columns(y + j * d, j < m, d, WIDTH)
            if matrix is None:
                entry, g = finite_or_nan(direct_tile(own, others, WIDTH)), 0.0
                scores = load_columns(score + j * d, j < m, d, WIDTH)
            else:
                entry, g = read(matrix, grad, strides, mirrored, i, j, (i < n) & (j < m))
            weight, ratio = factors(entry, g, j < m, precision, LAW)
            if STEIN:
                traces += stein_trace(entry, weight, ratio, d, LAW)
                ratio *= 2
            updated = ()
            for c in tl.static_range(WIDTH):
                force = ratio * (own[c] - others[c])
                if matrix is None:
                    force += scores[c]
                updated += (sums[c] + weight * force,)
            sums = updated
        widened = ()
        for c in tl.static_range(WIDTH):
            widened += (totals[c] + tl.sum(sums[c], 1, keep_dims=True).to(tl.float64),)
        totals = widened
        if STEIN:
            stein += tl.sum(traces, 1, keep_dims=True).to(tl.float64)
    if STEIN:
        own_scores = load_columns(score + i * d, i < n, d, WIDTH)
        for c in tl.static_range(WIDTH):
            stein += totals[c] * own_scores[c].to(tl.float64)
        tl.store(out + tl.program_id(0), tl.sum(tl.sum(tl.where(i < n, stein, 0.0), 1), 0))
    else:
        for c in tl.static_range(WIDTH):
            tl.store(out + i * d + c, (totals[c] * scale).to(tl.float32), (i < n) & (c < d))


@triton.jit
def _add_products(forces, weight, y, score, offsets, present, centre, push, LAW: tl.constexpr):
    """forces + weight @ score + slope @ (centre - y) * push, and the slope over `push`."""
    values = tl.where(present, (centre - tl.load(y + offsets, present, 0.0)) * push, 0.0)
    if LAW == "rbf":
        values += tl.load(score + offsets, present, 0.0)
    elif LAW == "imq":
        scores = tl.load(score + offsets, present, 0.0)
        forces = tl.dot(weight, scores, forces, input_precision="tf32x3")
        weight = weight * weight * weight
    return tl.dot(weight, values, forces, input_precision="tf32x3"), weight


@triton.jit(do_not_specialize=["n", "mirrored", "first"])
def product_forces(
    x, y, score, lengthscale, matrix, grad, out, n, m, d,
    matrix_row, matrix_column, grad_row, grad_column, mirrored, scale, span, first, unfinished,
    LAW: tl.constexpr, STEIN: tl.constexpr, DRAFT: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """out[s, i] = scale (weight @ score - slope @ (y - c) + sum_j slope (x[i] - c)) over span s.

    The slope is weight * ratio, and the centre c is the span's first row of y. Pairs that would
    cancel are left out, and then added about centres of their own. x[i] may well be y[first + i],
    so that pair comes from its direct difference. Given a score, it is so wherever y has that row.

    A DRAFT never adds the pairs that it leaves out, which frees registers for wider tiles. It marks
    their rows and span as `unfinished`, and the next launch redoes only those.
    """
    strides = (matrix_row, matrix_column, grad_row, grad_column)
    program, down = tl.program_id(0).to(tl.int64), tl.cdiv(n, ROWS)
    row, column = program % down * ROWS, program // down * COLUMNS
    split = tl.program_id(1).to(tl.int64)
    if unfinished is not None:
        unfinished += split * down + program % down
        if not DRAFT and tl.load(unfinished) == 0:
            return
    begin = split * span
    rows, count = extent(row, n, ROWS), tl.minimum(m - begin, span).to(tl.int32)
    r, k, c = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH), tl.arange(0, COLUMNS)[None, :]
    own_row = tl.minimum(r, rows - 1)
    i, filled = row + own_row, c < extent(column, d, COLUMNS)
    itself = tl.maximum(tl.minimum(row + first - begin, span), -ROWS).to(tl.int32) + own_row
    offsets = k[:, None].to(tl.int64) * d + c
    y += begin * d + column
    if score is not None:
        score += begin * d + column

    precision = 1.0 if lengthscale is None else load_precision(lengthscale)
    push = 2 * precision if STEIN else precision
    centre = tl.load(y + c, filled, 0.0)
    limit = close_limit(tl.load(matrix + i * matrix_row + begin * matrix_column), LAW)
    forces = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    mass = tl.full((ROWS, DEPTH), 0.0, tl.float32)
    left_out, traces = mass, tl.full((ROWS, 1), 0.0, tl.float32)
    for start in range(0, count, DEPTH):
        j = start + k[None, :]
        entry, g = read(matrix, grad, strides, mirrored, i, begin + j, j < count)
        weight, ratio = factors(entry, g, j < count, precision, LAW)
        if STEIN:
            traces += tl.sum(stein_trace(entry, weight, ratio, d, LAW), 1, keep_dims=True)
        weight = tl.where(j == itself, 0.0, weight)
        close = is_close(entry, limit, LAW)
        left_out += tl.where(close, tl.abs(weight), 0.0)
        forces, slope = _add_products(
            forces, tl.where(close, 0.0, weight), y, score, tl.cast(start, tl.int64) * d + offsets,
            filled & (k[:, None] < count - start), centre, push, LAW,
        )  # fmt: skip
        mass += slope
    if STEIN:
        trace = tl.sum(tl.where(r < rows, traces, 0.0).to(tl.float64))
    own = tl.load(x + i * d + column + c, filled, 0.0)
    forces += tl.sum(mass, 1, keep_dims=True) * ((own - centre) * push)

    missing = tl.sum(tl.sum(left_out, 1), 0)
    if DRAFT:
        tl.store(unfinished, missing, column == 0)
    elif missing != 0:
        for start in range(0, count, DEPTH):
            j = start + k[None, :]
            entry, g = read(matrix, grad, strides, mirrored, i, begin + j, j < count)
            left = (j < count) & (j != itself) & is_close(entry, limit, LAW)
            pending, ratio = factors(entry, g, left, precision, LAW)
            # A round settles the pairs of its centre, and with them those of its whole cluster.
            pivot = tl.min(tl.min(tl.where(pending != 0, j, count), 1), 0)
            while pivot < count:
                near = tl.load(y + pivot.to(tl.int64) * d + c, filled, 0.0)
                reach = tl.load(matrix + i * matrix_row + (begin + pivot) * matrix_column)
                later = is_close(entry, close_limit(reach, LAW), LAW) & (j != pivot)
                forces, slope = _add_products(
                    forces, tl.where(later, 0.0, pending), y, score,
                    tl.cast(start, tl.int64) * d + offsets,
                    filled & (k[:, None] < count - start), near, push, LAW,
                )  # fmt: skip
                forces += tl.sum(slope, 1, keep_dims=True) * ((own - near) * push)
                pending = tl.where(later, pending, 0.0)
                pivot = tl.min(tl.min(tl.where(pending != 0, j, count), 1), 0)

    meets = (itself >= 0) & (itself < count)
    self_entry, self_g = read(matrix, grad, strides, mirrored, i, i + first, meets)
    self_weight, _ = factors(self_entry, self_g, meets, precision, LAW)
    if score is None:
        twin = tl.load(y + tl.where(meets, itself, 0).to(tl.int64) * d + c, filled, 0.0)
        forces += self_weight * ((own - twin) * push)
    else:
        own_score = tl.load(score + (i + first - begin) * d + c, filled & (STEIN | meets), 0.0)
        forces += self_weight * own_score
    if STEIN:
        by_row = tl.sum((forces * own_score).to(tl.float64), 1, keep_dims=True)
        stein = tl.sum(tl.where(r < rows, by_row, 0.0)) + tl.where(column == 0, trace, 0.0)
        tl.store(out + split * tl.num_programs(0) + program, stein)
    else:
        tl.store(out + (split * n + row + r) * d + column + c, forces * scale, filled & (r < rows))


@triton.jit(do_not_specialize=["n", "m", "mirrored"])
def few_forces(
    x, y, score, lengthscale, matrix, grad, out, n, m, d,
    matrix_row, matrix_column, grad_row, grad_column, mirrored, scale, span,
    LAW: tl.constexpr, STEIN: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """As `product_forces`, for n, m <= TILE and a `span` of columns.

    The weights stay on the chip while the columns stream past, once for each cluster. Every tile
    is transposed, because a tensor core's first dimension is its long one.
    """
    strides = (matrix_row, matrix_column, grad_row, grad_column)
    begin = tl.program_id(0).to(tl.int64) * span
    length = tl.minimum(d - begin, span).to(tl.int32)
    i, j = tl.arange(0, TILE)[None, :], tl.arange(0, TILE)[:, None]
    c = tl.arange(0, COLUMNS)[:, None]
    row, inside = tl.minimum(i, n - 1).to(tl.int64), (i < n) & (j < m)
    precision = 1.0 if lengthscale is None else load_precision(lengthscale)
    push = 2 * precision if STEIN else precision
    entry, g = read(matrix, grad, strides, mirrored, row, j.to(tl.int64), inside)
    weight, ratio = factors(entry, g, inside, precision, LAW)
    self_weight = tl.sum(tl.where(i == j, weight, 0.0), 0, keep_dims=True)
    if STEIN:
        trace = tl.sum(stein_trace(entry, weight, ratio, d, LAW).to(tl.float64))
        by_row = tl.full((1, TILE), 0.0, tl.float64)

    pending = tl.where(i == j, 0.0, weight)
    pivot = tl.full((), 0, tl.int32)
    while pivot < TILE:
        limit = close_limit(
            tl.load(matrix + row * matrix_row + pivot.to(tl.int64) * matrix_column), LAW
        )
        later = is_close(entry, limit, LAW) & (j != pivot)
        weight = tl.where(later, 0.0, pending)
        slope = weight * weight * weight if LAW == "imq" else weight
        mass = tl.sum(slope, 0, keep_dims=True)
        # Only the first round has pivot 0, since a round leaves nothing in its pivot's column.
        share = tl.where(pivot == 0, self_weight, 0.0)
        stein = tl.full((COLUMNS, TILE), 0.0, tl.float32)
        for start in range(0, length, COLUMNS):
            column, filled = begin + start + c, c < length - start
            centre = tl.load(y + pivot.to(tl.int64) * d + column, filled, 0.0)
            other = tl.load(y + tl.minimum(i, m - 1).to(tl.int64) * d + column, filled, 0.0)
            values = (centre - other) * push
            if score is None:
                own = tl.load(x + row * d + column, filled, 0.0)
                forces = mass * ((own - centre) * push) + share * ((own - other) * push)
            else:
                scores = tl.load(score + row * d + column, filled, 0.0)
                forces = share * scores - mass * values
                if LAW == "rbf":
                    values += scores
                else:
                    forces = tl.dot(scores, weight, forces, input_precision="tf32x3")
            forces = tl.dot(values, slope, forces, input_precision="tf32x3")
            if STEIN:
                stein += forces * scores
            else:
                target, filled = out + row * d + column, filled & (i < n)
                tl.store(
                    target, forces * scale + tl.load(target, filled & (pivot > 0), 0.0), filled
                )
        if STEIN:
            by_row += tl.sum(stein.to(tl.float64), 0, keep_dims=True)
        pending = tl.where(later, pending, 0.0)
        pivot = tl.min(tl.min(tl.where(pending != 0, j, TILE), 1), 0)
        tl.debug_barrier()  # the next round reads what other threads may have stored
    if STEIN:
        tl.store(out + tl.program_id(0), tl.sum(by_row) + tl.where(begin == 0, trace, 0.0))
