"""The SVGD direction of few particles with many weights.

The ranks trade rows for columns, so that each holds all the particles in some of the columns.
Squared distances add over columns, which leaves only their n x n matrix to sum over the ranks.
Given that matrix, a column of the direction needs only that column of x and of the score.
"""

import math

import torch
from torch import Tensor

from fastbdl.backends import pairwise
from fastbdl.backends.reference.pairwise import wide_dtype
from fastbdl.distributed.median import lengthscale_of
from fastbdl.distributed.ranks import shares
from fastbdl.distributed.shards import Shards

# A backend may ignore stored distances for narrower blocks, and work them out from the block.
_LEAST_WIDTH = 64
_MOST_PARTICLES = 4096
# Values that a rank receives at once. A CPU wants them in cache, and a GPU wants few transfers.
_CHUNK_ON_CPU, _CHUNK_ON_GPU = 2**20, 2**24
_FLOAT32_TERMS = 64  # more shares of the distances than this are added in float64


def suits(shards: Shards, d: int) -> bool:
    """Whether the n x n matrix is small beside a rank's share of the columns."""
    width = d // shards.ranks.size
    return width >= _LEAST_WIDTH and shards.total <= min(_MOST_PARTICLES, 4 * width)


class _Chunk:
    """Some columns of the matrix, and their trade: each rank gets a part of them."""

    def __init__(self, shards: Shards, columns: range) -> None:
        self._ranks, self._total = shards.ranks, shards.total
        self._columns = slice(columns.start, columns.stop)
        self._widths = list(map(len, shares(len(columns), shards.ranks.size)))
        self._as_rows = [len(shards.own) * width for width in self._widths]
        self._as_columns = [count * self._widths[shards.ranks.rank] for count in shards.counts]

    def _parts(self, rows: Tensor, packed: Tensor) -> list[tuple[Tensor, Tensor]]:
        parts = rows[:, self._columns].split(self._widths, 1)
        places = packed.split(self._as_rows)
        return [(part, place.view(part.shape)) for part, place in zip(parts, places, strict=True)]

    def to_columns(self, rows: Tensor) -> Tensor:
        """All the particles in this rank's part, from its rows of the whole matrix."""
        packed = rows.new_empty(sum(self._as_rows))
        for part, place in self._parts(rows, packed):
            place.copy_(part)
        return self._ranks.exchange(packed, self._as_rows, self._as_columns).view(self._total, -1)

    def to_rows(self, columns: Tensor, rows: Tensor) -> None:
        packed = self._ranks.exchange(columns.view(-1), self._as_columns, self._as_rows)
        for part, place in self._parts(rows, packed):
            part.copy_(place)


def _chunks(shards: Shards, x: Tensor) -> list[_Chunk]:
    values = _CHUNK_ON_CPU if x.is_cpu else _CHUNK_ON_GPU
    # Each chunk evaluates the kernel again, which is little work beside products this wide.
    width = max(values // shards.total, shards.total // 2, _LEAST_WIDTH)
    count = max(1, x.shape[1] // (width * shards.ranks.size))
    return [_Chunk(shards, columns) for columns in shares(x.shape[1], count)]


def _distances(shards: Shards, blocks: list[Tensor]) -> Tensor:
    first, *others = blocks
    total = pairwise.pair_matrix(first, None, None)
    if len(blocks) > _FLOAT32_TERMS:
        total = total.to(wide_dtype(first))
    for block in others:
        total += pairwise.pair_matrix(block, None, None)
    total = shards.ranks.sum(total.to(first.dtype)).nan_to_num_(math.nan, math.nan)
    # The two halves may have been added in different orders.
    return torch.maximum(total, total.T).contiguous()


def direction(
    shards: Shards, x: Tensor, score: Tensor, lengthscale: Tensor | None, kernel: str, out: Tensor
) -> tuple[Tensor, Tensor]:
    """Writes this rank's rows. Returns the lengthscale and all the squared distances."""
    chunks = _chunks(shards, x)
    blocks = [chunk.to_columns(x) for chunk in chunks]
    distances = _distances(shards, blocks)
    if lengthscale is None:
        is_single = shards.total == 1
        median = distances if is_single else pairwise.median_distance(blocks[0], distances)
        lengthscale = lengthscale_of(median.item(), shards, x)
    while chunks:
        chunk, block = chunks.pop(), blocks.pop()
        forces = torch.empty_like(block)
        pairwise.direction(block, chunk.to_columns(score), lengthscale, kernel, distances, forces)
        chunk.to_rows(forces, out)
    return lengthscale, distances
