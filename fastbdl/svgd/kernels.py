"""The kernel of one run: its direction, and the statistics that show whether it has any effect."""

import math
import warnings

import torch
from torch import Tensor

from fastbdl import ops
from fastbdl.backends import pairwise
from fastbdl.backends.reference.pairwise import kernel_and_slope
from fastbdl.ops.particles import Lengthscale, as_lengthscale, check_kernel, checked, median_rule

# Past this many particles, the mean kernel value is that of an evenly spaced subset.
_SUMMARY_PARTICLES = 2048


class IdentityKernelWarning(UserWarning):
    """The particles are too far apart for the lengthscale to interact."""


class Kernel:
    """A kernel's name and lengthscale. The name None leaves each particle to its own score."""

    def __init__(self, name: str | None, lengthscale: Lengthscale) -> None:
        if name is not None:
            check_kernel(name)
        fixed = as_lengthscale(lengthscale, torch.empty(0, dtype=torch.float64, device="cpu"))
        self.name = name
        self.lengthscale: Lengthscale = "median" if fixed is None else checked(fixed).item()
        self._has_warned = False

    def direction(self, x: Tensor, score: Tensor, out: Tensor | None = None) -> Tensor:
        if self.name is None:
            return score
        return ops.svgd_direction(x, score, lengthscale=self.lengthscale, kernel=self.name, out=out)

    def summary(self, x: Tensor) -> tuple[float, float]:
        """The lengthscale and the mean of K off its diagonal; NaN where there is none.

        Warns, once, if the other particles together weigh less than float32's rounding error.
        """
        if self.name is None or len(x) == 1:
            return math.nan, math.nan
        some = x[:: math.ceil(len(x) / _SUMMARY_PARTICLES)].contiguous()
        distances = pairwise.pair_matrix(some, None, None)
        lengthscale = as_lengthscale(self.lengthscale, x)
        if lengthscale is None:
            lengthscale = median_rule(x, distances if len(some) == len(x) else None)
        values = kernel_and_slope(distances, lengthscale, self.name)[0].fill_diagonal_(0)
        mean = values.sum().item() / (len(some) * (len(some) - 1))
        if mean * (len(x) - 1) < 1e-7 and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"with lengthscale {lengthscale.item():.3g} the kernel matrix is numerically the "
                "identity, so SVGD is acting as a plain ensemble. The median rule, "
                f'lengthscale="median", would give {ops.median_lengthscale(x).item():.3g}',
                IdentityKernelWarning,
                stacklevel=3,
            )
        return lengthscale.item(), mean
