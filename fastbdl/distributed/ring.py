"""Divides all pairs of particles among the ranks, and brings each rank the rows for its pairs.

On a ring of ranks, each takes the pairs within its own rows, and those with the rows of the ranks
up to half way round. Two ranks that face each other take half of their pairs each. So every pair
is taken once, and serves both of its particles.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastbdl.distributed.shards import Shards

_VISITING = 2**21  # values: shards that are smaller travel several at a time


class _Leg(NamedTuple):
    """Some rows of a guest rank, which meet some rows of their host."""

    guest: int
    guest_rows: slice
    host_rows: slice


def _leg(counts: tuple[int, ...], host: int, offset: int) -> _Leg:
    guest = (host + offset) % len(counts)
    guest_rows, host_rows = slice(0, counts[guest]), slice(0, counts[host])
    if 2 * offset < len(counts):
        return _Leg(guest, guest_rows, host_rows)
    if host < guest:
        return _Leg(guest, slice(0, counts[guest] // 2), host_rows)
    return _Leg(guest, guest_rows, slice(counts[host] // 2, counts[host]))


def _length(rows: slice) -> int:
    return rows.stop - rows.start


class Visit:
    """One exchange, in which each rank hosts the ranks at these offsets from itself."""

    def __init__(self, shards: Shards, offsets: range) -> None:
        self._ranks, counts = shards.ranks, shards.counts
        rank, size = shards.ranks.rank, shards.ranks.size
        hosts = {(rank - offset) % size: offset for offset in offsets}
        lent = {host: _leg(counts, host, offset).guest_rows for host, offset in hosts.items()}
        self._lent = [lent.get(host, slice(0, 0)) for host in range(size)]
        self._sent, self._received = list(map(_length, self._lent)), [0] * size
        # Pairs of ranges of this rank's rows and of its visitors, joined where they can be.
        self.blocks: list[tuple[slice, slice]] = []
        for leg in sorted(_leg(counts, rank, offset) for offset in offsets):
            start = sum(self._received)
            self._received[leg.guest] = _length(leg.guest_rows)
            if self.blocks and self.blocks[-1][0] == leg.host_rows:
                start = self.blocks.pop()[1].start
            self.blocks.append((leg.host_rows, slice(start, sum(self._received))))
        self.blocks = [block for block in self.blocks if all(map(_length, block))]

    def fetch(self, rows: Tensor) -> Tensor:
        """The visitors' rows of a matrix, given this rank's."""
        parts = [rows[lent] for lent in self._lent if _length(lent)] or [rows[:0]]
        sent = parts[0] if len(parts) == 1 else torch.cat(parts)
        return self._ranks.exchange(sent, self._sent, self._received)

    def add_back(self, visitors: Tensor, rows: Tensor) -> None:
        """Send the visitors' sums home, and add to `rows` those that come home to this rank."""
        returned = self._ranks.exchange(visitors, self._received, self._sent)
        for lent, part in zip(self._lent, returned.split(self._sent), strict=True):
            if len(part):
                rows[lent] += part


class Ring:
    """This rank's share of the pairs of a sharded x."""

    def __init__(self, shards: Shards, x: Tensor) -> None:
        self.shards, self.x = shards, x
        offsets = range(1, shards.ranks.size // 2 + 1)
        step = max(1, _VISITING // (max(shards.counts) * x.shape[1]))
        self._visits = [Visit(shards, offsets[i : i + step]) for i in range(0, len(offsets), step)]
        self._kept = self._visits[0].fetch(x) if len(self._visits) == 1 else None

    def visits(self) -> Iterator[tuple[Visit, Tensor]]:
        """Each visit with its visitors' x. Every rank must go through them all."""
        for visit in self._visits:
            yield visit, visit.fetch(self.x) if self._kept is None else self._kept

    def blocks(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        """(x, y) for the pairs between two sets of rows, and (x, None) for those within one."""
        if len(self.x) > 1:
            yield self.x, None
        for visit, visitors in self.visits():
            for own, theirs in visit.blocks:
                yield self.x[own], visitors[theirs]
