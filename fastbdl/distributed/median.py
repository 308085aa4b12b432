"""The exact median of the distances between particles that are spread over the ranks.

Non-negative floats sort as their bits do, so the search runs on integer keys. A sample of pairs
brackets the median. Then each rank counts its pairs below the bracket and bins those inside it,
and the summed counts narrow the bracket to one bin, until that is one key. The keys inside are
kept if they are few, so one pass over the pairs nearly always serves. A wrong bracket costs more.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from fastbdl.backends import blocks
from fastbdl.distributed.ring import Ring
from fastbdl.distributed.shards import Shards
from fastbdl.ops.particles import as_lengthscale

_KEYS = {torch.float32: torch.int32, torch.float64: torch.int64}
_TILE_BYTES = 2**26  # of the distances that one call may have to hold
_MOST_KEPT = 2**23
_MOST_SAMPLED = 2**20
_SAMPLED_VALUES = 2**20  # of the rows that are gathered at once
_LEAST_BINS, _MOST_BINS = 2**12, 2**20


class _Window(NamedTuple):
    """The keys from `low` to `high`, and about how many pairs have one."""

    low: int
    high: int
    pairs: float


def _sample(ring: Ring, share: float) -> Tensor:
    """About this share of the rank's squared distances, picked by a fixed random sequence."""
    generator = torch.Generator(ring.x.device).manual_seed(ring.shards.ranks.rank)
    values = [ring.x.new_empty(0)]
    for x, y in ring.blocks():
        other = x if y is None else y
        choices = len(other) - (y is None)
        count = round(share * len(x) * choices / (2 if y is None else 1))
        rows, columns = (
            torch.randint(size, (count,), generator=generator, device=x.device)
            for size in (len(x), choices)
        )
        if y is None:
            columns += columns >= rows
        step = max(1, _SAMPLED_VALUES // x.shape[1])
        for i, j in zip(rows.split(step), columns.split(step), strict=True):
            values.append(x.index_select(0, i).sub_(other.index_select(0, j)).square_().sum(1))
    return torch.cat(values)


def _tiles(ring: Ring) -> Iterator[tuple[Tensor, Tensor | None]]:
    size = math.isqrt(_TILE_BYTES // ring.x.element_size())
    for x, y in ring.blocks():
        parts = x.split(size)
        if y is not None:
            yield from product(parts, y.split(size))
            continue
        for i, part in enumerate(parts):
            yield from product([part], [None, *parts[i + 1 :]])


class _Search:
    def __init__(self, ring: Ring, pairs: int) -> None:
        self._ring, self._ranks, self._pairs = ring, ring.shards.ranks, pairs
        self._dtype = ring.x.dtype
        self._largest = self._key(torch.finfo(self._dtype).max)
        self._histograms: dict[_Window, tuple[int, Tensor, int]] = {}
        # A window, and this rank's count below it and keys inside it.
        self._kept: tuple[_Window, int, Tensor] | None = None
        self.has_nan = False
        self._bracket = self._guess()

    def _key(self, value: float) -> int:
        return int(torch.tensor(value, dtype=self._dtype, device="cpu").view(_KEYS[self._dtype]))

    def value(self, key: int) -> float:
        return torch.tensor(key, dtype=_KEYS[self._dtype], device="cpu").view(self._dtype).item()

    def _guess(self) -> _Window:
        # This size balances the cost of the sample against that of the keys inside its bracket.
        size = min((self._pairs / 4 / self._ranks.size) ** (2 / 3), _MOST_SAMPLED)
        values = self._ranks.gather(_sample(self._ring, size / self._pairs))
        margin = int(2 * math.sqrt(len(values))) + 1  # four standard deviations of the rank
        if margin >= len(values) // 2:
            return _Window(0, self._largest, self._pairs)
        values.nan_to_num_(torch.finfo(self._dtype).max)
        low, high = (
            self._key(values.kthvalue(len(values) // 2 + shift).values.item())
            for shift in (-margin, margin)
        )
        # Some keys more, for the sample's own rounding.
        low, high = max(low - 64, 0), min(high + 64, self._largest)
        return _Window(low, high, self._pairs * 2 * margin / len(values))

    def _own_keys(self, window: _Window) -> Iterator[tuple[int, Tensor]]:
        """For batches of this rank's pairs: a number below the window, and keys in or near it."""
        low, high, _ = window
        if self._kept and self._kept[0].low <= low and high <= self._kept[0].high:
            yield self._kept[1:]
            return
        self._kept, bounds = None, (self.value(low), self.value(high))
        found: list[Tensor] = []
        below = held = 0
        is_whole, has_nan = True, False

        def batch() -> Tensor:
            nonlocal has_nan
            values = torch.cat([self._ring.x.new_empty(0), *found])
            found.clear()
            if values.sum().isnan():  # They are not negative, so only a NaN makes it so.
                values, has_nan = values[:0], True
            return values.abs_().view(_KEYS[self._dtype])

        for x, y in _tiles(self._ring):
            count, values = blocks.bracket_distances(x, y, *bounds)
            found.append(values)
            below, held = below + count, held + len(values)
            if held > _MOST_KEPT:
                yield 0, batch()
                held, is_whole = 0, False
        keys = batch()
        yield below, keys
        wholes, nans = zip(*self._ranks.gather_numbers(is_whole, has_nan), strict=True)
        self._kept = (window, below, keys) if all(wholes) else None
        self.has_nan = any(nans)

    def _histogram(self, window: _Window) -> tuple[int, Tensor, int]:
        """Over all ranks: the count below, that up to each bin's end, and log2 of a bin's keys."""
        if window not in self._histograms:
            most = min(max(window.pairs / self._ranks.size / 16, _LEAST_BINS), _MOST_BINS)
            shift = int((window.high - window.low) // int(most)).bit_length()
            bins = ((window.high - window.low) >> shift) + 1
            counts = self._ring.x.new_zeros(bins + 2, dtype=torch.int64)  # and below, and above
            for below, keys in self._own_keys(window):
                places = (keys - window.low).bitwise_right_shift_(shift).clamp_(-1, bins).add_(1)
                counts += torch.bincount(places, minlength=bins + 2)
                counts[0] += below
            counts = self._ranks.sum(counts[:-1]).cumsum(0).cpu()
            self._histograms[window] = int(counts[0]), counts, shift
        return self._histograms[window]

    def key_of(self, place: int) -> int:
        """The key at this place among all the pairs' keys in order, unless one is NaN."""
        window = self._bracket
        while True:
            below, ends, shift = self._histogram(window)
            if self.has_nan:
                return 0
            passed = int(torch.searchsorted(ends, place, right=True))
            if passed == 0:
                window = _Window(0, window.low - 1, below)
            elif passed == len(ends):
                window = _Window(window.high + 1, self._largest, self._pairs - int(ends[-1]))
            else:
                low = window.low + ((passed - 1) << shift)
                if shift == 0:
                    return low
                high = min(low + (1 << shift) - 1, window.high)
                window = _Window(low, high, int(ends[passed] - ends[passed - 1]))

    def zeros(self) -> int:
        return int(self._histogram(_Window(0, 0, 0))[1][-1])


def median_distance(ring: Ring) -> float:
    """The primitive of this name over all the ranks' rows, of which there are two at least."""
    pairs = math.comb(ring.shards.total, 2)
    search = _Search(ring, pairs)
    is_zero = search.key_of(pairs // 2) == 0
    if search.has_nan:
        return math.nan
    skipped = search.zeros() if is_zero else 0
    if skipped == pairs:
        return 0.0
    places = skipped + (pairs - skipped - 1) // 2, skipped + (pairs - skipped) // 2
    return sum(math.sqrt(search.value(search.key_of(place))) for place in places) / 2


def lengthscale_of(median: float, shards: Shards, x: Tensor) -> Tensor:
    """The median rule's lengthscale, given the median distance and this rank's rows."""
    if math.isnan(median):
        return x.new_full((), math.nan)
    is_one_point = median == 0 and shards.are_equal(x)
    value = 1.0 if is_one_point else median / math.sqrt(2 * math.log(shards.total))
    # A median that has underflowed is refused as any that is too small.
    try:
        lengthscale = as_lengthscale(max(value, math.ulp(0.0)), x)
    except ValueError as error:
        raise ValueError(f"the median rule's {error}") from None
    assert lengthscale is not None
    return lengthscale
