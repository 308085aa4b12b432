"""Both error estimators. A time is for all of a case's draws."""

import pytest
import torch

import fastbdl
from benchmarks.gaussian_peers import COUNTERS, layer_means
from benchmarks.networks import mlp

STD = 0.01
WIDE = (784, 600, 600, 600, 10)
CASES = [
    ((784, 20, 20, 20, 2), 2000, 200),
    (WIDE, 10_000, 2),
    (WIDE, 128, 40),
    ((13, 50, 2), 500, 2000),
    ((101, 77, 45, 7), 1237, 200),
]


def setup(widths, rows):
    """A network, rows that its mean gets right, and the multiply-adds of one row."""
    model, x = mlp(*widths).requires_grad_(False), torch.randn(rows, widths[0])
    weights = sum(weight.numel() for weight, _ in layer_means(model))
    return model.requires_grad_(), x, model(x).argmax(1), weights


@pytest.mark.parametrize("name", ["fastbdl", *COUNTERS])
@pytest.mark.parametrize(("widths", "rows", "draws"), CASES, ids=str)
def test_count_errors(measure, widths, rows, draws, name):
    model, x, y, weights = setup(widths, rows)
    posterior = fastbdl.GaussianPosterior(model, STD)

    def ours():
        return posterior.count_errors((x, y), draws, seed=0)

    call = ours if name == "fastbdl" else COUNTERS[name](layer_means(model), STD, x, y, draws)
    if draws >= 40:
        found, expected = call().double(), ours().double()
        assert abs(found.mean() - expected.mean()) <= 7 * expected.std() / draws**0.5
    case = f"count_errors {'-'.join(map(str, widths))}, {rows} rows, {draws} draws"
    measure(case, name, call, operations=2 * weights * rows * draws, nbytes=x.nbytes + 8 * weights)


@pytest.mark.parametrize("name", ["fastbdl", "five model(x)"])
def test_estimate_error(measure, name):
    model, x, y, weights = setup(WIDE, 30_000)
    posterior, first = fastbdl.GaussianPosterior(model, STD), WIDE[0] * WIDE[1]

    @torch.no_grad()
    def plain():
        for _ in range(5):
            model(x)

    call = (lambda: posterior.estimate_error((x, y), 5, seed=0)) if name == "fastbdl" else plain
    operations = 4 * len(x) * (first + 5 * (weights - first))
    measure(
        "estimate_error 784-600-600-600-10, N = 150,000", name, call, operations=operations, goal=1
    )
