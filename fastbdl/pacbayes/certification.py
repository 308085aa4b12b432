"""Certifies a posterior, and bounds a prior's mean on the same rows for comparison."""

import math
from typing import Any

import numpy as np
import torch

from fastbdl.backends.noise import Noise, Stream
from fastbdl.distributed.ranks import Group, Ranks
from fastbdl.models import storage
from fastbdl.models.data import Rows
from fastbdl.models.estimators import Estimators
from fastbdl.models.posterior import GaussianPosterior
from fastbdl.models.seeds import derive_seed
from fastbdl.models.tally import Tally
from fastbdl.ops.checks import check_count
from fastbdl.pacbayes.audit import check_finite, check_matches_prior, check_same_function
from fastbdl.pacbayes.bounds import binomial_bound, check_probability, complexity, kl_inverse
from fastbdl.pacbayes.certificate import Certificate, certified_bound
from fastbdl.pacbayes.priors import Prior, check_prior
from fastbdl.pacbayes.runs import Run
from fastbdl.pacbayes.scales import Choice, choose_scales, index_cost

# What Monte Carlo may add to the bound by default, with a margin.
_SLACK = 0.0019
_PILOT = 8192


def split_deltas(delta: Any, delta_mc: Any, attempts: Any) -> tuple[float, float]:
    """One attempt's share of each."""
    delta, delta_mc = check_probability("delta", delta), check_probability("delta_mc", delta_mc)
    check_probability("delta + delta_mc", delta + delta_mc)
    attempts = check_count("attempts", attempts)
    return delta / attempts, delta_mc / attempts


def _likely_errors(estimators: Estimators, rows: Rows, ranks: Ranks) -> np.ndarray:
    """Errors that span a 1 - 2e-9 interval for the posterior's, from a short pilot.

    The pilot has its own stream and a fixed seed, so N is settled before the certificate's noise is
    drawn, and does not depend on it.
    """
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")
    some = rows.subset(order[:_PILOT])
    passes = math.ceil(_PILOT / len(some))
    pilot = estimators.estimate(some, passes, Noise(0, Stream.ESTIMATE), tally=Tally(ranks))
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


def _checked_choice(posterior: GaussianPosterior, prior: Prior) -> Choice:
    """The prior's scales, for a posterior that differs from it only in what the KL counts."""
    if not isinstance(posterior, GaussianPosterior):
        raise TypeError(f"posterior must be a GaussianPosterior, got a {type(posterior).__name__}")
    check_prior(prior)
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
    return choose_scales(posterior, center)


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
    checkpoint: storage.PathLike | None = None,
    group: Group = None,
    progress: bool = True,
) -> Certificate:
    """Bound the error of a network drawn from `posterior`, with probability 1 - delta - delta_mc:

        kl_inverse(kl_inverse(error, log(1 / delta_mc) / N),
                   (KL + log(2 sqrt(n) / delta) + prior_cost) / n)

    The n rows are those of `data` that the prior has not seen; `fresh=True` declares that it saw
    none. N = n passes / block_rows; by default there are enough passes that Monte Carlo adds under
    0.002. To report the best of k certificates, give each `attempts=k`.

    A run resumes from its `checkpoint`. The ranks of a process `group` share the Monte Carlo work:
    each gives the same arguments, and gets the certificate that one process would.

    >>> x = torch.randn(500, 3)
    >>> prior = Prior.at_init(lambda: torch.nn.Linear(3, 2), seed=0)
    >>> certificate = certify(prior.as_posterior(), prior, (x, x[:, 0] > 0), seed=0)
    >>> certificate.n, certificate.empirical_error < certificate.bound
    (500, True)
    """
    ranks = Ranks(group)
    with ranks.together():
        choice = _checked_choice(posterior, prior)
        delta, delta_mc = split_deltas(delta, delta_mc, attempts)
        passes = None if passes is None else check_count("passes", passes)
        block_rows = check_count("block_rows", block_rows)
        run = Run("certificate", seed, checkpoint if ranks.rank == 0 else None)
        seed = ranks.seed(seed, lambda _: run.seed)
        with prior.held_out(data, derive_seed(seed, "certify"), fresh) as (classifier, rows):
            model, twin, mean = posterior.module(), prior.module(), posterior.mean.detach()
            twin.load_state_dict(model.state_dict())
            check_same_function(model, twin, mean, classifier.probe(rows))
            settings: dict[str, Any] = {"seed": seed, "block_rows": block_rows}
            if ranks.size > 1 or checkpoint is not None:
                settings |= {"posterior": posterior.digest(), "data": rows.digest()}
                shared = {"delta": delta, "delta_mc": delta_mc, "attempts": attempts}
                ranks.agree(
                    **settings, **shared, passes=passes, prior=(prior.origin, prior.digest())
                )
            n, estimators = len(rows), Estimators(classifier, mean, posterior.std)
            if passes is None:
                c = complexity(choice.kl, choice.cost, n, delta)
                samples = _enough_samples(_likely_errors(estimators, rows, ranks), c, delta_mc)
                passes = math.ceil(ranks.gather_objects(samples)[0] * min(block_rows, n) / n)
            label = "Certifying" if progress else None
            tally = Tally(ranks, run.checkpoint, settings | {"passes": passes}, label)
            noise = Noise(seed, Stream.CERTIFY)
            estimate = estimators.estimate(rows, passes, noise, block_rows, tally)
        # A sum of floats can round differently on each rank.
        kl, indices, scales = ranks.gather_objects((choice.kl, choice.indices, choice.scales))[0]
    terms: dict[str, Any] = {
        "empirical_error": estimate.mean,
        "mc_samples": estimate.samples,
        "delta_mc": delta_mc,
        "kl": kl,
        "prior_cost": sum(map(index_cost, indices)),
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
        prior_indices=indices,
        prior_scales=scales,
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
