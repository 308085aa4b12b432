"""Sizes that only a GPU can take. On the CPU they shrink, so that the run can be rehearsed."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import fastbdl
from benchmarks import pairwise_peers as peers
from fastbdl import ops
from fastbdl.datasets.sine import SineNet

LENGTHSCALE = 0.5
SHAPES = {"cuda": [(64, 2 * 10**7), (4096, 10**5)], "cpu": [(64, 2000), (256, 100)]}


def row_error(x, score, lengthscale):
    """Maps a direction to the relative error of its last row against float64."""

    def error(result):
        total = torch.zeros_like(x[0], dtype=torch.float64)
        step = max(1, 2**26 // x.shape[1])
        for rows, scores in zip(x.split(step), score.split(step), strict=True):
            differences = x[-1].double() - rows
            k = torch.exp(-differences.square().sum(1) / (2 * lengthscale**2))
            total += k @ (scores + differences / lengthscale**2) / len(x)
        return (torch.from_dlpack(result[-1]) - total).norm() / total.norm()

    return error


@pytest.mark.parametrize("peer", ["fastbdl", "eager", "compile", "jax"])
@pytest.mark.parametrize("regime", [0, 1], ids=["few particles", "products"])
def test_large_direction(measure, device, regime, peer):
    n, d = SHAPES[device.type][regime]
    x, score = torch.randn(2, n, d).div_(d**0.5)
    if peer == "fastbdl":

        def call():
            return ops.svgd_direction(x, score, lengthscale=LENGTHSCALE)
    else:
        call = peers.prepare(
            peer, lambda xp, *args: peers.svgd_direction(xp, *args, LENGTHSCALE), x, score
        )
    work = {"operations": 3 * n * n * d, "nbytes": 16 * n * d}
    measure(f"svgd_direction {n} x {d}", peer, call, error=row_error(x, score, LENGTHSCALE), **work)


@pytest.mark.parametrize("lengthscale", [LENGTHSCALE, "median"])
def test_a_million_particles(measure, device, lengthscale):
    n = 10**6 if device.type == "cuda" else 1000
    x, score = torch.randn(2, n, 2)
    scale = ops.median_lengthscale(x).item() if lengthscale == "median" else lengthscale
    measure(
        f"svgd_direction {n} x 2, lengthscale {lengthscale}",
        "fastbdl",
        lambda: ops.svgd_direction(x, score, lengthscale=lengthscale),
        operations=6 * n * n,
        error=row_error(x, score, scale),
    )


def test_the_sine_experiment(measure, device):
    epochs = 2000 if device.type == "cuda" else 2
    x = torch.linspace(-2 * torch.pi, 2 * torch.pi, 2048)[:, None]
    loader = DataLoader(TensorDataset(x, x.sin() + 0.05 * torch.randn_like(x)), 512, shuffle=True)

    def train():
        arguments = (loader, torch.nn.MSELoss(), epochs, 8, SineNet)
        return fastbdl.train_svgd(*arguments, lr=1e-2, seed=0, progress=False)

    def error(fit):
        return (fit.posterior_pred(x)["mean"] - x.sin()).square().mean().sqrt()

    measure(f"sine experiment, {epochs} epochs (RMSE)", "fastbdl", train, error=error)
