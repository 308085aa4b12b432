"""Bayesian logistic regression with `sample_svgd`, checked against the posterior on a grid.

python examples/svgd_logistic_regression.py
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F

import fastbdl
from fastbdl import plots

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--particles", type=int, default=300)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)

# Few rows and correlated features make the posterior wide, tilted and skewed.
torch.manual_seed(0)
features = torch.randn(30, 2) @ torch.tensor([[1.0, 0.7], [0.0, 0.7]])
signs = 2 * torch.bernoulli((features @ torch.tensor([2.5, -1.0])).sigmoid()) - 1


def log_posterior(w):
    """Of weights (n, 2) under a N(0, 3^2) prior, up to a constant."""
    return F.logsigmoid(w @ features.T * signs).sum(1) - w.square().sum(1) / (2 * 3.0**2)


start = 3 * torch.randn(args.particles, 2)
particles = fastbdl.sample_svgd(log_posterior, start, args.steps, progress=True)

grid = torch.cartesian_prod(*[torch.linspace(-15, 15, 400)] * 2)
mass = log_posterior(grid).softmax(0)
moments = {
    "SVGD": (particles.mean(0), particles.T.cov()),
    "grid": (mass @ grid, grid.T.cov(aweights=mass, correction=0)),
}
for name, (mean, covariance) in moments.items():
    std = covariance.diag().sqrt()
    print(
        f"{name}: mean ({mean[0]:.3f}, {mean[1]:.3f}), std ({std[0]:.3f}, {std[1]:.3f}), "
        f"correlation {covariance[0, 1] / std.prod():.3f}"
    )

figure = plots.particle_cloud(particles, log_posterior)
figure.axes[0].set(xlabel="weight 1", ylabel="weight 2", title="Particles over the posterior")
figure.savefig(args.out / "logistic_regression.png")
