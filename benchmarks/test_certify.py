"""Certificates. The gain of the kernels and the gain of the per-row estimator are timed apart."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fastbdl
from benchmarks.gaussian_peers import layer_means
from benchmarks.networks import mlp
from fastbdl import datasets, pacbayes

STD = 0.02
NARROW = (784, 20, 20, 20, 2)


def row_errors(layers, x, y, passes):
    """The per-row estimator in torch: each layer's sums are drawn, the first's moments shared."""

    def moments(h, weight, bias, weight_variance, bias_variance):
        return F.linear(h, weight, bias), F.linear(h * h, weight_variance, bias_variance).sqrt()

    center, spread = moments(x, *layers[0])
    total = 0
    for _ in range(passes):
        h = center + spread * torch.randn_like(center)
        for layer in layers[1:]:
            mean, std = moments(h.relu(), *layer)
            h = mean + std * torch.randn_like(mean)
        total += (h.argmax(1) != y).sum()
    return total / (passes * len(x))


@torch.no_grad()
def setup(widths, rows):
    model, x = mlp(*widths), torch.randn(rows, widths[0])
    return fastbdl.GaussianPosterior(model, STD), layer_means(model), (x, model(x).argmax(1))


@pytest.mark.parametrize("name", ["fastbdl", "eager", "compile"])
@pytest.mark.parametrize(
    ("widths", "rows", "passes"),
    [(NARROW, 4000, 10), ((784, 600, 600, 600, 10), 5000, 3), ((53, 111, 7), 9001, 5)],
    ids=str,
)
def test_row_estimator_kernels(measure, widths, rows, passes, name):
    """The peers use the same estimator, so this is the gain of the kernels alone."""
    posterior, means, data = setup(widths, rows)
    layers = [(*layer, *(torch.full_like(part, STD**2) for part in layer)) for layer in means]

    def ours():
        return posterior.estimate_error(data, passes, seed=0).mean

    peer = torch.compile(row_errors) if name == "compile" else row_errors
    call = ours if name == "fastbdl" else partial(peer, layers, *data, passes)
    assert float(call()) == pytest.approx(ours(), abs=4 / (rows * passes) ** 0.5)
    sizes = [weight.numel() for weight, _ in means]
    operations = 4 * rows * (sizes[0] + passes * sum(sizes[1:]))
    case = f"estimate_error {'-'.join(map(str, widths))}, {rows} rows, {passes} passes"
    measure(case, name, call, operations=operations)


@pytest.mark.parametrize("name", ["fastbdl", "whole networks"])
def test_row_estimator_itself(measure, name):
    """Both sides use our kernels and reach the same N, so this is the estimator's gain alone."""
    posterior, _, data = setup(NARROW, 2000)
    estimate = partial(posterior.estimate_error, data, 1)
    call = estimate if name == "fastbdl" else partial(posterior.count_errors, data, 2000)
    measure("N = 2,000 on 2,000 rows, 784-20-20-20-2", name, partial(call, seed=0))


@pytest.mark.parametrize("name", ["Prior.learn", "certify", "train_certified"])
def test_certificates(measure, device, name):
    """Whole calls with their defaults, which no peer offers."""
    data = tuple(part.to(device) for part in datasets.dress_vs_shirt()[0])
    quiet = {"seed": 0, "progress": False}

    def make_model():
        return torch.nn.Sequential(torch.nn.Flatten(), mlp(*NARROW)).to(device)

    if name == "certify":
        prior = pacbayes.Prior.learn(make_model, data, **quiet)
        posterior = pacbayes.optimize_bound(prior, data, **quiet)
        call = partial(pacbayes.certify, posterior, prior, data, **quiet)
    else:
        function = pacbayes.Prior.learn if name == "Prior.learn" else pacbayes.train_certified
        call = partial(function, make_model, data, **quiet)
    measure(f"{name}, Dress against Shirt", "fastbdl", call)


def bisected_inverse(q, c):
    low, high = q, np.ones_like(q)
    for _ in range(50):
        p = (low + high) / 2
        inside = q * np.log(q / p) + (1 - q) * np.log((1 - q) / (1 - p)) <= c
        low, high = np.where(inside, p, low), np.where(inside, high, p)
    return high


@pytest.mark.parametrize("name", ["fastbdl", "NumPy bisection"])
@pytest.mark.parametrize("size", [(), (100_000,)], ids=["a number", "an array"])
def test_kl_inverse(measure, size, name):
    q, c = np.random.default_rng(0).uniform(0.01, 0.5, (2, *size))
    call = partial(pacbayes.kl_inverse if name == "fastbdl" else bisected_inverse, q, c)
    np.testing.assert_allclose(call(), bisected_inverse(q, c), atol=1e-11)
    measure(f"kl_inverse of {np.size(q):,}", name, call, goal=1)
