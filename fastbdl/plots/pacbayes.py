"""Plots of training, of posteriors and of the bounds themselves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch import nn

from fastbdl.models.data import labelled_rows
from fastbdl.models.posterior import GaussianPosterior
from fastbdl.models.seeds import resolve_seed
from fastbdl.pacbayes import bounds
from fastbdl.pacbayes.certificate import Certificate
from fastbdl.pacbayes.priors import Prior
from fastbdl.pacbayes.scales import choose_scales


def _panels(columns: int, rows: int = 1, width: float = 5.0) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width * columns, 3.6 * rows**0.7), dpi=130, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=rows == 1)


def training_loss(losses: Sequence[float]) -> Figure:
    """The mean loss of each epoch."""
    figure, axes = _panels(1)
    axes.plot(range(1, len(losses) + 1), losses)
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="epoch", ylabel="training loss", ylim=(0, None))
    return figure


def bound_progress(
    history: Mapping[str, Sequence[float]], certificate: Certificate | None = None
) -> Figure:
    """The running error, bound and KL in the `history` of a posterior from `optimize_bound`."""
    figure, (left, right) = _panels(2)
    left.plot(history["step"], history["bound"], label="bound (running estimate)")
    left.plot(history["step"], history["error"], label="error of drawn networks")
    if certificate is not None:
        label = f"certificate, {certificate.rounded(3):.3f}"
        left.axhline(certificate.bound, color="black", linestyle="--", linewidth=1, label=label)
    left.set(xlabel="step", ylabel="error", ylim=(0, 1))
    left.legend()
    right.plot(history["step"], history["kl"], color="C2")
    right.set(xlabel="step", ylabel="KL from the prior (nats)", yscale="log")
    return figure


def posterior_against_prior(posterior: GaussianPosterior, prior: Prior) -> Figure:
    """By layer, how far the means and the stds have moved, in units of the prior's std."""
    layers, choice = prior.layer_sizes(), choose_scales(posterior, prior.mean)
    center, scale = choice.mean, choice.std
    mean, std = (tensor.detach().cpu().double() for tensor in (posterior.mean, posterior.std))
    parts = [tensor.split(list(layers.values())) for tensor in (mean, std, center, scale)]
    figure, panels = _panels(len(layers), 2, width=3.2)
    for (top, bottom), name, *layer in zip(panels.T, layers, *parts, strict=True):
        mean, std, center, scale = layer
        kl = float(bounds.gaussian_kl(*layer))
        top.hist(((mean - center) / scale).numpy(), bins=40)
        top.set_title(f"layer {name}: KL {kl:.1f}, prior std {scale.mean():.2g}", fontsize=10)
        top.set(xlabel="(mean - prior mean) / prior std")
        bottom.hist((std / scale - 1).numpy(), bins=40, color="C1")
        bottom.set(xlabel="std / prior std - 1")
        for axes in (top, bottom):
            axes.locator_params(axis="x", nbins=4)
    for axes in panels[:, 0]:
        axes.set(ylabel="weights")
    return figure


def error_against_noise(
    models: Mapping[str, nn.Module],
    data: Any,
    stds: Sequence[float],
    draws: int = 100,
    seed: int | None = None,
) -> Figure:
    """Each model's error with noise of each std on every weight: low for longer at a flat minimum.

    The line is the mean over the draws, and the band holds the middle 80% of them.
    """
    figure, axes = _panels(1)
    rows, seed = labelled_rows(data), resolve_seed(seed)
    for name, model in models.items():
        counts = [GaussianPosterior(model, std).count_errors(rows, draws, seed) for std in stds]
        errors = np.array([count.tolist() for count in counts]) / len(rows)
        axes.plot(stds, errors.mean(1), label=name)
        axes.fill_between(stds, *np.quantile(errors, [0.1, 0.9], axis=1), alpha=0.2)
    axes.set(xlabel="std of the weight noise", ylabel="error", xscale="log", ylim=(0, None))
    axes.legend()
    return figure


def kl_against_pinsker(q: float = 0.1) -> Figure:
    """kl(q || p) above Pinsker's 2 (p - q)^2, and the bound on p that each one gives."""
    figure, (left, right) = _panels(2)
    p, c = np.linspace(0.001, 0.999, 500), np.linspace(0, 1, 300) ** 2
    left.plot(p, bounds.binary_kl(q, p), label=f"kl({q} || p)")
    left.plot(p, 2 * (p - q) ** 2, label=f"Pinsker: 2 (p - {q})²")
    left.set(xlabel="p", ylabel="divergence", ylim=(0, 2))
    right.plot(c, bounds.kl_inverse(q, c), label="kl inverse")
    right.plot(c, bounds.classic_bound(q, c), label="classic (Pinsker)")
    right.plot(c, bounds.quadratic_bound(q, c), label="quadratic")
    right.set(xlabel="complexity c", ylabel=f"bound at an empirical error of {q}", ylim=(0, 1))
    for axes in (left, right):
        axes.legend()
    return figure
