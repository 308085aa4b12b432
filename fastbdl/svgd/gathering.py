"""The predictions and the record of particles that are spread over the ranks."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastbdl.distributed.shards import Shards
from fastbdl.models.data import Rows
from fastbdl.models.particles import Particles
from fastbdl.models.storage import digest
from fastbdl.models.tracing import tensors_in
from fastbdl.svgd.pieces import common_values, merge, put_together, take_apart
from fastbdl.svgd.prediction import predict

Block = tuple[Any, Any, Any]  # inputs, outputs and targets

_GATHERED_VALUES = 2**22  # of the outputs of all the particles on a block of rows


def predict_all(
    particles: Particles, rows: Rows, shards: Shards, flat: Tensor | None
) -> Iterator[Block]:
    """As `predict`, with the outputs of every rank's particles. All must give the same rows."""
    ranks = shards.ranks
    ranks.agree(**{"the number of rows": len(rows), "the batch size": rows.block})
    for block in predict(particles, rows, flat):
        # A rank sizes its blocks by its own particles, so each gathers what all have ready.
        count = most = 1
        if rows.block is None:
            count = len(tensors_in(block[0])[0])
            values = shards.total * sum(tensor[0].numel() for tensor in tensors_in(block[1]))
            most = max(1, _GATHERED_VALUES * count // max(values, 1))
        done = 0
        while done < count:
            size = int(min(ready for (ready,) in ranks.gather_numbers(min(count - done, most))))
            x, outputs, y = block if size == count else _some_rows(block, done, size)
            ranks.agree(**{"the hash of the data": digest(tensors_in(x))})
            yield x, tree_map_only(Tensor, shards.gather, outputs), y
            done += size


def _some_rows(block: Block, start: int, count: int) -> Block:
    x, outputs, y = (
        tree_map_only(Tensor, partial(torch.narrow, dim=dim, start=start, length=count), part)
        for part, dim in zip(block, (0, 1, 0), strict=True)
    )
    return x, outputs, y


def whole_record(particles: Particles, shards: Shards) -> dict[str, Any] | None:
    """On rank 0, the `record` of all the particles, on the CPU."""
    record = particles.record()
    state = {"x": record["flat"], "model": record["model"]}
    rest, pieces = take_apart(state | {"common": common_values(particles.model, shards)}, shards)
    # Pickle would send the whole storage under a view.
    collected = shards.ranks.collect(
        tree_map_only(Tensor, lambda t: t.to("cpu", copy=True), pieces)
    )
    if not collected:
        return None
    state = put_together(rest, merge(collected), range(shards.total))
    return record | {"flat": state["x"], "model": state["model"]}
