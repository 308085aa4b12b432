"""The exact median of the distances, decided on the device.

Non-negative floats sort as their bits do, so the search runs on integer keys. A few keys are
bisected in registers. Of many, a sample brackets the median; then each pass counts the keys below a
window and bins those inside it, and narrows the window to the bin that holds the median. A fixed
number of passes is launched, enough even if the bracket misses; those not needed return at once.
Counts are integers, so the order of the atomic additions changes nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbdl.backends.triton.distances import fill_matrix
from fastbdl.backends.triton.launching import PROGRAMS, SETTINGS, ceil_div, launch, pick
from fastbdl.backends.triton.tiles import (
    direct_tile,
    extent,
    gram_tile,
    load_columns,
    magnitude_bits,
    paired_distances,
)

_FEW = max(SETTINGS["median_of_few"])
_PASSES = 3  # one on the bracket, and two of at least 16 bits on whatever it missed
_LARGEST = tl.constexpr(0x7F7FFFFF)  # the key of the largest finite float, which also pads tiles

# A pass's row of int64 state, all zero at first: its window, then what it counts.
_LOW = tl.constexpr(0)
_SIZE = tl.constexpr(1)  # 0 once the median is known
_SHIFT = tl.constexpr(2)  # a bin spans 2^shift keys
_ZEROS = tl.constexpr(3)
_BELOW = tl.constexpr(4)
_NEXT = tl.constexpr(5)  # _LARGEST less the gap between the window and the next key
_TOP = tl.constexpr(6)  # the greatest key
_BINS = tl.constexpr(16)


@triton.jit
def _keys(distances, inside):
    return tl.where(inside, magnitude_bits(distances), _LARGEST)


@triton.jit
def _middle_ranks(zeros, pairs):
    """The ranks of the two middle distances, or of the positive ones if the median is zero."""
    skipped = tl.where(zeros > pairs // 2, zeros, 0)
    return skipped + (pairs - skipped - 1) // 2, skipped + (pairs - skipped) // 2


@triton.jit
def _store_median(out, lower, upper, zeros, pairs, top):
    """The mean of two keys' roots, 0 if all distances are, and NaN if any is not finite."""
    lower = tl.sqrt_rn(lower.to(tl.int32).to(tl.float32, bitcast=True))
    upper = tl.sqrt_rn(upper.to(tl.int32).to(tl.float32, bitcast=True))
    median = tl.where(zeros == pairs, 0.0, (lower + upper) * 0.5)
    tl.store(out, tl.where(top > _LARGEST, float("nan"), median))


@triton.jit
def _select(keys, first_rank, second_rank):
    """The keys of two ranks, among fewer than 2^15, found a bit at a time."""
    first, second = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    bit = tl.full((), 1 << 30, tl.int32)
    for _ in range(31):
        # Both counts share one reduction, which is what a step costs.
        below = tl.sum((keys < first + bit).to(tl.int32) + tl.where(keys < second + bit, 65536, 0))
        first += tl.where(below % 65536 <= first_rank, bit, 0)
        second += tl.where(below // 65536 <= second_rank, bit, 0)
        bit = bit >> 1
    return first, second


@triton.jit
def _open_window(state, low, high, bits):
    """Ask a pass to share the keys from `low` to `high` among at most 2^bits bins."""
    shifts = tl.arange(0, 32)
    tl.store(state + _LOW, low)
    tl.store(state + _SIZE, high - low + 1)
    tl.store(state + _SHIFT, tl.sum(((high - low) >> bits >> shifts != 0).to(tl.int32), 0))


@triton.jit(do_not_specialize=["n"])
def _median_of_few(distances, out, n, PAIRS: tl.constexpr):
    """The median of sqrt(distances[i, j]) over the pairs i != j, of which there are few."""
    # On a circle, each row pairs with its next, then with its next but one, and so on.
    pair = tl.arange(0, PAIRS)
    i, inside = pair % n, pair < n * (n - 1) // 2
    keys = _keys(tl.load(distances + i * n + (i + 1 + pair // n) % n, inside, 0.0), inside)
    zeros, pairs = tl.sum((keys == 0).to(tl.int32), 0), n * (n - 1) // 2
    lower_rank, upper_rank = _middle_ranks(zeros, pairs)
    lower, upper = _select(keys, lower_rank, upper_rank)
    _store_median(out, lower, upper, zeros, pairs, tl.max(keys, 0))


@triton.jit(do_not_specialize=["n", "d"])
def _sample_pairs(x, distances, out, n, d, PAIRS: tl.constexpr, DEPTH: tl.constexpr):
    """out[p] = |x[i] - x[j]|^2 for fixed pseudo-random pairs i != j."""
    p = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    # Multiples of two irrationals spread evenly over the square (the plastic number's sequence).
    i = (p.to(tl.int64) * 3242174889 & 0xFFFFFFFF) * n >> 32
    j = (i + 1 + ((p.to(tl.int64) * 2447445414 & 0xFFFFFFFF) * (n - 1) >> 32)) % n
    if distances is None:
        values = paired_distances(x + i[:, None] * d, x + j[:, None] * d, d, PAIRS, DEPTH)
    else:
        values = tl.load(distances + i * n + j)
    tl.store(out + p, values)


@triton.jit(do_not_specialize=["bits"])
def _bracket(sample, state, bits, SAMPLES: tl.constexpr):
    """Open the first window: 3.5 standard errors on each side of the sample's median."""
    keys = _keys(tl.load(sample + tl.arange(0, SAMPLES)), True)
    middle, _ = _middle_ranks(tl.sum((keys == 0).to(tl.int32), 0), SAMPLES)
    margin: tl.constexpr = int(1.75 * SAMPLES**0.5)
    low, high = _select(keys, middle - margin, middle + margin)
    low = tl.minimum(tl.maximum(low, 1), _LARGEST)
    _open_window(state, low, tl.minimum(tl.maximum(high, low), _LARGEST), bits)


@triton.jit
def _is_negative(value):
    """0 or 1, by a shift: a comparison would take one of a thread's few predicates."""
    return (value.to(tl.uint32, bitcast=True) >> 31).to(tl.int32, bitcast=True)


@triton.jit
def _fold(zeros, below, through, gap, top):
    """Tiles of tallies as one number each."""
    return (
        tl.sum(tl.sum(zeros, 1).to(tl.int64), 0),
        tl.sum(tl.sum(below, 1).to(tl.int64), 0),
        tl.sum(tl.sum(through, 1).to(tl.int64), 0),
        tl.min(tl.min(gap, 1), 0),
        tl.max(tl.max(top, 1), 0),
    )


@triton.jit(do_not_specialize=["n"])
def _count_window(
    x, distances, state, n, d,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Count ROWS rows' distances to earlier rows: below, inside and above the window."""
    size = tl.load(state + _SIZE).to(tl.int32)
    if size == 0:
        return
    low, shift = tl.load(state + _LOW).to(tl.int32), tl.load(state + _SHIFT).to(tl.int32)
    # The longest programs start first.
    row = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * ROWS
    rows = extent(row, n, ROWS)
    i, j = tl.arange(0, ROWS)[None, :], tl.arange(0, TILE)[:, None]
    later = tl.where(i < rows, i, -n).to(tl.int32)
    if distances is None and WIDTH > 0:
        own = load_columns(x + (row + i) * d, i < rows, d, WIDTH)
    # Tallies stay tiles until the end, except beside a product, which needs the registers.
    top = tl.full((TILE, ROWS), 0, tl.int32)
    zeros, below, through, gap = top, top, top, tl.full((TILE, ROWS), _LARGEST, tl.uint32)
    if WIDTH == 0:
        zeros, below, through, gap, top = _fold(zeros, below, through, gap, top)
    for band in range(tl.program_id(1), tl.cdiv(row + rows, TILE), tl.num_programs(1)):
        column = tl.cast(band, tl.int64) * TILE
        columns = extent(column, n, TILE)
        inside = j + (column - row).to(tl.int32) < later
        if distances is not None:
            tile = tl.load(distances + (row + i) * n + column + j, inside, 0.0)
        elif WIDTH > 0:
            others = load_columns(x + (column + j) * d, j < columns, d, WIDTH)
            tile = direct_tile(own, others, WIDTH)
        else:
            tile, _ = gram_tile(
                x + column * d, x + row * d, inside, columns, rows, d, d, TILE, DEPTH, False
            )
        keys = _keys(tile, inside)
        offset = keys - low
        # Ties that hold the median lie on the window's first key, and would queue at one address.
        # So that key is tallied, not binned. As unsigned numbers, negative ones are out of range.
        binned = (offset - 1).to(tl.uint32, bitcast=True) < (size - 1).to(tl.uint32, bitcast=True)
        tl.atomic_add(state + _BINS + (offset >> shift), 1, binned, sem="relaxed")
        beyond = (offset - size).to(tl.uint32, bitcast=True)
        tally = _is_negative(keys - 1), _is_negative(offset), _is_negative(offset - 1), beyond, keys
        if WIDTH == 0:
            tally = _fold(tally[0], tally[1], tally[2], tally[3], tally[4])
        zeros, below, through = zeros + tally[0], below + tally[1], through + tally[2]
        gap, top = tl.minimum(gap, tally[3]), tl.maximum(top, tally[4])
    if WIDTH > 0:
        zeros, below, through, gap, top = _fold(zeros, below, through, gap, top)
    tl.atomic_add(state + _ZEROS, zeros, sem="relaxed")
    tl.atomic_add(state + _BELOW, below, sem="relaxed")
    tl.atomic_add(state + _BINS, through - below, sem="relaxed")
    tl.atomic_max(state + _NEXT, -gap.to(tl.int64) + _LARGEST, sem="relaxed")
    tl.atomic_max(state + _TOP, top.to(tl.int64), sem="relaxed")


@triton.jit(do_not_specialize=["n", "bits"])
def _narrow_window(state, next_state, out, n, bits, BLOCK: tl.constexpr):
    """From one pass's counts, store the median or else open the next pass's window."""
    size = tl.load(state + _SIZE)
    if size == 0:
        return
    low, shift = tl.load(state + _LOW), tl.load(state + _SHIFT)
    zeros, below, top = tl.load(state + _ZEROS), tl.load(state + _BELOW), tl.load(state + _TOP)
    pairs = n.to(tl.int64) * (n - 1) // 2
    lower_rank, upper_rank = _middle_ranks(zeros, pairs)
    # The lower one may be the last zero, which no window holds.
    rank = tl.maximum(lower_rank, zeros)

    bins = (((size - 1) >> shift) + 1).to(tl.int32)
    seen, first, second = below, tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    for start in range(0, bins, BLOCK):
        index = start + tl.arange(0, BLOCK)
        counts = tl.load(state + _BINS + index, index < bins, 0)
        through = seen + tl.cumsum(counts, 0)
        first += tl.sum(((through <= rank) & (index < bins)).to(tl.int32), 0)
        second += tl.sum(((through <= upper_rank) & (index < bins)).to(tl.int32), 0)
        seen += tl.sum(counts, 0)

    found = (rank >= below) & (first < bins)
    if (found & (shift == 0)) | (zeros == pairs) | (top > _LARGEST):
        gap = -tl.load(state + _NEXT) + _LARGEST
        lower = tl.where(lower_rank < zeros, 0, low + first)
        upper = tl.where(second < bins, low + second, low + size + gap)
        _store_median(out, lower, upper, zeros, pairs, top)
    else:
        edge = low + (first.to(tl.int64) << shift)
        begin = tl.where(found, edge, tl.where(rank < below, 1, low + size))
        end = tl.where(rank < below, low - 1, _LARGEST)
        end = tl.where(
            found, tl.minimum(edge + (tl.full((), 1, tl.int64) << shift), low + size) - 1, end
        )
        _open_window(next_state, begin, end, bits)


def median_distance(x: Tensor, distances: Tensor | None) -> Tensor:
    n, d = x.shape
    out = x.new_empty(())
    if n <= _FEW:
        if distances is None:
            distances = fill_matrix(x, None, None, x.new_empty(n, n))
        launch(_median_of_few, (1,), distances, out, n, **pick("median_of_few", x, n))
        return out

    # With more bins one pass is usually enough, and with more pairs they are worth scanning.
    bits = min(max(2 * n.bit_length() - 12, 16), 21)
    states = x.new_zeros(_PASSES, _BINS.value + 2**bits, dtype=torch.int64).unbind()
    sampling, bracket = pick("sample_pairs", x), pick("bracket", x)
    sample = x.new_empty(bracket["SAMPLES"])
    grid = (len(sample) // sampling["PAIRS"],)
    launch(_sample_pairs, grid, x, distances, sample, n, d, **sampling)
    launch(_bracket, (1,), sample, states[0], bits, **bracket)

    setting = pick("count_window", x, d if distances is None else 0)
    narrowing = pick("narrow_window", x)
    bands = ceil_div(n, setting["ROWS"])
    splits = min(ceil_div(n, 4 * setting["TILE"]), ceil_div(2 * PROGRAMS, bands))
    # The last pass always ends the search, so the window it is given to open is never opened.
    for state, following in zip(states, (*states[1:], states[0]), strict=True):
        launch(_count_window, (bands, splits), x, distances, state, n, d, **setting)
        launch(_narrow_window, (1,), state, following, out, n, bits, **narrowing)
    return out


@triton.jit
def _usable_lengthscale(value, out, factor, at_zero, least, most):
    given = tl.load(value)
    scale = tl.where(given == 0, at_zero, given * factor)
    tl.store(out, tl.where((scale >= least) & (scale <= most), scale, float("nan")))


def usable_lengthscale(
    value: Tensor, factor: float, at_zero: float, least: float, most: float
) -> Tensor:
    out = torch.empty_like(value)
    launch(_usable_lengthscale, (1,), value, out, factor, at_zero, least, most, num_warps=1)
    return out
