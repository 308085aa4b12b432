"""Finds a posterior with a small bound."""

import math
import numbers
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastbdl.backends.noise import Noise, Stream
from fastbdl.models import storage
from fastbdl.models.attributes import summarise
from fastbdl.models.data import labelled_rows
from fastbdl.models.estimators import Estimators
from fastbdl.models.layout import flatten
from fastbdl.models.particles import MakeModel
from fastbdl.models.posterior import GaussianPosterior, widened
from fastbdl.models.seeds import derive_seed
from fastbdl.ops.checks import check_count, check_positive
from fastbdl.pacbayes import bounds, scales
from fastbdl.pacbayes.audit import check_finite, check_matches_prior
from fastbdl.pacbayes.certificate import Certificate
from fastbdl.pacbayes.certification import certify, split_deltas
from fastbdl.pacbayes.descent import Descent, Objective
from fastbdl.pacbayes.features import likely_units
from fastbdl.pacbayes.priors import Prior, check_prior, sized_by
from fastbdl.pacbayes.runs import Batches, Run
from fastbdl.pacbayes.units import Units

_OBJECTIVES: dict[str, Objective] = {
    "kl": bounds.kl_inverse,
    "classic": bounds.classic_bound,
    "quadratic": bounds.quadratic_bound,
    "lambda": bounds.lambda_bound,
}
_TRIAL_STEPS = 400


def _read_objective(objective: Any) -> Objective:
    if callable(objective):
        return objective
    if not isinstance(objective, str) or objective not in _OBJECTIVES:
        raise ValueError(f"objective must be one of {list(_OBJECTIVES)}, got {objective!r}")
    return _OBJECTIVES[objective]


def _first_scales(prior: Prior, mean: Tensor, n: int, is_informed: bool) -> list[float]:
    """From a random prior it is cheapest to learn the first layer and leave the others quiet.

    No layer starts so narrow that its distance from the prior puts the KL above n / 2 in all.
    """
    moves = (mean - prior.mean).split(list(prior.layer_sizes().values()))
    result = []
    for i, (magnitude, move) in enumerate(zip(prior.layer_magnitudes(), moves, strict=True)):
        usual = magnitude * (1.0 if i == 0 and not is_informed else 0.1)
        scale = max(usual, float(move.norm()) * math.sqrt(len(moves) / n))
        result.append(min(max(scale, scales.BOTTOM), scales.TOP))
    return result


def _guessing_errors(batches: Batches) -> int:
    """The errors of always answering the commonest class."""
    labels = torch.cat([labels for _, labels in batches.pieces()])
    return len(labels) - int(labels.bincount().max())


def _best_units(
    batches: Batches, descend: Callable[..., Descent], steps: int, progress: bool
) -> Units | None:
    """The units in which a short run finds the least bound, with their cost in it."""
    affordable = len(batches.rows) / 2
    likely = [
        u for u in likely_units(batches) if sum(map(scales.index_cost, u.indices)) < affordable
    ]

    def trial(units: Units | None) -> float:
        descent = descend(steps=min(steps, _TRIAL_STEPS), units=units)
        try:
            Run("units", 0, None).complete(descent, {}, progress)
        except FloatingPointError:  # Features can be too large for float32 in their own units.
            return math.inf
        return descent.estimate()

    return min([*likely, None], key=trial) if likely else None


def optimize_bound(
    prior: Prior,
    data: Any,
    *,
    start: nn.Module | None = None,
    objective: str | Objective = "kl",
    epochs: int | None = None,
    batch_size: int = 256,
    lr: float = 0.1,
    delta: float = 0.02,
    seed: int | None = None,
    fresh: bool = False,
    checkpoint: storage.PathLike | None = None,
    progress: bool = True,
) -> GaussianPosterior:
    """Minimise the bound over a posterior's means and stds and the prior's scale for each layer.

    It trains in eval mode on the rows of `data` that the prior has not seen, from the prior's mean
    or from `start`, a copy of `prior.module()` that you trained. `objective` is "kl" (the bound
    itself), "classic", "quadratic", "lambda", or a function of arrays of errors and complexities.
    A prior that is not trained is fitted to the features' units, and the bound pays for that.
    If the prior's own mean has the smaller bound, as a well-learnt one often does, the result is
    `prior.as_posterior()`. Either way, `.history` holds running estimates under "step", "error",
    "kl" and "bound"; only `certify` gives a valid bound. A run resumes from its `checkpoint`.

    >>> x = torch.randn(500, 3)
    >>> data = x, x[:, 0] > 0
    >>> prior = Prior.at_init(lambda: torch.nn.Linear(3, 2), seed=0)
    >>> certify(optimize_bound(prior, data, epochs=200), prior, data).bound < 0.2
    True
    """
    check_prior(prior)
    function, delta = _read_objective(objective), bounds.check_probability("delta", delta)
    epochs = None if epochs is None else check_count("epochs", epochs)
    batch_size, lr = check_count("batch_size", batch_size), check_positive("lr", lr)
    mean = prior.mean
    if start is not None:
        start = widened(start)
        check_finite("start", start)
        check_matches_prior("start", start, prior.module())
        mean = flatten(start).to(mean)
    run = Run("posterior", seed, checkpoint)

    with prior.held_out(data, run.seed, fresh) as (classifier, rows):
        batches = Batches(classifier, rows, batch_size, derive_seed(run.seed, "posterior"))
        own = Estimators(classifier, prior.mean, scales.own_std(prior.mean))
        n, prior_errors = len(rows), int(own.count(rows, 1, Noise(run.seed, Stream.TRAIN)))
        is_informed = prior_errors < 0.6 * _guessing_errors(batches)
        steps, least_epochs = (600, 2) if is_informed else (3000, 20)
        epochs = epochs or max(least_epochs, math.ceil(steps / batches.per_epoch))
        descend = partial(
            Descent,
            prior,
            batches,
            mean=mean,
            scales=_first_scales(prior, mean, n, is_informed),
            lr=lr,
            objective=function,
            delta=delta,
            seed=run.seed,
        )
        steps = epochs * batches.per_epoch
        # Weights that were trained have met the features' units already.
        is_trained = is_informed or start is not None
        units = run.units(
            classifier,
            lambda: None if is_trained else _best_units(batches, descend, steps, progress),
        )
        descent = descend(steps=steps, units=units)
        settings: dict[str, Any] = {
            "epochs": epochs,
            "batch_size": batch_size,
            "lr": lr,
            "delta": delta,
        }
        if checkpoint is not None:
            settings |= {"data": batches.digest(), "prior": prior.digest()}
            settings |= {"start": storage.digest(mean), "objective": summarise(objective)}
        run.complete(descent, settings, progress)

    unmoved = bounds.complexity(0, scales.index_cost(1), n, delta)
    if bounds.kl_inverse(prior_errors / n, unmoved) < descent.estimate():
        posterior = prior.as_posterior()
    else:
        mean, std = descent.gaussian()
        posterior = GaussianPosterior(prior.module(), std).eval()
        posterior.mean.detach().copy_(mean)
        posterior.prior_units = () if units is None else units.indices
    posterior.history, posterior.prior = descent.history, prior
    return posterior


def _beside(checkpoint: storage.PathLike | None, suffix: str) -> str | None:
    return None if checkpoint is None else f"{os.fspath(checkpoint)}.{suffix}"


def train_certified(
    make_model: MakeModel,
    data: Any,
    *,
    prior_fraction: float = 0.5,
    seed: int | None = None,
    delta: float = 0.02,
    delta_mc: float = 0.01,
    attempts: int = 1,
    epochs: int | None = None,
    prior_epochs: int | None = None,
    objective: str | Objective = "kl",
    independent_of_data: bool = False,
    checkpoint: storage.PathLike | None = None,
    progress: bool = True,
) -> tuple[GaussianPosterior, Certificate]:
    """`Prior.learn` on a fraction of the rows (`Prior.at_init` for 0), `optimize_bound`, `certify`.

    The posterior is in eval mode, which is what the certificate covers. `independent_of_data` is
    that of `Prior.at_init`. The prior is `posterior.prior`. A run resumes from `checkpoint`, and
    from the files beside it that have ".prior" and ".certify" added.

    >>> x = torch.randn(500, 3)
    >>> data = x, x[:, 0] > 0
    >>> posterior, certificate = train_certified(lambda: torch.nn.Linear(3, 2), data, seed=0)
    >>> certificate.n, certificate.bound < 0.15
    (250, True)
    """
    share = split_deltas(delta, delta_mc, attempts)[0]
    _read_objective(objective)
    epochs = None if epochs is None else check_count("epochs", epochs)
    is_data_free = isinstance(prior_fraction, numbers.Real) and prior_fraction == 0
    if not is_data_free:
        bounds.check_probability("prior_fraction", prior_fraction)
    rows = labelled_rows(data)
    # Made first in any case, so that a damaged file is refused before a prior is learnt.
    run = Run("posterior", seed, checkpoint)
    if is_data_free:
        prior = Prior.at_init(
            sized_by(make_model, rows), run.seed, independent_of_data=independent_of_data
        )
    else:
        beside = _beside(checkpoint, "prior")
        run = run if run.is_resumed else Run("prior", seed, beside)
        prior = Prior.learn(
            make_model,
            rows,
            prior_fraction,
            run.seed,
            epochs=prior_epochs,
            independent_of_data=independent_of_data,
            checkpoint=beside,
            progress=progress,
        )
    shared: dict[str, Any] = {"seed": run.seed, "progress": progress}
    posterior = optimize_bound(
        prior,
        rows,
        objective=objective,
        epochs=epochs,
        delta=share,
        checkpoint=checkpoint,
        **shared,
    )
    beside = _beside(checkpoint, "certify")
    shared |= {"delta": delta, "delta_mc": delta_mc, "attempts": attempts, "checkpoint": beside}
    certificate = certify(posterior, prior, rows, **shared)
    if beside is not None:  # The trained posterior may be certified again, at other deltas.
        os.remove(beside)
    return posterior, certificate
