"""The SVGD direction of many particles: each rank sums the forces of its share of the pairs."""

import torch
from torch import Tensor

from fastbdl.backends import blocks, pairwise
from fastbdl.distributed.median import lengthscale_of, median_distance
from fastbdl.distributed.ring import Ring
from fastbdl.distributed.shards import Shards
from fastbdl.ops.particles import median_rule

# On a GPU, `bracket_distances` stores each distance and reads it several times, which for few
# columns costs far more than finding it. Up to these sizes, each rank takes the whole median.
_REPEATED_RANKS, _REPEATED_COLUMNS, _REPEATED_VALUES = 16, 128, 2**24


def _repeats_median(shards: Shards, x: Tensor) -> bool:
    d = x.shape[1]
    is_small = d <= _REPEATED_COLUMNS and shards.total * d <= _REPEATED_VALUES
    return not x.is_cpu and shards.ranks.size <= _REPEATED_RANKS and is_small


def direction(
    shards: Shards, x: Tensor, score: Tensor, lengthscale: Tensor | None, kernel: str, out: Tensor
) -> tuple[Tensor, None]:
    """Writes this rank's rows, of two particles at least in all. Returns the lengthscale."""
    ring, n = Ring(shards, x), shards.total
    if lengthscale is None and _repeats_median(shards, x):
        lengthscale = median_rule(shards.gather(x), None)
    elif lengthscale is None:
        lengthscale = lengthscale_of(median_distance(ring), shards, x)
    if len(x):
        pairwise.direction(x, score, lengthscale, kernel, None, out)
        out *= len(x) / n
    for visit, y in ring.visits():
        y_score, y_out = visit.fetch(score), torch.zeros_like(y)
        for i, j in visit.blocks:
            operands = x[i], score[i], y[j], y_score[j]
            blocks.cross_forces(*operands, lengthscale, kernel, 1 / n, out[i], y_out[j])
        visit.add_back(y_out, out)
    return lengthscale, None
