"""Whole `train_svgd` steps: batching, gradients, the median rule, the direction and Adam.

Each call is one epoch, of BATCHES steps. The peers index their batches directly and use the
centred Gram form of the distances, which is faster than one that meets our accuracy contract.
"""

import math
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import fastbdl
from benchmarks import networks
from benchmarks.networks import chain_case, sine_case
from fastbdl.svgd.run import Run

BATCHES, LR, BETAS = 5, 1e-3, (0.9, 0.98)
CASES = [
    sine_case(512, 8),
    chain_case((13, 50, 1), 100, 20),
    chain_case((13, 50, 1), 100, 256),
    chain_case((784, 100, 100, 10), 128, 32),
]


def direction(xp, median, x, score):
    """For torch or jax.numpy as `xp`."""
    n, x = len(x), x - x.mean(0)
    norms = (x * x).sum(1)
    distances = xp.clip(norms[:, None] + norms - 2 * x @ x.T, min=0)
    precision = 2 * math.log(n) / median(distances)
    k = xp.exp(-precision / 2 * distances)
    return (k @ (score - precision * x) + precision * k.sum(1)[:, None] * x) / n


def functional_step(xp, median, gradients, shapes, rows, state, x, y):
    """state = (particles, Adam's two moments, step) -> the next state."""
    flat, mean, square, step = state
    ends = [sum(map(math.prod, shapes[: i + 1])) for i in range(len(shapes))]
    weights = [
        flat[:, end - math.prod(s) : end].reshape(-1, *s)
        for s, end in zip(shapes, ends, strict=True)
    ]
    grad = xp.concatenate(
        [part.reshape(len(flat), -1) for part in gradients(weights, x, y)], axis=1
    )
    phi, step = direction(xp, median, flat, -rows * grad - flat), step + 1
    mean, square = (
        mean + (1 - BETAS[0]) * (phi - mean),
        square + (1 - BETAS[1]) * (phi * phi - square),
    )
    scale = xp.sqrt(square / (1 - BETAS[1] ** step)) + 1e-8
    return flat + LR / (1 - BETAS[0] ** step) * mean / scale, mean, square, step


def start(particles):
    weights = networks.stacked(particles)
    flat = torch.cat([weight.flatten(1) for weight in weights], 1)
    state = flat, torch.zeros_like(flat), torch.zeros_like(flat), torch.zeros(())
    return (
        state,
        [tuple(weight.shape[1:]) for weight in weights],
        torch.triu_indices(len(flat), len(flat), 1),
    )


def compiled_epoch(case, particles, x, y):
    state, shapes, (i, j) = start(particles)
    gradients = networks.torch_gradients(case)
    arguments = torch, lambda d: d[i, j].median(), lambda *a: gradients(*a)[0], shapes, len(x)
    step = torch.compile(partial(functional_step, *arguments), fullgraph=True)

    def epoch():
        nonlocal state
        for index in torch.randperm(len(x), device=x.device).split(case.batch):
            state = step(state, x[index], y[index])

    return epoch


def eager_epoch(case, particles, x, y, loss_fn):
    models = networks.modules(particles)
    weights, forward = networks.vmap_forward(models)
    tensors, each_loss = list(weights.values()), torch.vmap(loss_fn, in_dims=(0, None))
    flat = particles.flat.detach().clone()
    for tensor, view in zip(tensors, flat.split([t[0].numel() for t in tensors], 1), strict=True):
        tensor.data = view.view(tensor.shape)
    adam = torch.optim.Adam([flat], LR, BETAS, maximize=True, fused=True)
    i, j = torch.triu_indices(case.n, case.n, 1)

    def epoch():
        for index in torch.randperm(len(x), device=x.device).split(case.batch):
            grads = torch.autograd.grad(
                each_loss(forward(weights, x[index]), y[index]).sum(), tensors
            )
            score = torch.cat([grad.flatten(1) for grad in grads], 1).mul_(-len(x)).sub_(flat)
            flat.grad = direction(torch, lambda d: d[i, j].median(), flat, score)
            adam.step()

    return epoch


def jax_epoch(case, particles, x, y):
    """The whole epoch is one compiled scan."""
    jax = pytest.importorskip("jax")
    state, shapes, pairs = start(particles)
    state, (i, j), x, y = networks.to_jax((state, pairs, x, y))
    gradients, key = networks.jax_gradients(case), jax.random.key(0)
    arguments = (
        jax.numpy,
        lambda d: jax.numpy.median(d[i, j]),
        lambda *a: gradients(*a)[1],
        shapes,
        len(x),
    )

    @partial(jax.jit, donate_argnums=0)
    def run(state, x, y):
        def step(state, index):
            return functional_step(*arguments, state, x[index], y[index]), None

        order = jax.random.permutation(jax.random.fold_in(key, state[3].astype(int)), len(x))
        return jax.lax.scan(step, state, order.reshape(BATCHES, -1))[0]

    def epoch():
        nonlocal state
        state = jax.block_until_ready(run(state, x, y))

    return epoch


@pytest.mark.parametrize("name", ["fastbdl", "vmap", "compile", "jax"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_epoch(measure, monkeypatch, case, name):
    particles, x, y, loss_fn = case.setup(rows=BATCHES * case.batch)
    label = f"train_svgd, {BATCHES} steps of {case}"
    if name != "fastbdl":
        build = {
            "vmap": partial(eager_epoch, loss_fn=loss_fn),
            "compile": compiled_epoch,
            "jax": jax_epoch,
        }[name]
        measure(label, name, build(case, particles, x, y))
        return

    # Times the epochs inside one public call, so that building the models is left out, as it is
    # for the peers.
    def timed(run, *_):
        operations = BATCHES * (case.operations() + 3 * case.n * particles.flat.numel())
        measure(label, name, partial(run.train_some, 1), operations=operations, goal=2)

    monkeypatch.setattr(Run, "train", timed)
    loader = DataLoader(TensorDataset(x, y), case.batch, shuffle=True)
    fastbdl.train_svgd(loader, loss_fn, 10**6, case.n, case.make_model, lr=LR)
