"""Stops a run at the first value that is not finite, before the kernel spreads it to all rows."""

import math
from typing import Any

import torch
from torch import Tensor

from fastbdl.distributed.shards import Shards


class NonFiniteError(FloatingPointError, ValueError):
    """A particle's loss, gradient or position is NaN or infinite. Steps count from 0.

    In a group, every rank raises it, and `particle` counts over all of them.

    `last_good` is what the run would have returned from the last particles that had a finite loss
    and gradient: a `Fit` for `train_svgd`, and a tensor for `sample_svgd`.
    """

    particle: int
    step: int
    last_good: Any = None


def _faulty(tensor: Tensor) -> list[int]:
    is_finite = torch.isfinite(tensor.reshape(len(tensor), math.prod(tensor.shape[1:]))).all(1)
    return (~is_finite).nonzero().flatten().tolist()


def check_finite(step: int, shards: Shards, **values: Tensor) -> float:
    """Raise for the first of these (n, ...) tensors that has a particle with NaN or infinity.

    Returns the sum of the first, over all ranks. It waits for the device once.
    """
    sums = [tensor.sum() for tensor in values.values()]
    totals = [each.item() for each in sums] if sums[0].is_cpu else torch.stack(sums).tolist()
    ranks = shards.ranks
    if ranks.group is not None:
        totals = list(map(sum, zip(*ranks.gather_numbers(*totals), strict=True)))
    if math.isfinite(sum(totals)):
        return totals[0]
    for name, tensor in values.items():
        own = [shards.own.start + row for row in _faulty(tensor)]
        bad = [(i, rank) for rank, found in enumerate(ranks.gather_objects(own)) for i in found]
        if bad:  # Otherwise only the sum overflowed.
            particle, rank = bad[0]
            place = "" if ranks.group is None else f" on rank {rank}"
            others = f" (and {len(bad) - 1} more)" if len(bad) > 1 else ""
            error = NonFiniteError(
                f"the {name.replace('_', ' ')} of particle {particle}{place}{others} is not finite "
                f"at step {step}: look for NaN or infinity in the inputs, or lower lr"
            )
            error.particle, error.step = particle, step
            raise error
    return totals[0]


def check_spread(name: str, x: Tensor, shards: Shards) -> None:
    """Equal particles get equal updates, so they would act as one for ever."""
    if shards.total > 1 and shards.are_equal(x):
        raise ValueError(
            f"{name} must start at different points, got {shards.total} identical particles, "
            "which would never separate: add a little noise"
        )
