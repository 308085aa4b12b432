"""The sine experiment: SVGD's particles agree where there is data, and part where there is none."""

import time
import warnings
from itertools import product
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch.utils.data import DataLoader, TensorDataset

from fastbdl import plots
from fastbdl.datasets.sine import SINE_LIMIT, SineNet, sine_data
from fastbdl.ops.checks import check_count
from fastbdl.ops.particles import Lengthscale
from fastbdl.svgd import Fit, IdentityKernelWarning, train_svgd

PARTICLES = (2, 4, 8)
LENGTHSCALES: tuple[Lengthscale, ...] = (0.5, "median")
DEFAULT_EPOCHS = 250


def train(epochs: int, particles: int, lengthscale: Lengthscale, seed: int = 0) -> Fit:
    """One run of the experiment, which in full has 2,000 epochs."""
    loader = DataLoader(TensorDataset(*sine_data(seed=0)), batch_size=512, shuffle=True)
    with warnings.catch_warnings():
        # The table and the plot show it: at lengthscale 0.5 the particles do not interact.
        warnings.simplefilter("ignore", IdentityKernelWarning)
        return train_svgd(
            loader,
            torch.nn.MSELoss(),
            epochs,
            particles,
            SineNet,
            *(4, 1, 1, 64),
            lengthscale=lengthscale,
            lr=1e-2,
            seed=seed,
        )


def measure(fit: Fit, x: torch.Tensor) -> tuple[float, float, float]:
    """The mean's RMSE against sin x inside the training range; the mean std inside and outside."""
    mean, std = fit.posterior_pred(x, mode=["mean", "std"]).values()
    inside = x.abs() <= SINE_LIMIT
    rmse = (mean - x.sin())[inside].square().mean().sqrt()
    return rmse.item(), std[inside].mean().item(), std[~inside].mean().item()


def run(out: Path, epochs: int | None = None) -> list[dict[str, str]]:
    """Train with each lengthscale and number of particles, plot into `out`, and return a table."""
    epochs = DEFAULT_EPOCHS if epochs is None else check_count("epochs", epochs)
    out.mkdir(parents=True, exist_ok=True)
    x = torch.linspace(-4 * SINE_LIMIT, 4 * SINE_LIMIT, 1601)[:, None]
    bands = Figure(figsize=(13, 6.5), layout="constrained")
    history = Figure(figsize=(13, 3.5), layout="constrained")
    panels = bands.subplots(len(LENGTHSCALES), len(PARTICLES), sharex=True, sharey=True).flat
    history_axes, table = history.subplots(1, 3), []
    for ax, (lengthscale, particles) in zip(panels, product(LENGTHSCALES, PARTICLES), strict=True):
        start = time.perf_counter()
        fit = train(epochs, particles, lengthscale)
        seconds = time.perf_counter() - start
        name = f"{particles} particles, lengthscale {lengthscale}"
        plots.predictive_bands(fit, x, data=sine_data(seed=0), level=None, ax=ax)
        ax.plot(x, x.sin(), color="C3", linewidth=0.8, linestyle="--", label="sin x")
        ax.set(title=name, ylim=(-6, 6))
        ax.legend(fontsize="small", loc="upper center", ncols=2)
        ax.label_outer()
        plots.svgd_history(fit, label=name, axes=history_axes)
        rmse, std_inside, std_outside = measure(fit, x)
        table.append(
            {
                "particles": str(particles),
                "lengthscale": str(lengthscale),
                "RMSE inside": f"{rmse:.3f}",
                "std inside": f"{std_inside:.3f}",
                "std outside": f"{std_outside:.2f}",
                "mean K": f"{fit.history['kernel'][-1]:.2f}",
                "route": fit.route.name,
                "seconds": f"{seconds:.1f}",
            }
        )
    bands.suptitle(f"SVGD on noisy samples of sin x, {epochs} epochs")
    bands.savefig(out / "svgd_sine.png", dpi=110)
    history.savefig(out / "svgd_history.png", dpi=110)
    return table
