"""The prior's standard deviations, chosen with the data from a fixed list and paid for.

A choice is a sequence of integers j >= 1, each of which costs log(pi^2 j^2 / 6). The first names a
scheme, and fixes how many follow; each of the others names a scale of the grid. Or the first is
WITH_UNITS, and is followed by a choice of `units` and then by such a sequence. The weights
6 / (pi^2 j^2) sum to 1, and no choice is the start of another, so a union bound over every choice
costs no more than that.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from fastbdl.models.layout import Entry
from fastbdl.models.posterior import GaussianPosterior
from fastbdl.pacbayes.bounds import gaussian_kl
from fastbdl.pacbayes.units import Units

# Scheme 1 is `own_std`, with no further choice.
SCHEMES = ("own", "shared", "by layer", "by tensor")
WITH_UNITS = len(SCHEMES) + 1
TOP, BOTTOM = 2.0**3, 2.0**-21
_LEVELS = 16


def index_cost(j: int) -> float:
    return math.log(math.pi**2 * j**2 / 6)


def units_indices(units: Units | None) -> tuple[int, ...]:
    """What a choice starts with, if it has these units."""
    return () if units is None else (WITH_UNITS, *units.indices)


def own_std(prior_mean: Tensor) -> Tensor:
    """Noise that leaves a network's errors as they are, in whatever units its features come."""
    return 2.0**-16 * prior_mean.abs() + 1e-15


def grid_scale(j: int) -> float:
    """Scale j: the top, then the logarithmic middle of the range, its quarters, eighths, ...

    So a rough choice is cheap, and a fine one is there for a layer whose KL repays it.

    >>> [math.log2(grid_scale(j)) for j in range(1, 9)]
    [3.0, -9.0, -3.0, -15.0, 0.0, -6.0, -12.0, -18.0]
    """
    count = 2 ** (j - 1).bit_length()
    return TOP * (BOTTOM / TOP) ** (max(2 * j - count - 1, 0) / count)


def nearby_indices(scale: float) -> list[int]:
    """At each fineness of the grid, the indices of the two scales around this one."""
    place = math.log(min(max(scale, BOTTOM), TOP) / TOP) / math.log(BOTTOM / TOP)
    indices = [1]
    for count in (2**level for level in range(_LEVELS)):
        below = math.floor(place * count - 0.5)
        indices += [count + 1 + k for k in (below, below + 1) if 0 <= k < count]
    return indices


def group_sizes(entries: Sequence[Entry], scheme: str) -> dict[str, int]:
    """The name and the size of each run of the flat vector that shares a scale."""

    def name(entry: Entry) -> str:
        if scheme == "shared":
            return "all"
        return entry.name if scheme == "by tensor" else entry.name.rpartition(".")[0] or "(root)"

    groups = groupby((entry for entry in entries if entry.size), name)
    return {key: sum(entry.size for entry in group) for key, group in groups}


def spread(scales: Sequence[float], sizes: dict[str, int], like: Tensor) -> Tensor:
    """(d,): each group's scale, for each of its weights."""
    return torch.cat([like.new_full((n,), s) for s, n in zip(scales, sizes.values(), strict=True)])


@dataclass(frozen=True)
class Choice:
    """Indices, the scales that they name, the prior's (d,) mean and std, and the KL from it."""

    indices: tuple[int, ...]
    scales: dict[str, float]
    mean: Tensor
    std: Tensor
    kl: float

    @property
    def cost(self) -> float:
        return sum(map(index_cost, self.indices))


def _best_index(moment: float, size: int) -> int:
    """The index that makes the KL plus its cost least, given the mean of (w - prior_mean)^2."""

    def total(j: int) -> float:
        scale = grid_scale(j)
        return size * (moment / scale**2 / 2 + math.log(scale)) + index_cost(j)

    return min(nearby_indices(math.sqrt(moment)), key=total)


def choose_scales(posterior: GaussianPosterior, prior_mean: Tensor) -> Choice:
    """The choice with the least KL plus cost."""
    mean, std, center = (
        t.detach().cpu().double() for t in (posterior.mean, posterior.std, prior_mean)
    )
    entries = posterior.model.layout.entries
    plain = _choose(mean, std, center, entries)
    if not posterior.prior_units:
        return plain
    # The KL is the same in any units.
    units = Units.read(posterior.prior_units, entries)
    gains = units.gains(entries, mean)
    inner = _choose(mean / gains, std / gains, center, entries)
    indices, scales = units_indices(units) + inner.indices, inner.scales | units.describe(entries)
    fitted = Choice(indices, scales, gains * center, gains * inner.std, inner.kl)
    return min(plain, fitted, key=_price)


def _price(choice: Choice) -> float:
    return choice.kl + choice.cost


def _choose(mean: Tensor, std: Tensor, center: Tensor, entries: Sequence[Entry]) -> Choice:
    own, moments = own_std(center), (mean - center).square() + std.square()
    best = Choice((1,), {}, center, own, float(gaussian_kl(mean, std, center, own)))
    for j, scheme in enumerate(SCHEMES[1:], 2):
        sizes = group_sizes(entries, scheme)
        parts = moments.split(list(sizes.values()))
        indices = [_best_index(float(part.mean()), len(part)) for part in parts]
        scales = list(map(grid_scale, indices))
        prior_std = spread(scales, sizes, mean)
        kl = float(gaussian_kl(mean, std, center, prior_std))
        named = dict(zip(sizes, scales, strict=True))
        best = min(best, Choice((j, *indices), named, center, prior_std, kl), key=_price)
    return best
