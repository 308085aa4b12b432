"""Certifies a posterior, and bounds a prior's mean on the same rows for comparison."""

import math
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from fastbdl.backends.noise import Noise, Stream
from fastbdl.models import storage
from fastbdl.models.data import Rows
from fastbdl.models.estimators import Estimators
from fastbdl.models.posterior import GaussianPosterior
from fastbdl.models.seeds import derive_seed, resolve_seed
from fastbdl.ops.checks import check_count
from fastbdl.pacbayes.audit import check_finite, check_matches_prior, check_same_function
from fastbdl.pacbayes.bounds import binomial_bound, check_probability, complexity, kl_inverse
from fastbdl.pacbayes.certificate import Certificate, certified_bound
from fastbdl.pacbayes.priors import Prior, check_prior
from fastbdl.pacbayes.scales import choose_scales

# What Monte Carlo may add to the bound by default, with a margin.
_SLACK = 0.0019
_PILOT = 8192


def split_deltas(delta: Any, delta_mc: Any, attempts: Any) -> tuple[float, float]:
    """One attempt's share of each."""
    delta, delta_mc = check_probability("delta", delta), check_probability("delta_mc", delta_mc)
    check_probability("delta + delta_mc", delta + delta_mc)
    attempts = check_count("attempts", attempts)
    return delta / attempts, delta_mc / attempts


def _likely_errors(estimators: Estimators, rows: Rows) -> np.ndarray:
    """Errors that span a 1 - 2e-9 interval for the posterior's, from a short pilot.

    The pilot has its own stream and a fixed seed, so N is settled before the certificate's noise is
    drawn, and does not depend on it.
    """
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")
    some = rows.subset(order[:_PILOT])
    pilot = estimators.estimate(some, math.ceil(_PILOT / len(some)), Noise(0, Stream.ESTIMATE))
    c = math.log(1e9) / pilot.samples
    low, high = 1 - kl_inverse(1 - pilot.mean, c), kl_inverse(pilot.mean, c)
    return low + (high - low) * np.linspace(0, 1, 40) ** 2


def _enough_samples(q: np.ndarray, c: float, delta_mc: float) -> int:
    """An N at which Monte Carlo adds under 0.002 to the bound at each of the errors q."""
    exact, samples = kl_inverse(q, c), 1000
    while (
        worst := (kl_inverse(kl_inverse(q, math.log(1 / delta_mc) / samples), c) - exact).max()
    ) > _SLACK:
        # The slack falls like 1 / N or slower, so this never overshoots by much.
        samples = math.ceil(samples * max(1.02, worst / _SLACK))
    return samples


def certify(
    posterior: GaussianPosterior,
    prior: Prior,
    data: Any,
    *,
    delta: float = 0.02,
    delta_mc: float = 0.01,
    seed: int | None = None,
    passes: int | None = None,
    block_rows: int = 1,
    attempts: int = 1,
    fresh: bool = False,
    progress: bool = True,
) -> Certificate:
    """Bound the error of a network drawn from `posterior`, with probability 1 - delta - delta_mc:

        kl_inverse(kl_inverse(error, log(1 / delta_mc) / N),
                   (KL + log(2 sqrt(n) / delta) + prior_cost) / n)

    The n rows are those of `data` that the prior has not seen; `fresh=True` declares that it saw
    none. N = n passes / block_rows; by default there are enough passes that Monte Carlo adds under
    0.002. To report the best of k certificates, give each `attempts=k`.

    >>> x = torch.randn(500, 3)
    >>> prior = Prior.at_init(lambda: torch.nn.Linear(3, 2), seed=0)
    >>> certificate = certify(prior.as_posterior(), prior, (x, x[:, 0] > 0), seed=0)
    >>> certificate.n, certificate.empirical_error < certificate.bound
    (500, True)
    """
    if not isinstance(posterior, GaussianPosterior):
        raise TypeError(f"posterior must be a GaussianPosterior, got a {type(posterior).__name__}")
    check_prior(prior)
    delta, delta_mc = split_deltas(delta, delta_mc, attempts)
    passes = None if passes is None else check_count("passes", passes)
    block_rows, seed = check_count("block_rows", block_rows), resolve_seed(seed)
    model, center = posterior.module(), prior.mean
    check_finite("the posterior", model)
    check_matches_prior("the posterior", model, prior.module())
    mean, std = posterior.mean.detach(), posterior.std.detach()
    if (mean.dtype, mean.device) != (center.dtype, center.device):
        raise ValueError(
            f"the posterior must be {center.dtype} on {center.device} as the prior is, "
            f"got {mean.dtype} on {mean.device}"
        )
    if not (std.isfinite() & (std > 0)).all():
        raise ValueError("the posterior's std must be positive and finite, got 0, NaN or inf")
    choice = choose_scales(posterior, center)

    with prior.held_out(data, derive_seed(seed, "certify"), fresh) as (classifier, rows):
        twin = prior.module()
        twin.load_state_dict(model.state_dict())
        check_same_function(model, twin, mean, rows.take(slice(16))[0])
        n, estimators = len(rows), Estimators(classifier, mean, std)
        if passes is None:
            c = complexity(choice.kl, choice.cost, n, delta)
            samples = _enough_samples(_likely_errors(estimators, rows), c, delta_mc)
            passes = math.ceil(samples * min(block_rows, n) / n)
        with tqdm(
            None, "Certifying", n * passes, unit="row", unit_scale=True, disable=not progress
        ) as bar:
            estimate = estimators.estimate(
                rows, passes, Noise(seed, Stream.CERTIFY), block_rows, bar.update
            )
    terms: dict[str, Any] = {
        "empirical_error": estimate.mean,
        "mc_samples": estimate.samples,
        "delta_mc": delta_mc,
        "kl": choice.kl,
        "prior_cost": choice.cost,
        "n": n,
        "delta": delta,
    }
    return Certificate(
        bound=certified_bound(**terms),
        **terms,
        attempts=int(attempts),
        passes=passes,
        estimator=estimate.estimator,
        seed=seed,
        prior=prior.origin,
        prior_indices=choice.indices,
        prior_scales=choice.scales,
        weights=storage.digest(mean, posterior.log_std, posterior.model.state),
    )


def held_out_bound(prior: Prior, data: Any, *, delta: float = 0.03, fresh: bool = False) -> float:
    """The exact binomial bound on the prior's mean network, from the rows that it has not seen.

    It needs no PAC-Bayes, so it is what a certificate from a learnt prior has to beat.
    """
    check_prior(prior)
    delta = check_probability("delta", delta)
    with prior.held_out(data, 0, fresh) as (classifier, rows):
        mean = classifier.like
        errors = Estimators(classifier, mean, torch.zeros_like(mean)).count(rows, 1, Noise(0))
    return binomial_bound(int(errors), len(rows), delta)
