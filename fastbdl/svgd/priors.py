"""Priors over a network's flat weight vector."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from fastbdl.ops.checks import check_positive


@dataclass(frozen=True)
class GaussianPrior:
    """Each weight is N(0, std^2).

    >>> GaussianPrior(0.5).std
    0.5
    """

    std: float = 1.0

    def __post_init__(self) -> None:
        check_positive("std", self.std)


@dataclass(frozen=True)
class LearntPrecision:
    """A precision under a Gamma(shape, rate) prior, which each particle carries as a log."""

    shape: float = 1.0
    rate: float = 0.1

    def __post_init__(self) -> None:
        check_positive("shape", self.shape)
        check_positive("rate", self.rate)


class CollapseWarning(UserWarning):
    """A learnt weight precision has pulled the weights to zero."""


class HierarchicalPrior(LearntPrecision):
    """Each weight is N(0, 1 / precision), and each particle learns its own precision.

    The precision is Gamma(shape, rate). It starts at 1 and moves as a log u, whose density has the
    Jacobian in it:

        log p(w, u) = (d / 2 + shape) u - (|w|^2 / 2 + rate) exp(u) + constant

    With far more weights than particles, SVGD seeks the mode of this density, which on little or
    noisy data is w = 0. Choose the length of training on held-out rows; a collapse warns.

    >>> HierarchicalPrior()
    HierarchicalPrior(shape=1.0, rate=0.1)
    """


Prior = GaussianPrior | HierarchicalPrior | Distribution | Callable[[Tensor], Tensor] | None


def check_prior(prior: Any) -> None:
    is_known = isinstance(prior, GaussianPrior | HierarchicalPrior | Distribution | None)
    if not is_known and (isinstance(prior, type) or not callable(prior)):
        raise TypeError(
            "prior must be a GaussianPrior(std), a HierarchicalPrior(), a torch distribution, a "
            f"function from weights (n, d) to log densities (n,), or None, got {prior!r}"
        )


def warn_of_collapse(prior: HierarchicalPrior, precisions: Any, size: int) -> None:
    """Warn if the particles' precisions are near the value that `size` zero weights would give."""
    precision = precisions.median().item()
    if size > len(precisions) and precision > (size / 2 + prior.shape) / prior.rate / 2:
        warnings.warn(
            f"HierarchicalPrior has pulled the weights to zero, with a precision of "
            f"{precision:.0f}, so the networks may predict a constant. Unless the data holds no "
            "signal, use fewer epochs, a lower lr or a GaussianPrior",
            CollapseWarning,
            stacklevel=3,
        )


def value_and_score(name: str, log_prob: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """A log density at the rows of x, (n,), and its gradient, (n, d)."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        value = log_prob(x)
        if not isinstance(value, Tensor) or value.shape not in (x.shape[:1], (len(x), 1)):
            got = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(
                f"{name} must map {tuple(x.shape)} to one value a particle, ({len(x)},), got {got}"
            )
        if not value.requires_grad:
            raise ValueError(f"{name} must be differentiable by autograd, got a detached result")
        return value.detach(), torch.autograd.grad(value.sum(), x)[0]


def custom_score(prior: Any, weights: Tensor) -> Tensor:
    """The gradient of the log of a user's prior. A distribution of scalars serves each weight."""

    def log_prob(w: Tensor) -> Tensor:
        return prior.log_prob(w).reshape(len(w), -1).sum(1)

    return value_and_score(
        "prior", log_prob if isinstance(prior, Distribution) else prior, weights
    )[1]
