"""The particles' predictions as one distribution, an equal mixture, with the metrics of a paper."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastbdl.models.data import as_column, class_labels, fit_shape, move
from fastbdl.ops.checks import check_count, check_positive


def _check_level(name: str, level: float) -> float:
    if check_positive(name, level) >= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {level}")
    return level


def _log_mean_exp(values: Tensor) -> Tensor:
    return values.logsumexp(1) - math.log(values.shape[1])


def _sum_by_row(values: Tensor, keep: int = 1) -> Tensor:
    return values.reshape(*values.shape[:keep], -1).sum(-1)


@dataclass(frozen=True)
class GaussianMixture:
    """Regression: row b is N(means[b, i], noise_std[i]^2) for a particle i picked at random.

    `means` is (B, n, ...), and `noise_std` broadcasts against one row of it.

    >>> mixture = GaussianMixture(torch.zeros(1, 4, 1), torch.ones(4, 1))
    >>> mixture.interval(0.95)
    (tensor([[-1.9600]]), tensor([[1.9600]]))
    """

    means: Tensor
    noise_std: Tensor

    @property
    def mean(self) -> Tensor:
        return self.means.mean(1)

    @property
    def std(self) -> Tensor:
        """Of the mixture: the particles' disagreement and the noise together."""
        return ((self.means - self.mean[:, None]).square() + self.noise_std.square()).mean(1).sqrt()

    def _target(self, y: Any) -> Tensor:
        return fit_shape(move(as_column(y), self.means), self.means[:, 0].shape).to(
            self.means.dtype
        )

    def _standardised(self, y: Any) -> Tensor:
        return (self._target(y)[:, None] - self.means) / self.noise_std

    def log_likelihood(self, y: Any) -> Tensor:
        """log p(y[b] | x[b]) for each row, (B,): the log of the particles' mean density."""
        z = self._standardised(y)
        log_densities = -(z.square() + math.log(2 * math.pi)) / 2 - self.noise_std.log()
        return _log_mean_exp(_sum_by_row(log_densities, 2))

    def cdf(self, y: Any) -> Tensor:
        """The probability that each output is below its value in y."""
        return torch.special.ndtr(self._standardised(y)).mean(1)

    def quantile(self, q: float) -> Tensor:
        """The value that each output is below with probability q, by bisection."""
        z = torch.special.ndtri(torch.tensor(_check_level("q", q), dtype=torch.float64)).item()
        # The mixture's quantile lies among those of its parts.
        low, high = (self.means + z * self.noise_std).aminmax(dim=1)
        for _ in range(round(-math.log2(torch.finfo(low.dtype).eps)) + 4):
            middle = (low + high) / 2
            is_below = self.cdf(middle) < q
            low, high = middle.where(is_below, low), high.where(is_below, middle)
        return (low + high) / 2

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The central interval that holds a new observation with this probability, with noise."""
        tail = (1 - _check_level("level", level)) / 2
        return self.quantile(tail), self.quantile(1 - tail)

    def entropy(self) -> Tensor:
        """In nats, summed over each row's outputs, (B,), by Gauss-Hermite quadrature."""
        steps = torch.arange(1, 32, dtype=torch.float64, device="cpu").sqrt()
        nodes, vectors = torch.linalg.eigh(steps.diag(1) + steps.diag(-1))
        total, scales = torch.zeros_like(self.mean), self.noise_std.expand(self.means.shape[1:])
        for centre, scale in zip(self.means.unbind(1), scales, strict=True):
            for node, weight in zip(nodes.tolist(), vectors[0].square().tolist(), strict=True):
                z = self._standardised(centre + node * scale)
                total -= weight * _log_mean_exp(-z.square() / 2 - scales.log())
        return _sum_by_row(total / len(scales) + math.log(2 * math.pi) / 2)

    def reliability(self, y: Any) -> tuple[Tensor, Tensor]:
        """q = 0.01, ..., 0.99, and the share of the targets that lie under their quantile q."""
        ranks = self.cdf(y).flatten().sort().values
        levels = torch.arange(1, 100).to(ranks) / 100
        # NaN sorts last, and spoils every share.
        return levels, torch.searchsorted(ranks, levels, right=True) / len(ranks) + 0 * ranks[-1]

    def calibration_error(self, y: Any) -> float:
        """The mean gap between the two sides of `reliability`."""
        levels, shares = self.reliability(y)
        return (shares - levels).abs().mean().item()

    def metrics(self, y: Any) -> dict[str, float]:
        """RMSE of the mean, log-likelihood a row, coverage of the 95% interval, and calibration."""
        is_covered = (self.cdf(y) - 0.5).abs() <= 0.475
        return {
            "rmse": (self.mean - self._target(y)).square().mean().sqrt().item(),
            "log_likelihood": self.log_likelihood(y).mean().item(),
            "coverage_95": is_covered.float().mean().item(),
            "calibration_error": self.calibration_error(y),
        }


@dataclass(frozen=True)
class CategoricalMixture:
    """Classification: particle i gives class c of row b the probability exp(log_probs[b, i, c]).

    `log_probs` is (B, n, C), or (B, n, ..., C) where a row has several labels.

    >>> mixture = CategoricalMixture(torch.tensor([[[0.9, 0.1], [0.1, 0.9]]]).log())
    >>> mixture.prob, mixture.entropy(), mixture.mutual_information()
    (tensor([[0.5000, 0.5000]]), tensor([0.6931]), tensor([0.3681]))
    """

    log_probs: Tensor

    @property
    def prob(self) -> Tensor:
        """The mean of the particles' probabilities, (B, C)."""
        return self.log_probs.exp().mean(1)

    def _labels(self, y: Any) -> Tensor:
        classes, y = self.log_probs.shape[-1], move(as_column(y), self.log_probs)
        return class_labels(y, 1 if classes == 2 else classes, self.log_probs[:, 0, ..., 0].shape)

    def log_likelihood(self, y: Any) -> Tensor:
        """log p(y[b] | x[b]) for each row, (B,): the log of the particles' mean probability."""
        index = self._labels(y)[:, None, ..., None].expand(*self.log_probs.shape[:-1], 1)
        return _log_mean_exp(_sum_by_row(self.log_probs.gather(-1, index), 2))

    def entropy(self) -> Tensor:
        """Of `prob`, in nats, (B,)."""
        return _sum_by_row(torch.special.entr(self.prob))

    def mutual_information(self) -> Tensor:
        """The part of the entropy that comes from the particles' disagreement, (B,)."""
        own = _sum_by_row(torch.special.entr(self.log_probs.exp()), 2).mean(1)
        return (self.entropy() - own).clamp_min(0)

    def _confidence_and_hits(self, y: Any) -> tuple[Tensor, Tensor]:
        prob, labels = self.prob, self._labels(y)[..., None]
        # A tie for the top, or NaN, is a miss.
        hits = prob.gather(-1, labels) > prob.scatter(-1, labels, -1.0).amax(-1, keepdim=True)
        return prob.amax(-1).flatten(), hits.flatten().to(prob.dtype)

    def reliability(self, y: Any, bins: int = 15) -> tuple[Tensor, Tensor, Tensor]:
        """For equal bins of confidence that are not empty: mean confidence, accuracy and share."""
        confidence, hits = (values.cpu().double() for values in self._confidence_and_hits(y))
        index = (
            (confidence.nan_to_num(0.0) * check_count("bins", bins)).ceil().long().clamp(1, bins)
        )
        counts = index.bincount()
        means = [(index.bincount(values) / counts)[counts > 0] for values in (confidence, hits)]
        return means[0], means[1], counts[counts > 0] / len(index)

    def calibration_error(self, y: Any, bins: int = 15) -> float:
        """Expected calibration error: the gap between accuracy and confidence, averaged by bin."""
        confidence, accuracy, share = self.reliability(y, bins)
        return ((accuracy - confidence).abs() * share).sum().item()

    def metrics(self, y: Any) -> dict[str, float]:
        """Accuracy of `prob`, and log-likelihood, calibration error and entropy a row."""
        return {
            "accuracy": self._confidence_and_hits(y)[1].mean().item(),
            "log_likelihood": self.log_likelihood(y).mean().item(),
            "calibration_error": self.calibration_error(y),
            "entropy": self.entropy().mean().item(),
        }
