"""Which rows of a matrix each rank holds."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fastbdl.distributed.ranks import Ranks, shares


@dataclass(frozen=True)
class Shards:
    """Rank r holds `counts[r]` consecutive rows, after those of the ranks before it.

    >>> shards = Shards.even(Ranks(None), 5)
    >>> shards.own, shards.total
    (range(0, 5), 5)
    """

    ranks: Ranks
    counts: tuple[int, ...]

    @classmethod
    def even(cls, ranks: Ranks, total: int) -> Self:
        return cls(ranks, tuple(map(len, shares(total, ranks.size))))

    @classmethod
    def holding(cls, ranks: Ranks, count: int) -> Self:
        """The shards in which this rank has `count` rows."""
        return cls(ranks, tuple(int(each) for (each,) in ranks.gather_numbers(count)))

    @property
    def total(self) -> int:
        return sum(self.counts)

    @property
    def own(self) -> range:
        first = sum(self.counts[: self.ranks.rank])
        return range(first, first + self.counts[self.ranks.rank])

    def gather(self, rows: Tensor) -> Tensor:
        """The whole matrix, given this rank's rows. A rank without any may give a stand-in."""
        return self.ranks.gather(rows[: len(self.own)], self.counts)

    def gather_every(self, step: int, rows: Tensor) -> Tensor:
        """Rows 0, step, 2 step, ... of the whole matrix."""
        return self.ranks.gather(rows[-self.own.start % step :: step])

    def are_equal(self, rows: Tensor) -> bool:
        """Whether all the rows of the whole matrix are equal."""
        top = rows[0].max().item() if len(rows) else 0
        views = self.ranks.gather_numbers(torch.equal(rows[1:], rows[:-1]), top)
        tops = {top for (_, top), count in zip(views, self.counts, strict=True) if count}
        if len(tops) > 1 or not all(is_equal for is_equal, _ in views):
            return False
        firsts = self.ranks.gather(rows[:1])
        return torch.equal(firsts[1:], firsts[:-1])
