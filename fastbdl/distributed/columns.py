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
_CHUNK_ON_CPU, _CHUNK_ON_GPU = 2**21, 2**24
_FLOAT32_TERMS = 64  # more shares of the distances than this are added in float64


def suits(shards: Shards, d: int) -> bool:
    """Whether the n x n matrix is small beside a rank's share of the columns."""
    width = d // shards.ranks.size
    return width >= _LEAST_WIDTH and shards.total <= min(_MOST_PARTICLES, 4 * width)


class _Chunk:
    """Some columns of the matrix, and their trade: each rank gets a part of them, its block."""

    def __init__(self, shards: Shards, columns: range) -> None:
        self._ranks, self._columns = shards.ranks, slice(columns.start, columns.stop)
        self._widths = list(map(len, shares(len(columns), shards.ranks.size)))
        self._shape = shards.total, self._widths[shards.ranks.rank]
        self._as_rows = [len(shards.own) * width for width in self._widths]
        self._as_columns = [count * self._shape[1] for count in shards.counts]
        self.packed_size, self.block_size = sum(self._as_rows), sum(self._as_columns)

    def block(self, room: Tensor) -> Tensor:
        return room[: self.block_size].view(self._shape)

    def _parts(self, rows: Tensor, packed: Tensor) -> list[tuple[Tensor, Tensor]]:
        parts = rows[:, self._columns].split(self._widths, 1)
        places = packed[: self.packed_size].split(self._as_rows)
        return [(part, place.view(part.shape)) for part, place in zip(parts, places, strict=True)]

    def to_block(self, rows: Tensor, packed: Tensor, block: Tensor) -> None:
        """Fill the block from every rank's rows of the whole matrix. `packed` is spare room."""
        for part, place in self._parts(rows, packed):
            place.copy_(part)
        sent = packed[: self.packed_size]
        self._ranks.exchange(sent, self._as_rows, self._as_columns, block.view(-1))

    def to_rows(self, block: Tensor, packed: Tensor, rows: Tensor) -> None:
        received = packed[: self.packed_size]
        self._ranks.exchange(block.view(-1), self._as_columns, self._as_rows, received)
        for part, place in self._parts(rows, packed):
            part.copy_(place)

    def _stowage(self, block: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Room in these columns of `rows`, the values of the block that fit it, and the rest."""
        room = rows[: self.block_size // sum(self._widths), self._columns]
        values = block.view(-1)
        return room, values[: room.numel()].view(room.shape), values[room.numel() :]

    def stow(self, block: Tensor, rows: Tensor) -> None:
        """Keep a block where the result will go, which with even shards is just its size."""
        room, fitting, rest = self._stowage(block, rows)
        room.copy_(fitting)
        self._rest = rest.clone()

    def unstow(self, block: Tensor, rows: Tensor) -> None:
        room, fitting, rest = self._stowage(block, rows)
        fitting.copy_(room)
        rest.copy_(self._rest)


def _chunks(shards: Shards, x: Tensor) -> list[_Chunk]:
    """The widest first."""
    values = _CHUNK_ON_CPU if x.is_cpu else _CHUNK_ON_GPU
    # Each chunk evaluates the kernel again, which is little work beside products this wide.
    width = max(values // shards.total, shards.total // 4, _LEAST_WIDTH)
    count = max(1, x.shape[1] // (width * shards.ranks.size))
    return [_Chunk(shards, columns) for columns in shares(x.shape[1], count)]


def direction(
    shards: Shards, x: Tensor, score: Tensor, lengthscale: Tensor | None, kernel: str, out: Tensor
) -> tuple[Tensor, Tensor]:
    """Writes this rank's rows. Returns the lengthscale and all the squared distances."""
    chunks, n = _chunks(shards, x), shards.total
    packed = x.new_empty(chunks[0].packed_size)
    rooms = [x.new_empty(chunks[0].block_size) for _ in range(3)]
    distances = x.new_zeros(n, n, dtype=wide_dtype(x) if len(chunks) > _FLOAT32_TERMS else None)
    for chunk in chunks:
        block = chunk.block(rooms[0])
        chunk.to_block(x, packed, block)
        distances += pairwise.pair_matrix(block, None, None)
        chunk.stow(block, out)
    distances = shards.ranks.sum(distances.to(x.dtype)).nan_to_num_(math.nan, math.nan)
    # The two halves may have been added in different orders.
    distances = torch.maximum(distances, distances.T).contiguous()
    if lengthscale is None:
        median = distances if n == 1 else pairwise.median_distance(block, distances)
        lengthscale = lengthscale_of(median.item(), shards, x)
    for chunk in chunks:
        block, scores, forces = map(chunk.block, rooms)
        chunk.unstow(block, out)
        chunk.to_block(score, packed, scores)
        pairwise.direction(block, scores, lengthscale, kernel, distances, forces)
        chunk.to_rows(forces, packed, out)
    return lengthscale, distances
