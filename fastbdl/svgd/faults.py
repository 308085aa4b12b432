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


def check_finite(step: int, **values: Tensor) -> None:
    """Raise for the first of these (n, ...) tensors that has a particle with NaN or infinity."""
    for name, tensor in values.items():
        if math.isfinite(tensor.sum().item()):
            continue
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


def check_spread(name: str, x: Tensor) -> None:
    """Equal particles get equal updates, so they would act as one for ever."""
    if len(x) > 1 and torch.equal(x[1:], x[:-1]):
        raise ValueError(
            f"{name} must start at different points, got {len(x)} identical particles, "
            "which would never separate: add a little noise"
        )
