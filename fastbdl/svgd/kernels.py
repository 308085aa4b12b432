"""The kernel of one run: its direction, and the statistics that show whether it has any effect."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastbdl.backends import pairwise
from fastbdl.backends.graphs import replayed
from fastbdl.backends.reference.pairwise import kernel_and_slope
from fastbdl.ops.particles import (
    Lengthscale,
    as_lengthscale,
    check_kernel,
    checked,
    median_lengthscale,
    median_rule,
    stored_distances,
)

# Past this many particles, the mean kernel value is that of an evenly spaced subset.
_SUMMARY_PARTICLES = 256


class IdentityKernelWarning(UserWarning):
    """The particles are too far apart for the lengthscale to interact."""


def _write_direction(
    x: Tensor, score: Tensor, rule: Lengthscale, name: str, out: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Returns the lengthscale, and the squared distances if they were stored."""
    distances, lengthscale = stored_distances(x), as_lengthscale(rule, x)
    if lengthscale is None:
        lengthscale = median_rule(x, distances)
    pairwise.direction(x, score, lengthscale, name, distances, out)
    return lengthscale, distances


def _new_direction(x: Tensor, score: Tensor, rule: Lengthscale, name: str) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(x)
    return out, _write_direction(x, score, rule, name, out)[0]


class Kernel:
    """A kernel's name and lengthscale. The name None leaves each particle to its own score."""

    def __init__(self, name: str | None, lengthscale: Lengthscale) -> None:
        if name is not None:
            check_kernel(name)
        fixed = as_lengthscale(lengthscale, torch.empty(0, dtype=torch.float64, device="cpu"))
        self.name = name
        self.lengthscale: Lengthscale = "median" if fixed is None else checked(fixed).item()
        self._last: tuple[Tensor, Tensor | None] | None = None
        self._has_warned = False
        self._out: Tensor | None = None

    def _output(self, x: Tensor) -> Tensor:
        # Page faults on a large new matrix can cost more than the arithmetic.
        if not x.is_cpu:
            return torch.empty_like(x)
        if self._out is None or (self._out.shape, self._out.dtype) != (x.shape, x.dtype):
            self._out = torch.empty_like(x)
        return self._out

    def _count(self, x: Tensor) -> int:
        return x.shape[0]

    def _every(self, step: int, x: Tensor) -> Tensor:
        return x[::step].contiguous()

    def _median_lengthscale(self, x: Tensor) -> Tensor:
        return median_lengthscale(x)

    def direction(self, x: Tensor, score: Tensor) -> Tensor:
        """`ops.svgd_direction` of contiguous working tensors. The next call may overwrite it."""
        if self.name is None:
            return score
        if x.is_cpu:
            out = self._output(x)
            self._last = _write_direction(x, score, self.lengthscale, self.name, out)
            return out
        direction, lengthscale = replayed(_new_direction, x, score, self.lengthscale, self.name)
        self._last = lengthscale, None
        return direction

    def statistics(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """The lengthscale and the mean of K off its diagonal in the last `direction`, given its x.

        Both are 0-d, so that nothing waits for the device.
        """
        n = self._count(x)
        if self.name is None or self._last is None or n == 1:
            return None
        (lengthscale, distances), step = self._last, math.ceil(n / _SUMMARY_PARTICLES)
        if distances is None:
            distances = pairwise.pair_matrix(self._every(step, x), None, None)
        elif step > 1:
            distances = distances[::step, ::step]
        scale, count = lengthscale.item() if lengthscale.is_cpu else lengthscale, distances.shape[0]
        if self.name == "rbf":  # A third of the operations that also finding the slope takes.
            values = distances.mul(-0.5 / scale**2).exp_()
        else:
            values = kernel_and_slope(distances, lengthscale, self.name)[0]
        return lengthscale, values.fill_diagonal_(0).sum().div_(count * (count - 1))

    def summary(self, x: Tensor, statistics: Sequence[Any] | None = None) -> tuple[float, float]:
        """The `statistics` as numbers, NaN where there are none.

        Warns, once, if all the other particles together weigh less than float32's rounding error.
        """
        scale, mean = map(float, statistics or self.statistics(x) or (math.nan, math.nan))
        if mean * (self._count(x) - 1) < 1e-7 and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"with lengthscale {scale:.3g} the kernel matrix is numerically the identity, so "
                'SVGD is acting as a plain ensemble. The median rule, lengthscale="median", would '
                f"give {self._median_lengthscale(x).item():.3g}",
                IdentityKernelWarning,
                stacklevel=3,
            )
        return scale, mean
