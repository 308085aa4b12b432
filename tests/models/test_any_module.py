"""Particles equal a plain loop over separately built modules, whatever the module does."""

import copy
import random

import pytest
import torch
from torch.utils._pytree import tree_map

from fastbdl import Particles
from fastbdl.models.tracing import tensors_in
from tests.models.zoo import MODELS

N = 6


def build(name):
    torch.manual_seed(1)
    random.seed(1)
    return [MODELS[name][0]() for _ in range(N)]


def call(model, x):
    return model(*tree_map(torch.clone, x if isinstance(x, tuple) else (x,)))


def loss_fn(output, target):
    return sum((tensor - target).square().mean() for tensor in tensors_in(output))


def loop(models, x, target):
    outputs, losses, grads = [], [], []
    for model in models:
        output = call(model, x)
        loss = loss_fn(output, target)
        weights = [p for p in model.parameters() if p.requires_grad]
        parts = torch.autograd.grad(loss, weights, materialize_grads=True)
        outputs.append(output)
        losses.append(loss)
        grads.append(torch.cat([part.to_dense().flatten() for part in parts]))
    stacked = tree_map(lambda *xs: None if xs[0] is None else torch.stack(xs), *outputs)
    return stacked, torch.stack(losses), torch.stack(grads)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", MODELS)
def test_equals_a_loop_and_changes_nothing(name, tmp_path):
    given, twins = build(name), build(name)
    before = copy.deepcopy([model.state_dict() for model in given])
    x, target = MODELS[name][1](), torch.tensor(0.3)
    x_before = tree_map(torch.clone, x)
    particles = Particles.from_modules(given)

    _, losses, grads = loop(twins, x, target)
    assert_close(particles.loss_and_grad(loss_fn, x, target), (losses, grads))
    assert particles.route in MODELS[name][2], particles.route

    outputs, _, grads = loop(twins, x, target)
    actual = particles(x)
    assert_close(actual, outputs)
    if name != "sparse embedding":
        (N * loss_fn(actual, target)).backward()
        assert_close(particles.flat.grad, grads)

    particles.save(tmp_path / "p.pt")
    loaded = Particles.load(tmp_path / "p.pt", MODELS[name][0]).eval()
    duplicate, last = copy.deepcopy(particles).eval(), particles.module(-1).eval()
    outputs = loop([twin.eval() for twin in twins], x, target)[0]
    with torch.no_grad():
        for each in (particles.eval(), loaded, duplicate):
            assert_close(each(x), outputs)
        assert_close(tensors_in(call(last, x)), [t[-1] for t in tensors_in(outputs)])

    torch.testing.assert_close([model.state_dict() for model in given], before, rtol=0, atol=0)
    torch.testing.assert_close(x, x_before, rtol=0, atol=0)
    assert all(p.grad is None for model in given for p in model.parameters())
