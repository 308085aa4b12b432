"""The kernels of a chain of Linear layers: forward, backward, and the weights' gradients.

The layers come from a table, so one compiled kernel serves every architecture. `values`, `deltas`
and `ratios` are (particles, rows, width), with each layer's outputs at its own place in a row.

Given a `variance`, a layer's sums are drawn: z = W h + b + sqrt(v) e, with v = var_W h^2 + var_b.
`ratios` then holds dz/dv.

A program owns some rows of one particle. Alone on grid axis 1, it takes them through several
layers, and what it stores for the next layer stays in its cache. Otherwise the programs along that
axis share the units of a single layer. A narrow chain, whose layers each fit one tile, passes that
tile on in registers, and stores only what a backward pass or the head will read.
"""

import triton
import triton.language as tl

from fastbdl.backends.triton.activations import activate
from fastbdl.backends.triton.heads import finish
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
def _product(a, factor, b, wanted, depth, step, DEPTH: tl.constexpr):
    """sum_k a[i, k] factor[i, k] b[k * step, j], for (1, UNITS) pointers b.

    a and `factor` are (ROWS, 1) pointers, or else whole tiles that are zero past `depth`.
    """
    if a.shape[1] > 1:
        k = tl.arange(0, a.shape[1])[:, None]
        right = tl.load(b + k * step, (k < depth) & wanted, 0.0)
        total = tl.dot(a if factor is None else a * factor, right, input_precision="tf32x3")
    else:
        k = tl.arange(0, DEPTH)
        total = tl.full((a.shape[0], b.shape[1]), 0.0, tl.float32)
        for start in range(0, depth, DEPTH):
            inside = k < depth - start
            left = tl.load(a + start + k[None, :], inside[None, :], 0.0)
            if factor is not None:
                left *= tl.load(factor + start + k[None, :], inside[None, :], 0.0)
            places = b + (start + k[:, None]).to(tl.int64) * step
            right = tl.load(places, inside[:, None] & wanted, 0.0)
            total = tl.dot(left, right, total, input_precision="tf32x3")
    return total


@triton.jit
def _forward(
    h, index, start, values, deltas, ratios, weights, variance, noise, table, count, rows, width,
    ALIGN: tl.constexpr, UNITS: tl.constexpr, DEPTH: tl.constexpr, PLACED: tl.constexpr,
):  # fmt: skip
    """activation(h W^T + b) in a layer's units from `start`. `deltas` gets its slope.

    `values` gets it too: at the layer's place in a row if PLACED, or else at the row's start.
    """
    inputs, outputs, weight, bias, _source, place = _layer(table, index)
    inputs, weight = _round_up(inputs, ALIGN), _round_up(weight, ALIGN)
    details = table + index * _FIELDS + 6
    unit, kind = tl.load(details), tl.load(details + 1).to(tl.int32)
    argument = tl.load(details + 2).to(tl.int32).to(tl.float32, bitcast=True)
    r, u = tl.arange(0, h.shape[0])[:, None], start + tl.arange(0, UNITS)[None, :]
    wanted, inside = u < outputs, (u < _round_up(outputs, VECTOR)) & (r < count)
    matrix = weight + u.to(tl.int64) * inputs
    where = (place if PLACED else 0) + r.to(tl.int64) * width + u
    z = _product(h, None, weights + matrix, wanted, inputs, 1, DEPTH)
    z += tl.load(weights + bias + u, wanted & (bias >= 0), 0.0)
    if variance is not None:
        v = _product(h, h, variance + matrix, wanted, inputs, 1, DEPTH)
        v += tl.load(variance + bias + u, wanted & (bias >= 0), 0.0)
        e = tl.load(noise + (unit + u) * rows + r, wanted & (r < count), 0.0)
        if ratios is not None:
            flat = v < _LEAST_VARIANCE
            v = tl.where(flat, _LEAST_VARIANCE, v)
            tl.store(ratios + where, tl.where(flat, 0.0, 0.5 * e * tl.rsqrt(v)), inside)
        z += tl.sqrt(v) * e
    value, slope = activate(z, kind, argument)
    if values is not None:
        tl.store(values + where, value, inside)
    if deltas is not None:
        tl.store(deltas + where, slope, inside)
    return tl.where(wanted, value, 0.0)


@triton.jit
def _backward(
    delta, index, start, values, deltas, ratios, weights, variance, table, count, width,
    ROWS: tl.constexpr, UNITS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The deltas before a layer, from unit `start`: their slopes * (delta W).

    With a variance, 2 h ((delta * ratio) var_W) joins delta W. With no `delta`, it is read.
    """
    inputs, outputs, weight, _bias, source, place = _layer(table, index)
    after = row_starts(place, count, width, ROWS)
    r, u = tl.arange(0, ROWS)[:, None], start + tl.arange(0, UNITS)[None, :]
    wanted, inside = u < inputs, (u < _round_up(inputs, VECTOR)) & (r < count)
    where = source + r.to(tl.int64) * width + u
    left = deltas + after if delta is None else delta
    pull = _product(left, None, weights + weight + u, wanted, outputs, inputs, DEPTH)
    if variance is not None:
        matrix = variance + weight + u
        spread = _product(left, ratios + after, matrix, wanted, outputs, inputs, DEPTH)
        pull += 2 * tl.load(values + where, inside, 0.0) * spread
    pull *= tl.load(deltas + where, inside, 0.0)
    tl.store(deltas + where, pull, inside)
    return tl.where(wanted, pull, 0.0)


@triton.jit(
    do_not_specialize=[
        *("first", "last", "finishing", "top", "bottom", "rows", "width", "units"),
        *("x_step", "x_row", "step", "target_step", "result_step", "target", "result"),
    ]
)
def sweep(
    values, deltas, ratios, x, weights, variance, noise, table, target, result,
    first, last, finishing, top, bottom, rows, width, units, share,
    x_step: tl.int64, x_row, step: tl.int64, target_step: tl.int64, result_step,
    HEAD: tl.constexpr, LOG_SOFTMAX: tl.constexpr, ALIGN: tl.constexpr,
    ROWS: tl.constexpr, UNITS: tl.constexpr, DEPTH: tl.constexpr, LAST_UNITS: tl.constexpr,
):  # fmt: skip
    """Forward from layer `first` to `last`, the head if `finishing`, back from `top` to `bottom`.

    Either range may be empty. LAST_UNITS is the tile of a narrow chain's last layer, or else 0.
    Each step leads from one particle's part of a tensor to the next's. `noise` is (particles,
    units, rows). ALIGN divides the strides of x and the weights, and every W's place and inputs.
    """
    program, down = tl.program_id(0).to(tl.int64), tl.cdiv(rows, ROWS)
    particle, row = program // down, program % down * ROWS
    count, width, x_row = extent(row, rows, ROWS), _round_up(width, VECTOR), _round_up(x_row, ALIGN)
    x += particle * _round_up(x_step, ALIGN) + row * x_row
    weights += particle * _round_up(step, ALIGN)
    base = (particle * rows + row) * width
    values += base
    if deltas is not None:
        deltas += base
    if ratios is not None:
        ratios += base
    if noise is not None:
        noise += particle * units * rows + row
    share_of, sharers = tl.program_id(1) * UNITS, tl.num_programs(1) * UNITS
    PLACED: tl.constexpr = LAST_UNITS == 0 or deltas is not None

    if LAST_UNITS > 0:
        h = _forward(
            row_starts(x, count, x_row, ROWS), 0, 0, values if PLACED else None, deltas, ratios,
            weights, variance, noise, table, count, rows, width, ALIGN, UNITS, DEPTH, PLACED,
        )  # fmt: skip
        for index in range(1, last):
            h = _forward(
                h, index, 0, values if PLACED else None, deltas, ratios,
                weights, variance, noise, table, count, rows, width, ALIGN, UNITS, DEPTH, PLACED,
            )  # fmt: skip
        _forward(
            h, last, 0, values, deltas, ratios,
            weights, variance, noise, table, count, rows, width, ALIGN, LAST_UNITS, DEPTH, PLACED,
        )  # fmt: skip
        tl.debug_barrier()  # what follows reads what other threads stored
    else:
        for index in range(first, last + 1):
            _inputs, outputs, _weight, _bias, source, _place = _layer(table, index)
            origin, stride = x if index == 0 else values + source, x_row if index == 0 else width
            for start in range(share_of, outputs, sharers):
                _forward(
                    row_starts(origin, count, stride, ROWS), index, start, values, deltas, ratios,
                    weights, variance, noise, table, count, rows, width, ALIGN, UNITS, DEPTH, True,
                )  # fmt: skip
            tl.debug_barrier()

    if HEAD is not None:  # noqa: SIM102 (the first test is made while compiling)
        if finishing != 0:
            _inputs, classes, _weight, _bias, _source, place = _layer(table, last)
            labelled: tl.constexpr = HEAD == "errors" or HEAD == "cross-entropy"
            pitch = 1 if labelled else classes
            target += particle * target_step + row * pitch
            if result is not None:
                result += particle * result_step + (0 if HEAD == "errors" else program % down)
            finish(
                values, deltas, row_starts(place if PLACED else 0, count, width, ROWS),
                tl.arange(0, ROWS)[:, None] < count, row_starts(target, count, pitch, ROWS),
                result, classes, share, HEAD, LOG_SOFTMAX,
            )  # fmt: skip
            tl.debug_barrier()

    if deltas is not None and LAST_UNITS > 0:
        delta = _backward(
            None, top, 0, values, deltas, ratios,
            weights, variance, table, count, width, ROWS, UNITS, LAST_UNITS,
        )  # fmt: skip
        for done in range(1, top):
            delta = _backward(
                delta, top - done, 0, values, deltas, ratios,
                weights, variance, table, count, width, ROWS, UNITS, DEPTH,
            )  # fmt: skip
    elif deltas is not None:
        for done in range(top + 1 - bottom):
            inputs = tl.load(table + (top - done) * _FIELDS).to(tl.int32)
            for start in range(share_of, inputs, sharers):
                _backward(
                    None, top - done, start, values, deltas, ratios,
                    weights, variance, table, count, width, ROWS, UNITS, DEPTH,
                )  # fmt: skip
            tl.debug_barrier()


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
