"""SVGD with 8 to 4,096 networks on a regression, beside a deep ensemble.

    python experiments/regression.py
    torchrun --nproc-per-node 2 experiments/regression.py

The data is Friedman's first function of five uniform inputs, with noise of std 1, so no method can
expect a log-likelihood above -1.419. The two methods differ only in the kernel.
"""

import math
import statistics

import torch
from launch import column, parser, started
from torch import nn

import fastbdl

METHODS = {"SVGD": "rbf", "ensemble": None}
BEST = -math.log(2 * math.pi * math.e) / 2
SCALE = 5.0  # about the targets' std


def friedman(rows, generator):
    x = torch.rand(rows, 5, generator=generator)
    a, b, c, d, e = x.T
    y = 10 * torch.sin(math.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    y += torch.randn(rows, generator=generator)
    return (x - 0.5) * 12**0.5, (y[:, None] - 14.4) / SCALE


def network():
    return nn.Sequential(nn.Linear(5, 32), nn.ReLU(), nn.Linear(32, 1))


def train_and_test(launch, method, n, seed):
    args, generator = launch.args, torch.Generator().manual_seed(0)
    train, test = friedman(args.rows, generator), friedman(2000, generator)
    start = launch.clock()
    fit = fastbdl.train_svgd(
        train,
        fastbdl.GaussianLikelihood(),
        args.epochs,
        n,
        network,
        kernel=METHODS[method],
        lr=args.lr,
        seed=seed,
        device=launch.device,
        group=launch.group,
        progress=False,
    )
    seconds, metrics = launch.clock() - start, fit.evaluate(test)
    return {
        "method": method,
        "particles": n,
        "seed": seed,
        "log-likelihood": metrics["log_likelihood"] - math.log(SCALE),
        "calibration error": metrics["calibration_error"],
        "coverage of the 95% interval": metrics["coverage_95"],
        "RMSE": metrics["rmse"] * SCALE,
        "seconds": seconds,
    }


def plot(rows, *axes):
    ideals = {"log-likelihood": BEST, "calibration error": 0, "coverage of the 95% interval": 0.95}
    counts = sorted(set(column(rows, "particles")))
    for ax, (name, ideal) in zip(axes, ideals.items(), strict=True):
        for colour, method in zip(("C0", "C1"), METHODS, strict=True):
            means = [
                statistics.mean(column(rows, name, method=method, particles=n)) for n in counts
            ]
            ax.semilogx(counts, means, "o-", color=colour, label=method)
            values = (column(rows, key, method=method) for key in ("particles", name))
            ax.plot(*values, ".", color=colour, alpha=0.3)
        ax.axhline(ideal, color="0.5", linestyle=":", label="the true model")
        ax.set(xlabel="particles", ylabel=name)
    axes[0].legend()


def main():
    options = parser(__doc__)
    options.add_argument("--particles", type=int, nargs="+", default=[8, 32, 128, 512, 4096])
    options.add_argument("--rows", type=int, default=250, help="for training")
    options.add_argument("--epochs", type=int, default=500)
    options.add_argument("--lr", type=float, default=0.03)
    options.add_argument(
        "--seeds", type=int, default=3, help="of the weights; one past 512 particles"
    )
    args = options.parse_args()
    seeds = {n: range(args.seeds if n <= 512 else 1) for n in args.particles}
    cases = [(method, n, seed) for n in seeds for seed in seeds[n] for method in METHODS]
    with started("regression", args) as launch:
        rows = [train_and_test(launch, *case) for case in launch.progress(cases, unit="run")]
        launch.finish(rows, plot, (1, 3))


if __name__ == "__main__":
    main()
