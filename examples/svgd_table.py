"""Bayesian regression on a table, by the protocol of Liu & Wang (2016).

    python examples/svgd_table.py boston.txt

The table holds numbers, split by commas or whitespace, with the target in its last column and
perhaps a header. Each random split trains on 90% of the rows and tests on the rest. The
learning rate is chosen on a tenth of the training rows, and the test rows are used once.
"""

import argparse
import math
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from tqdm import trange

import fastbdl
from fastbdl.svgd import CollapseWarning

BATCH = 100
# The weights' precision grows as training goes on, so the rate also sets how strong the prior gets.
RATES = (1.5e-3, 2.5e-3, 5e-3)


def read_table(path):
    lines = [line.replace(",", " ") for line in path.read_text("utf-8-sig").strip().splitlines()]
    try:
        np.loadtxt(lines[:1])
    except ValueError:
        lines = lines[1:]
    table = torch.from_numpy(np.loadtxt(lines, ndmin=2))
    if len(table) < 10 or table.shape[1] < 2 or not table.isfinite().all():
        raise SystemExit(f"{path} must have 10 rows and 2 columns at least, all finite")
    return table


def network(inputs):
    return nn.Sequential(nn.Linear(inputs, 50), nn.ReLU(), nn.Linear(50, 1))


def split(rows):
    return rows.tensor_split([round(0.9 * len(rows))])


def train_and_test(train, test, lr, seed, args):
    fit = fastbdl.train_svgd(
        train.tensor_split([-1], dim=1),
        fastbdl.GaussianLikelihood(),
        math.ceil(args.steps / math.ceil(len(train) / BATCH)),
        args.particles,
        network,
        train.shape[1] - 1,
        prior=fastbdl.HierarchicalPrior(),
        lr=lr,
        batch_size=BATCH,
        seed=seed,
        progress=False,
    )
    return fit.evaluate(test.tensor_split([-1], dim=1))


def run_split(table, seed, args):
    train, test = split(table[torch.randperm(len(table), generator=torch.manual_seed(seed))])
    mean, std = train.mean(0), train.std(0)
    std[std == 0] = 1
    train, test = (train - mean) / std, (test - mean) / std

    def held_out_likelihood(lr):
        with warnings.catch_warnings(action="ignore", category=CollapseWarning):
            return train_and_test(*split(train), lr, seed, args)["log_likelihood"]

    lr = args.lr or max(RATES, key=held_out_likelihood)
    metrics = train_and_test(train, test, lr, seed, args)
    # Back to the target's own units.
    metrics["rmse"] *= std[-1].item()
    metrics["log_likelihood"] -= std[-1].log().item()
    return metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path)
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--particles", type=int, default=20)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--lr", type=float, help="by default, chosen on held-out training rows")
    args = parser.parse_args()
    table = read_table(args.table)
    results = [run_split(table, seed, args) for seed in trange(args.splits, unit="split")]
    print(f"{args.table.name}: mean over {args.splits} splits (standard error)")
    for name in results[0]:
        values = torch.tensor([metrics[name] for metrics in results])
        error = f" ({values.std() / len(values) ** 0.5:.3f})" if len(values) > 1 else ""
        print(f"  {name:18} {values.mean():7.3f}{error}")


if __name__ == "__main__":
    main()
