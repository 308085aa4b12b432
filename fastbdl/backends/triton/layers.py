"""The kernels of a chain of Linear layers: forward, backward, and the weights' gradients.

The layers come from a table, so one compiled kernel serves every architecture. `values`, `deltas`
and `ratios` are (particles, rows, width), with each layer's outputs at its own place in a row.

Given a `variance`, a layer's sums are drawn: z = W h + b + sqrt(v) e, with v = var_W h^2 + var_b.
`ratios` then holds dz/dv.

A program owns some rows of one particle. Alone on grid axis 1, it takes them through several
layers, and what it stores for the next layer stays in its cache. Otherwise the programs along that
axis share the units of a single layer.
"""

import triton
import triton.language as tl

from fastbdl.backends.triton.activations import activate
from fastbdl.backends.triton.tiles import extent, row_starts

# A layer's row in the table. `network.py` fills it.
FIELDS = ("inputs", "outputs", "weight", "bias", "source", "place", "unit", "kind", "argument")
_FIELDS = tl.constexpr(len(FIELDS))
VECTOR = tl.constexpr(4)  # values in the widest load. Each layer's outputs are padded to it.
_LEAST_VARIANCE = tl.constexpr(1e-36)


@triton.jit
def _round_up(value, MULTIPLE: tl.constexpr):
    """Even where this changes nothing, it tells the compiler that it may move whole vectors."""
    return (value + (MULTIPLE - 1)) // MULTIPLE * MULTIPLE


@triton.jit
def _layer(table, index):
    """Inputs and outputs; W and b in the flat vector; the inputs and the outputs in a row."""
    row = table + index * _FIELDS
    inputs, outputs = tl.load(row).to(tl.int32), tl.load(row + 1).to(tl.int32)
    source, place = _round_up(tl.load(row + 4), VECTOR), _round_up(tl.load(row + 5), VECTOR)
    return inputs, outputs, tl.load(row + 2), tl.load(row + 3), source, place


@triton.jit
def _own_rows(rows, ROWS: tl.constexpr):
    """This program's particle, its first row, and how many rows it has."""
    program, down = tl.program_id(0).to(tl.int64), tl.cdiv(rows, ROWS)
    row = program % down * ROWS
    return program // down, row, extent(row, rows, ROWS)


@triton.jit
def _product(a, factor, b, wanted, depth, step, DEPTH: tl.constexpr):
    """sum_k a[i, k] factor[i, k] b[k * step, j], from (ROWS, 1) and (1, UNITS) pointers."""
    k = tl.arange(0, DEPTH)
    total = tl.full((a.shape[0], b.shape[1]), 0.0, tl.float32)
    for start in range(0, depth, DEPTH):
        inside = k < depth - start
        left = tl.load(a + start + k[None, :], inside[None, :], 0.0)
        if factor is not None:
            left *= tl.load(factor + start + k[None, :], inside[None, :], 0.0)
        right = tl.load(b + (start + k[:, None]).to(tl.int64) * step, inside[:, None] & wanted, 0.0)
        total = tl.dot(left, right, total, input_precision="tf32x3")
    return total


@triton.jit(do_not_specialize=["first", "last", "rows", "width", "x_step", "step", "units"])
def forward(
    values, deltas, ratios, x, weights, variance, noise, table,
    first, last, rows, width, x_step: tl.int64, step: tl.int64, units,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """values = activation(h W^T + b) for layers `first` to `last`; `deltas` gets its slope.

    `x_step` and `step` lead from one particle's x and weights to the next's. `noise` is
    (particles, units, rows). ALIGN divides every step, every layer's inputs and every W's place.
    """
    particle, row, count = _own_rows(rows, ROWS)
    width = _round_up(width, VECTOR)
    x += particle * _round_up(x_step, ALIGN)
    weights += particle * _round_up(step, ALIGN)
    base = (particle * rows + row) * width
    r = tl.arange(0, ROWS)[:, None]
    for index in range(first, last + 1):
        inputs, outputs, weight, bias, source, place = _layer(table, index)
        inputs, weight = _round_up(inputs, ALIGN), _round_up(weight, ALIGN)
        details = table + index * _FIELDS + 6
        unit, kind = tl.load(details), tl.load(details + 1).to(tl.int32)
        argument = tl.load(details + 2).to(tl.int32).to(tl.float32, bitcast=True)
        origin = x + row * inputs if index == 0 else values + base + source
        h = row_starts(origin, count, tl.where(index == 0, inputs, width), ROWS)
        for start in range(tl.program_id(1) * UNITS, outputs, tl.num_programs(1) * UNITS):
            u = start + tl.arange(0, UNITS)[None, :]
            wanted, inside = u < outputs, (u < _round_up(outputs, VECTOR)) & (r < count)
            matrix = weight + u.to(tl.int64) * inputs
            where = base + place + r.to(tl.int64) * width + u
            z = _product(h, None, weights + matrix, wanted, inputs, 1, DEPTH)
            z += tl.load(weights + bias + u, wanted & (bias >= 0), 0.0)
            if variance is not None:
                v = _product(h, h, variance + matrix, wanted, inputs, 1, DEPTH)
                v += tl.load(variance + bias + u, wanted & (bias >= 0), 0.0)
                draws = noise + (particle * units + unit + u) * rows + row
                e = tl.load(draws + r, wanted & (r < count), 0.0)
                if ratios is not None:
                    flat = v < _LEAST_VARIANCE
                    v = tl.where(flat, _LEAST_VARIANCE, v)
                    tl.store(ratios + where, tl.where(flat, 0.0, 0.5 * e * tl.rsqrt(v)), inside)
                z += tl.sqrt(v) * e
            value, slope = activate(z, kind, argument)
            tl.store(values + where, value, inside)
            if deltas is not None:
                tl.store(deltas + where, slope, inside)
        tl.debug_barrier()  # the next layer reads what other threads stored


@triton.jit(do_not_specialize=["first", "last", "rows", "width", "step"])
def backward(
    values, deltas, ratios, weights, variance, table, first, last, rows, width, step: tl.int64,
    ROWS: tl.constexpr, UNITS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """For layers `last` down to `first`: the deltas before = their slopes * (delta W).

    With a variance, 2 h ((delta * ratio) var_W) joins delta W.
    """
    particle, row, count = _own_rows(rows, ROWS)
    width = _round_up(width, VECTOR)
    weights += particle * step
    base = (particle * rows + row) * width
    r = tl.arange(0, ROWS)[:, None]
    for done in range(last + 1 - first):
        inputs, outputs, weight, _bias, source, place = _layer(table, last - done)
        after = row_starts(base + place, count, width, ROWS)
        for start in range(tl.program_id(1) * UNITS, inputs, tl.num_programs(1) * UNITS):
            u = start + tl.arange(0, UNITS)[None, :]
            wanted, inside = u < inputs, (u < _round_up(inputs, VECTOR)) & (r < count)
            where = base + source + r.to(tl.int64) * width + u
            pull = _product(
                deltas + after, None, weights + weight + u, wanted, outputs, inputs, DEPTH
            )
            if variance is not None:
                spread = _product(
                    deltas + after,
                    ratios + after,
                    variance + weight + u,
                    wanted,
                    outputs,
                    inputs,
                    DEPTH,
                )
                pull += 2 * tl.load(values + where, inside, 0.0) * spread
            tl.store(deltas + where, pull * tl.load(deltas + where, inside, 0.0), inside)
        tl.debug_barrier()  # the next layer reads what other threads stored


@triton.jit(do_not_specialize=["first", "rows", "width", "n", "d", "span", "add"])
def weight_gradients(
    values, deltas, ratios, x, table, grad, first, rows, width, n, d: tl.int64, span, add,
    TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """grad[s, particle] (+)= delta^T h for W and sum(delta) for b, over the s-th `span` of rows.

    Given `ratios`, the variances' gradient: of delta * ratio and h^2. A program has one tile of
    layer `first` + its place on grid axis 1, so the layers of one launch must share no weights.
    """
    index, program = first + tl.program_id(1), tl.program_id(0)
    inputs, outputs, weight, bias, source, place = _layer(table, index)
    particle, tile = (program % n).to(tl.int64), program // n
    across = tl.cdiv(inputs, TILE)
    if tile // across * TILE >= outputs:
        return
    u = tile // across * TILE + tl.arange(0, TILE)[:, None]
    c = tile % across * TILE + tl.arange(0, TILE)[None, :]
    split = tl.program_id(2).to(tl.int64)
    row = split * span
    count = tl.minimum(rows - row, span).to(tl.int32)
    base = (particle * rows + row) * width
    h = x + row * inputs if index == 0 else values + base + source
    stride = tl.where(index == 0, inputs, width)

    k = tl.arange(0, DEPTH)
    total = tl.full((TILE, TILE), 0.0, tl.float32)
    sums = tl.full((TILE, DEPTH), 0.0, tl.float32)
    for start in range(0, count, DEPTH):
        r, inside = (start + k).to(tl.int64), k < count - start
        where, mask = base + place + r[None, :] * width + u, inside[None, :] & (u < outputs)
        left = tl.load(deltas + where, mask, 0.0)
        right = tl.load(h + r[:, None] * stride + c, inside[:, None] & (c < inputs), 0.0)
        if ratios is not None:
            left, right = left * tl.load(ratios + where, mask, 0.0), right * right
        total = tl.dot(left, right, total, input_precision="tf32x3")
        sums += left

    grad += (split * n + particle) * d
    _write(grad + weight + u.to(tl.int64) * inputs + c, total, (u < outputs) & (c < inputs), add)
    if (bias >= 0) & (tile % across == 0):
        by_unit = tl.sum(sums, 1, keep_dims=True)
        _write(grad + bias + u, by_unit, u < outputs, add)


@triton.jit
def _write(target, value, mask, add):
    if add != 0:
        value += tl.load(target, mask, 0.0)
        tl.debug_barrier()  # several threads may hold one entry, and only one of them stores it
    tl.store(target, value, mask)
