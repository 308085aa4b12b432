"""The primitives of `reference/blocks.py`, on the pairwise kernels."""

from torch import Tensor

from fastbdl.backends.reference.blocks import sift
from fastbdl.backends.triton.launching import WORKSPACE, beside
from fastbdl.backends.triton.pairwise import Pairs, pair_matrix, sum_forces
from fastbdl.backends.triton.tiles import DIRECT_COLUMNS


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
    is_direct, length = x.shape[1] <= DIRECT_COLUMNS, beside(lengthscale, x)
    height = len(x) if is_direct else max(1, WORKSPACE // len(y))
    for rows, scores, out in zip(*(t.split(height) for t in (x, x_score, x_out)), strict=True):
        matrix = None if is_direct else pair_matrix(rows, y, None)
        pairs = Pairs(rows, y, y_score, length, matrix)
        out += sum_forces(pairs, kernel, None, rows.new_empty(rows.shape), scale)
        pairs = Pairs(y, rows, scores, length, None if matrix is None else matrix.T)
        y_out += sum_forces(pairs, kernel, None, y.new_empty(y.shape), scale)


def bracket_distances(x: Tensor, y: Tensor | None, low: float, high: float) -> tuple[int, Tensor]:
    return sift(pair_matrix(x, y, None), y is None, low, high)
