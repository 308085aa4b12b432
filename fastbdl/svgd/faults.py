"""Stops a run at the first value that is not finite, before the kernel spreads it to all rows."""

import math
from typing import Any

import torch
from torch import Tensor


class NonFiniteError(FloatingPointError, ValueError):
    """A particle's loss, gradient or position is NaN or infinite. Steps count from 0.

    `last_good` is what the run would have returned from the last particles that had a finite loss
    and gradient: a `Fit` for `train_svgd`, and a tensor for `sample_svgd`.
    """

    particle: int
    step: int
    last_good: Any = None


def check_finite(step: int, **values: Tensor) -> float:
    """Raise for the first of these (n, ...) tensors that has a particle with NaN or infinity.

    Returns the sum of the first. It waits for the device once.
    """
    sums = [tensor.sum() for tensor in values.values()]
    totals = [each.item() for each in sums] if sums[0].is_cpu else torch.stack(sums).tolist()
    if math.isfinite(sum(totals)):
        return totals[0]
    for name, tensor in values.items():
        is_finite = torch.isfinite(tensor.reshape(len(tensor), -1)).all(1)
        bad = (~is_finite).nonzero().flatten().tolist()
        if bad:  # Otherwise only the sum overflowed.
            others = f" (and {len(bad) - 1} more)" if len(bad) > 1 else ""
            error = NonFiniteError(
                f"the {name.replace('_', ' ')} of particle {bad[0]}{others} is not finite at step "
                f"{step}: look for NaN or infinity in the inputs, or lower lr"
            )
            error.particle, error.step = bad[0], step
            raise error
    return totals[0]


def check_spread(name: str, x: Tensor) -> None:
    """Equal particles get equal updates, so they would act as one for ever."""
    if len(x) > 1 and torch.equal(x[1:], x[:-1]):
        raise ValueError(
            f"{name} must start at different points, got {len(x)} identical particles, "
            "which would never separate: add a little noise"
        )
