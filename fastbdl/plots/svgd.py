"""Plots of SVGD's particles, their predictions and their training, on new axes or on `ax`."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from fastbdl.models.data import as_tensor
from fastbdl.svgd import CategoricalMixture, Fit, GaussianMixture


def _axes(ax: Axes | None) -> Axes:
    return Figure(layout="constrained").subplots() if ax is None else ax


def _figure(ax: Axes) -> Figure:
    return cast(Figure, ax.figure)


def _array(values: Any) -> np.ndarray:
    return as_tensor(values).detach().cpu().double().numpy()


def _column(name: str, values: Any) -> np.ndarray:
    array = _array(values)
    if array.size != len(array):
        raise ValueError(f"{name} must have one value a row, got shape {array.shape}")
    return array.reshape(-1)


def predictive_bands(
    fit: Fit,
    x: Any,
    *,
    data: tuple[Any, Any] | None = None,
    level: float | None = 0.95,
    ax: Axes | None = None,
) -> Figure:
    """A regression on one input: the particles' mean, and one std of theirs on either side.

    `x` is (B, 1). `level` adds the predictive interval, which includes the noise. `data`, the
    training (x, y), is drawn with its range marked.

    >>> from fastbdl import Particles
    >>> fit = Fit(Particles(lambda: torch.nn.Linear(1, 1), 4, seed=0))
    >>> predictive_bands(fit, torch.linspace(0, 1, 9)[:, None], level=None).axes[0].get_xlabel()
    'x'
    """
    grid = _column("x", x)
    order, ax = grid.argsort(), _axes(ax)
    grid = grid[order]
    prediction = fit.posterior_pred(x, mode=["mean", "std"])
    mean, std = (_column("the model's output", values)[order] for values in prediction.values())
    if data is not None:
        seen, targets = (_column("data", values) for values in data)
        ax.axvspan(seen.min(), seen.max(), color="0.93", label="training range")
        ax.scatter(seen, targets, s=3, color="0.45", linewidths=0, label="data", zorder=2)
    mixture = None if level is None or fit.noise_std is None else fit.predictive(x)
    if level is not None and isinstance(mixture, GaussianMixture):
        low, high = (_array(end).reshape(-1)[order] for end in mixture.interval(level))
        ax.fill_between(
            grid, low, high, color="C0", alpha=0.15, lw=0, label=f"{level:.0%} interval"
        )
    ax.fill_between(grid, mean - std, mean + std, color="C0", alpha=0.35, lw=0, label="± std")
    ax.plot(grid, mean, color="C0", label="mean")
    ax.set(xlabel="x", ylabel="y", xlim=(grid[0], grid[-1]))
    ax.legend(fontsize="small")
    return _figure(ax)


def particle_cloud(
    x: Any,
    log_prob: Callable[[Tensor], Tensor] | None = None,
    *,
    columns: tuple[int, int] = (0, 1),
    ax: Axes | None = None,
) -> Figure:
    """Two columns of the particles x, (n, d), over the contours of a density if d is 2.

    >>> particle_cloud(torch.randn(50, 2), lambda x: -x.square().sum(1) / 2).axes[0].get_ylabel()
    'column 1'
    """
    x = as_tensor(x)
    if x.ndim != 2 or x.shape[1] < 2 or (log_prob is not None and x.shape[1] != 2):
        raise ValueError(
            f"x must be (n, d) with d >= 2, and d = 2 for log_prob, got shape {tuple(x.shape)}"
        )
    points, ax = _array(x)[:, columns], _axes(ax)
    if log_prob is not None:
        low, high = _array(x).min(0), _array(x).max(0)
        ticks = np.linspace(low - (high - low) / 4, high + (high - low) / 4, 120)
        grid = np.stack(np.meshgrid(*ticks.T), -1)
        values = _array(log_prob(torch.from_numpy(grid).reshape(-1, 2).to(x))).reshape(120, 120)
        density = np.exp(values - np.nanmax(values))
        ax.contour(
            *(grid[..., i] for i in columns), density, levels=7, colors="0.6", linewidths=0.8
        )
    ax.scatter(points[:, 0], points[:, 1], s=12, color="C0", linewidths=0, zorder=3)
    ax.set(xlabel=f"column {columns[0]}", ylabel=f"column {columns[1]}")
    return _figure(ax)


def svgd_history(fit: Fit, *, label: str | None = None, axes: Any = None) -> Figure:
    """The loss, the lengthscale and the mean off-diagonal kernel value by epoch, on three axes."""
    if axes is None:
        axes = Figure(figsize=(11, 3), layout="constrained").subplots(1, 3)
    titles = {"loss": "mean loss", "lengthscale": "lengthscale", "kernel": "mean off-diagonal K"}
    for ax, (name, title) in zip(axes, titles.items(), strict=True):
        values = fit.history[name]
        ax.plot(range(1, len(values) + 1), values, label=label)
        ax.set(xlabel="epoch", title=title)
    if min(fit.history["loss"], default=0) > 0:
        axes[0].set_yscale("log")
    if label is not None:
        axes[0].legend(fontsize="small")
    return _figure(axes[0])


def calibration(
    mixture: CategoricalMixture | GaussianMixture,
    y: Any,
    *,
    label: str = "",
    ax: Axes | None = None,
) -> Figure:
    """A reliability diagram: what was observed against what was predicted.

    For classes that is accuracy against confidence; for a regression, the share of targets under
    each quantile.
    """
    ax = _axes(ax)
    predicted, observed = mixture.reliability(y)[:2]
    label = f"{label} (error {mixture.calibration_error(y):.3f})".strip()
    ax.plot([0, 1], [0, 1], color="0.6", linestyle="--", linewidth=0.8)
    ax.plot(_array(predicted), _array(observed), marker=".", label=label)
    if isinstance(mixture, CategoricalMixture):
        ax.set(xlabel="confidence", ylabel="accuracy")
    else:
        ax.set(xlabel="quantile", ylabel="share of targets below")
    ax.legend(fontsize="small")
    return _figure(ax)
