"""The primitives of `reference/blocks.py`, composed of the pairwise kernels."""

from itertools import product

import torch
from torch import Tensor

from fastbdl.backends.reference.blocks import sift
from fastbdl.backends.triton.pairwise import direction, pair_matrix

_LEAST_BLOCK = 2**13  # rows: smaller launches leave a GPU idle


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
    """The forces within two blocks joined, less those within each. Equal blocks waste least."""

    def forces(rows: Tensor, score: Tensor) -> Tensor:
        out = torch.empty_like(rows)
        direction(rows, score, lengthscale, kernel, None, out)
        return out.mul_(scale * len(rows))

    size = max(min(len(x), len(y)), _LEAST_BLOCK)

    def blocks(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
        parts = zip(*(t.chunk(round(len(t) / size) or 1) for t in tensors), strict=True)
        return [(rows, score, out, forces(rows, score)) for rows, score, out in parts]

    for left, right in product(blocks(x, x_score, x_out), blocks(y, y_score, y_out)):
        joined = forces(torch.cat([left[0], right[0]]), torch.cat([left[1], right[1]]))
        parts = joined.split([len(left[0]), len(right[0])])
        for (*_, out, within), part in zip((left, right), parts, strict=True):
            out += part.sub_(within)


def bracket_distances(x: Tensor, y: Tensor | None, low: float, high: float) -> tuple[int, Tensor]:
    return sift(pair_matrix(x, y, None), y is None, low, high)
