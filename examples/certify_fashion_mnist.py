"""Certificates on Fashion-MNIST, each beside the posterior's test error.

    python examples/certify_fashion_mnist.py dress
    python examples/certify_fashion_mnist.py wide --data /usr/share/datasets/fashion-mnist

Without --data, torchvision downloads the ten classes. The two dress tasks need no download.
"""

import argparse
import math
import statistics
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from fastbdl import datasets, pacbayes


class EdgeHistograms(nn.Module):
    """Fixed features of an image: how its edges point, and how bright it is, at 9 x 9 places."""

    outputs = 9 * 9 * 9

    def __init__(self):
        super().__init__()
        angles = torch.arange(8) * (math.pi / 4)
        tents = (1 - (torch.arange(28) - torch.linspace(1.5, 25.5, 9)[:, None]).abs() / 4).relu()
        self.register_buffer("directions", torch.stack([angles.cos(), angles.sin()], 1))
        self.register_buffer("tents", tents / tents.sum(1, keepdim=True))

    def pool(self, maps):
        return self.tents @ maps @ self.tents.T

    def forward(self, x):
        image = ((x.view(-1, 1, 28, 28) + 1) / 2).sqrt()
        padded = F.pad(image, (1, 1, 1, 1))
        across = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
        down = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
        along = self.directions @ torch.cat([across, down], 1).flatten(2)
        # A direction responds to the slopes within 45 degrees of it.
        edges = (along.unflatten(2, (28, 28)) - 0.707 * across.hypot(down)).relu()
        edges = self.pool(3.4 * edges)
        edges = (edges / (edges.square().sum(1, keepdim=True).sqrt() + 0.05)).sqrt()
        shade = self.pool(image)
        parts = edges - edges.mean(1, keepdim=True), shade - shade.mean((2, 3), keepdim=True)
        return F.normalize(torch.cat(parts, 1).flatten(1)) * math.sqrt(self.outputs)


def mlp(*widths, dropout=0.0):
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Dropout(dropout)] if dropout else []
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def on_edges(*widths, dropout=0.0):
    return nn.Sequential(EdgeHistograms(), mlp(EdgeHistograms.outputs, *widths, dropout=dropout))


@dataclass
class Task:
    make_model: object
    prior_fraction: float
    # The ten-class recipes were each picked from a few trials on these same rows, and pay for 16.
    attempts: int = 16
    is_dress: bool = False


TASKS = {
    "dress": Task(lambda: mlp(784, 20, 20, 20, 2), 0.5, attempts=1, is_dress=True),
    "dress-data-free": Task(lambda: mlp(784, 20, 20, 20, 2), 0, attempts=1, is_dress=True),
    "wide": Task(lambda: mlp(784, 600, 600, 600, 10), 0.7),
    "edges": Task(lambda: on_edges(1000, 10, dropout=0.2), 0.7),
    "edges-data-free": Task(lambda: on_edges(10), 0),
}


def run(task, train, test, seed):
    # The edge histograms' matrices come from formulas, not from the rows.
    declared = {"independent_of_data": isinstance(task.make_model()[0], EdgeHistograms)}
    if task.prior_fraction:
        prior = pacbayes.Prior.learn(task.make_model, train, task.prior_fraction, seed, **declared)
    else:
        prior = pacbayes.Prior.at_init(task.make_model, seed, **declared)
    posterior = pacbayes.optimize_bound(prior, train, seed=seed)
    certificate = pacbayes.certify(posterior, prior, train, seed=seed, attempts=task.attempts)
    print(certificate)
    error = posterior.estimate_error(test, passes=100_000 // len(test[0]), seed=seed)
    print(f"The posterior's test error is {error.mean:.4f}.")
    if task.prior_fraction:
        plain = pacbayes.held_out_bound(prior, train, delta=0.03 / task.attempts)
        print(f"The binomial bound on the prior's mean, from the same rows, is {plain:.4f}.")
    return certificate


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--data", type=Path, help="a folder with the four IDX files")
    parser.add_argument("--out", type=Path, default=Path("results"))
    arguments = parser.parse_args()
    task, start = TASKS[arguments.task], time.perf_counter()
    data = datasets.dress_vs_shirt() if task.is_dress else datasets.fashion_mnist(arguments.data)
    bounds = []
    for seed in range(5 if task.is_dress else 1):
        certificate = run(task, *data, seed)
        certificate.save(arguments.out / f"{arguments.task}-{seed}.json")
        bounds.append(certificate.rounded())
    print(
        f"{arguments.task}: median certificate {statistics.median(bounds):.4f} of {bounds}, in "
        f"{time.perf_counter() - start:.0f} s ({time.process_time():.0f} s of CPU time, "
        f"threads: {torch.get_num_threads()})"
    )


if __name__ == "__main__":
    main()
