"""The binary kl, its inverse and their relaxations, and the KL between Gaussians.

Functions of (q, c) take floats, arrays or tensors, and broadcast. They give a float for floats, and
otherwise float64 values of the same kind. In a bound, q is the error and c the complexity,
(KL + log(2 sqrt(n) / delta) + prior_cost) / n.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastbdl.ops.checks import check_count, check_positive

_TINY = 1e-300


def _read(name: str, value: Any, most: float) -> np.ndarray:
    if isinstance(value, Tensor):
        if value.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} must be detached: this function has no derivative")
        value = value.detach().cpu().double()
    array = np.asarray(value)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a number, an array or a tensor, got {value!r}")
    if not (valid := (array >= 0) & (array <= most)).all():
        raise ValueError(f"{name} must be in [0, {most}], got {array[~valid][0]}")
    return array.astype(np.float64)


def _apply(formula: Callable[..., np.ndarray], q: Any, name: str, other: Any, most: float) -> Any:
    arrays = _read("q", q, 1), _read(name, other, most)
    with np.errstate(all="ignore"):
        result = formula(*arrays)
    for value in (q, other):
        if isinstance(value, Tensor):
            return torch.as_tensor(result, device=value.device)
    return result if np.ndim(result) else float(result)


def _kl(q: np.ndarray, gap: np.ndarray) -> np.ndarray:
    """kl(q || q + gap) for 0 < q < 1. Its error is about eps |gap|, however small the gap is."""
    return -q * np.log1p(gap / q) - (1 - q) * np.log1p(-gap / (1 - q))


def binary_kl(q: Any, p: Any) -> Any:
    """kl(q || p) = q log(q / p) + (1 - q) log((1 - q) / (1 - p)).

    >>> round(binary_kl(0.1, 0.5), 6)
    0.368064
    """

    def term(a: np.ndarray, b: np.ndarray, gap: np.ndarray) -> np.ndarray:
        log = np.where(abs(gap) < a / 2, -np.log1p(gap / a), np.log(a) - np.log(b))
        return np.where(a > 0, a * log, 0)

    return _apply(
        lambda q, p: np.maximum(term(q, p, p - q) + term(1 - q, 1 - p, q - p), 0), q, "p", p, 1
    )


def _invert(given: np.ndarray, c: np.ndarray) -> np.ndarray:
    q = np.maximum(given, _TINY)
    # Two upper bounds on the answer: the quadratic one, and one whose distance from 1 is right to
    # within a factor of e. kl is convex, so Newton's steps from above never cross the root.
    near_one = -(1 - q) * np.expm1((q * np.log(q) - c) / (1 - q))
    gap = np.minimum(c + np.sqrt(c) * np.sqrt(c + 2 * q), near_one)
    is_one = (q == 1) | (q + gap >= 1 - 1e-13)
    for _ in range(40):
        step = (_kl(q, gap) - c) * (q + gap) * (1 - q - gap) / gap
        step = np.where(is_one | ~(step > 1e-15 * (q + gap)), 0, step)
        if not step.any():
            break
        gap = gap - step
    # Rounding moves the root by a few eps of itself. This covers it many times over.
    return np.where(c == 0, given, np.where(is_one, 1, (q + gap) * (1 + 2e-14)))


def kl_inverse(q: Any, c: Any) -> Any:
    """sup{p : kl(q || p) <= c}: never below the true value, and within 1e-12 of it.

    >>> round(kl_inverse(0.5, 0.6), 6)
    0.917973
    """
    return _apply(_invert, q, "c", c, math.inf)


def classic_bound(q: Any, c: Any) -> Any:
    """q + sqrt(c / 2): `kl_inverse` relaxed by Pinsker's inequality. Torch can differentiate it.

    >>> classic_bound(0.25, 0.125)
    0.5
    """
    return q + (c / 2) ** 0.5


def quadratic_bound(q: Any, c: Any) -> Any:
    """(sqrt(q + c / 2) + sqrt(c / 2))^2, tighter below 1/4. Torch can differentiate it.

    >>> quadratic_bound(0.0, 0.125)
    0.25
    """
    return ((q + c / 2) ** 0.5 + (c / 2) ** 0.5) ** 2


def lambda_bound(q: Any, c: Any, lam: Any = None) -> Any:
    """(q + c / lam) / (1 - lam / 2) for 0 < lam < 2. Torch can differentiate it.

    It holds for every `lam` at once. The default is the best, 2 / (1 + sqrt(1 + 2 q / c)), at which
    it equals `quadratic_bound`.

    >>> lambda_bound(0.125, 0.125, lam=1.0)
    0.5
    """
    if lam is None:
        return quadratic_bound(q, c)
    if not bool(torch.as_tensor((lam > 0) & (lam < 2)).all()):
        raise ValueError(f"lam must be between 0 and 2, got {lam}")
    return (q + c / lam) / (1 - lam / 2)


def complexity(kl: float, prior_cost: float, n: int, delta: float) -> float:
    """The c of a bound on n rows."""
    return (kl + math.log(2 * math.sqrt(n) / delta) + prior_cost) / n


def check_probability(name: str, value: Any) -> float:
    """Require a number strictly between 0 and 1."""
    if check_positive(name, value) >= 1:
        raise ValueError(f"{name} must be below 1, got {value}")
    return float(value)


def binomial_bound(errors: int, n: int, delta: float) -> float:
    """The exact test-set bound: the p at which P(Binomial(n, p) <= errors) = delta.

    >>> round(binomial_bound(0, 100, 0.05), 4)
    0.0295
    """
    errors, n = check_count("errors", errors, least=0), check_count("n", n)
    log_delta = math.log(check_probability("delta", delta))
    if errors > n:
        raise ValueError(f"errors must be at most n, {n}, got {errors}")
    k = torch.arange(errors + 1, dtype=torch.float64, device="cpu")
    log_ways = math.lgamma(n + 1) - (k + 1).lgamma() - (n - k + 1).lgamma()
    low, high = 0.0, 1.0
    for _ in range(45):
        p = (low + high) / 2
        log_tail = (log_ways + k * math.log(p) + (n - k) * math.log1p(-p)).logsumexp(0)
        low, high = (p, high) if log_tail > log_delta else (low, p)
    return high


def gaussian_kl(mean: Tensor, std: Any, prior_mean: Any, prior_std: Any) -> Tensor:
    """KL(N(mean, std^2) || N(prior_mean, prior_std^2)), summed over the weights in float64.

    With r = log(std / prior_std), each weight adds
    (expm1(2 r) - 2 r + (mean - prior_mean)^2 / prior_std^2) / 2. Differentiable; broadcasts.

    >>> float(gaussian_kl(torch.ones(6), 1.0, 0.0, 1.0))
    3.0
    """
    device = mean.device if isinstance(mean, Tensor) else None
    mean, std, prior_mean, prior_std = (
        torch.as_tensor(value, dtype=torch.float64, device=device)
        for value in (mean, std, prior_mean, prior_std)
    )
    for name, value in (("std", std), ("prior_std", prior_std)):
        if not (value > 0).all():
            raise ValueError(f"{name} must be positive, got {value.min().item()}")
    r = (std / prior_std).log()
    return ((2 * r).expm1() - 2 * r + ((mean - prior_mean) / prior_std).square()).sum() / 2
