"""Fits a data-free prior to the units of the features, by powers of two that are paid for.

Multiplying a feature by g is the same as multiplying the weights that read it by g. So a prior
that suits features of size 1 suits others once the mean and the standard deviation of those
weights have such a gain. As in `scales`, a choice is a sequence of integers j >= 1:

    the weight tensor, the exponent of its gain, 1 + the number of columns that differ from that,
    and for each of those its distance from the one before and its exponent of a further gain of 4
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

import torch
from torch import Tensor

from fastbdl.models.layout import Entry

# Beyond these, the variances of float32 weights would overflow or vanish.
MOST_OCTAVES = 40


def _index(exponent: int) -> int:
    """0, 1, -1, 2, ... become 1, 2, 3, 4, ..."""
    return 2 * exponent if exponent > 0 else 1 - 2 * exponent


def _exponent(j: int) -> int:
    return -(j // 2) if j % 2 else j // 2


def columns_of(entry: Entry) -> int:
    """How many features or channels a weight tensor reads."""
    return entry.shape[1] if len(entry.shape) > 1 else entry.size


@dataclass(frozen=True)
class Units:
    """Weight tensor number `entry` has the gain 2^shared, and each (column, k) 4^k more, k != 0."""

    entry: int
    shared: int
    columns: tuple[tuple[int, int], ...] = ()

    @property
    def indices(self) -> tuple[int, ...]:
        indices = [self.entry + 1, _index(self.shared), len(self.columns) + 1]
        for (before, _), (column, k) in pairwise([(-1, 0), *self.columns]):
            indices += [column - before, _index(k) - 1]
        return tuple(indices)

    @classmethod
    def read(cls, indices: Sequence[int], entries: Sequence[Entry]) -> Self:
        """The choice that these indices name, for a model with these weight tensors."""
        if (
            len(indices) < 3
            or not all(type(j) is int and j >= 1 for j in indices)
            or len(indices) != 1 + 2 * indices[2]
            or indices[0] > len(entries)
            or sum(indices[3::2]) > columns_of(entries[indices[0] - 1])
        ):
            raise ValueError(f"prior_units must be as optimize_bound set them, got {indices}")
        columns = zip(accumulate(indices[3::2]), indices[4::2], strict=True)
        differing = tuple((place - 1, _exponent(j + 1)) for place, j in columns)
        return cls(indices[0] - 1, _exponent(indices[1]), differing)

    def factors(self, entries: Sequence[Entry], like: Tensor) -> Tensor:
        """The gain of each column; or one for all, if none differs."""
        exponents = [self.shared] * (columns_of(entries[self.entry]) if self.columns else 1)
        for column, k in self.columns:
            exponents[column] += 2 * k
        limited = (min(max(e, -MOST_OCTAVES), MOST_OCTAVES) for e in exponents)
        return like.new_tensor([math.ldexp(1, e) for e in limited])

    def gains(self, entries: Sequence[Entry], like: Tensor) -> Tensor:
        """(d,): the gain of each weight."""
        gains, entry = torch.ones_like(like), entries[self.entry]
        columns, outputs = columns_of(entry), entry.shape[0] if len(entry.shape) > 1 else 1
        block = gains[entry.offset : entry.offset + entry.size].view(outputs, columns, -1)
        block *= self.factors(entries, like)[:, None]
        return gains

    def describe(self, entries: Sequence[Entry]) -> dict[str, float]:
        entry = entries[self.entry]
        gains = self.factors(entries, torch.empty(0, device="cpu")).tolist()
        named = {f"gain of {entry.name}, column {j}": gains[j] for j, _ in self.columns}
        return {f"gain of {entry.name}": math.ldexp(1, self.shared)} | named
