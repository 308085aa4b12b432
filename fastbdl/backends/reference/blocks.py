"""Sums and counts over the pairs between two blocks of particles: one rank's share of all pairs.

The kernels, the accuracy and the treatment of NaN are those of `pairwise.py`.
"""

import torch
from torch import Tensor

from fastbdl.backends.reference.pairwise import (
    _accumulator,
    _add_forces,
    _distance_tile,
    _tiles,
    kernel_and_slope,
    pair_matrix,
)


def cross_forces(
    x: Tensor,
    x_score: Tensor,
    y: Tensor,
    y_score: Tensor,
    lengthscale: Tensor,
    kernel: str,
    scale: float,
    x_out: Tensor,
    y_out: Tensor,
) -> None:
    """x_out[i] += scale sum_j (k y_score[j] + b (x[i] - y[j])), and y_out likewise from x."""
    on_x, on_y = _accumulator(x, len(y)), _accumulator(y, len(x))
    for i, j in _tiles(len(x), len(y)):
        tile = _distance_tile(x[i], y[j], False)
        k, slope = (weights.mul_(scale) for weights in kernel_and_slope(tile, lengthscale, kernel))
        _add_forces(on_x[i], x[i], y[j], slope, tile, False, (k, y_score[j]))
        _add_forces(on_y[j], y[j], x[i], slope.T, tile.T, False, (k.T, x_score[i]))
    x_out += on_x
    y_out += on_y


def sift(distances: Tensor, upper: bool, low: float, high: float) -> tuple[int, Tensor]:
    """`bracket_distances` of a matrix, or with `upper` of its entries above the diagonal."""
    below = distances < low
    inside = (distances > high).logical_or_(below).logical_not_()
    if upper:
        below, inside = below.triu_(1), inside.triu_(1)
    return int(torch.count_nonzero(below)), distances[inside]


def bracket_distances(x: Tensor, y: Tensor | None, low: float, high: float) -> tuple[int, Tensor]:
    """How many squared distances are below `low`; and, in any order, those up to `high` or NaN.

    The pairs are those between x and y or, for y = None, those of different rows of x. Memory may
    grow with their number. A pair's distance does not depend on the bounds, which x's dtype holds
    exactly.
    """
    return sift(pair_matrix(x, y, None), y is None, low, high)
