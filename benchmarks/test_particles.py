"""`Particles.loss_and_grad` and `posterior_pred`, against a loop, vmap, torch.compile and JAX."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastbdl
from benchmarks import networks
from benchmarks.networks import chain_case, sine_case

CASES = [
    sine_case(512, 8),
    sine_case(512, 64),
    chain_case((13, 50, 1), 100, 20),
    chain_case((13, 50, 1), 100, 1024),
    chain_case((784, 100, 100, 10), 128, 32),
    chain_case((37, 211, 97, 5), 77, 11, nn.Tanh),
]
PREDICTIONS = [
    sine_case(4096, 8),
    chain_case((13, 50, 1), 10_000, 20),
    chain_case((784, 100, 100, 10), 2000, 32),
]
NAMES = ["fastbdl", "loop", "vmap", "compile", "jax"]


def gradient_error(particles, loss_fn, x, y, result):
    exact = y.double() if y.is_floating_point() else y
    grads = networks.loop_gradients([particles.module(0).double()], loss_fn, x.double(), exact)[1]
    expected = torch.cat([part.flatten() for part in grads[0]])
    return (result[1][0] - expected).norm() / expected.norm()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_loss_and_grad(measure, case, name):
    particles, x, y, loss_fn = case.setup()
    error = None
    if name == "fastbdl":
        call = partial(particles.loss_and_grad, loss_fn, x, y)
        error = partial(gradient_error, particles, loss_fn, x, y)
    elif name == "loop":
        call = partial(networks.loop_gradients, networks.modules(particles), loss_fn, x, y)
    elif name == "vmap":
        call = partial(networks.vmap_gradients(networks.modules(particles), loss_fn), x, y)
    elif name == "compile":
        compiled = torch.compile(networks.torch_gradients(case), fullgraph=True)

        def call(weights=networks.stacked(particles)):  # noqa: B008
            return compiled(weights, x, y)[::-1]
    else:
        call = networks.jitted(networks.jax_gradients(case), networks.stacked(particles), x, y)
    expected = particles.loss_and_grad(loss_fn, x, y)[0].tolist()
    assert [loss.item() for loss in call()[0]] == pytest.approx(expected, rel=1e-4)
    sizes = {"operations": case.operations(), "nbytes": 2 * particles.flat.nbytes}
    measure(f"loss_and_grad {case}", name, call, error=error, **sizes)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("case", PREDICTIONS, ids=str)
@torch.no_grad()
def test_posterior_pred(measure, case, name):
    particles, x, _, _ = case.setup()
    fit, models = fastbdl.Fit(particles), networks.modules(particles)

    def moments(outputs):
        mean = outputs.mean(0)
        return mean, (((outputs - mean) ** 2).sum(0) / (case.n - 1)) ** 0.5

    def traced(functions, vmap):
        one = partial(networks.forward, functions, case.activations)
        return lambda weights, x: moments(vmap(one, (0, None))(weights, x))

    if name == "jax":
        jax = pytest.importorskip("jax")
        call = networks.jitted(traced(jax.nn, jax.vmap), networks.stacked(particles), x)
    else:
        weights, forward = networks.vmap_forward(models)
        call = {
            "fastbdl": lambda: tuple(fit.posterior_pred(x, mode=["mean", "std"]).values()),
            "loop": lambda: moments(torch.stack([model(x) for model in models])),
            "vmap": lambda: moments(forward(weights, x)),
            "compile": partial(
                torch.compile(traced(F, torch.vmap)), networks.stacked(particles), x
            ),
        }[name]
    expected = moments(particles(x))[1].mean().item()
    assert call()[1].mean().item() == pytest.approx(expected, rel=1e-4)
    sizes = {
        "operations": case.operations(backward=False),
        "nbytes": particles.flat.nbytes + x.nbytes,
    }
    measure(f"posterior_pred {case}", name, call, **sizes)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def normed(width):
    layers = [(nn.Linear(size, width), nn.LayerNorm(width), nn.ReLU()) for size in (20, width)]
    return nn.Sequential(*layers[0], *layers[1], nn.Linear(width, 10))


def convolutional(channels):
    blocks = [(nn.Conv2d(size, channels, 3), nn.ReLU(), nn.MaxPool2d(2)) for size in (1, channels)]
    return nn.Sequential(
        *blocks[0], *blocks[1], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)
    )


def attention():
    block = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    return nn.Sequential(block, nn.Flatten(), nn.Linear(12 * 32, 10))


# name: (factory, the input's shape, particles)
UNFUSED = {
    "LayerNorm MLP of 32": (partial(normed, 32), (64, 20), 64),
    "LayerNorm MLP of 512": (partial(normed, 512), (256, 20), 8),
    "CNN of 4 channels": (partial(convolutional, 4), (8, 1, 12, 12), 32),
    "CNN of 32 channels": (partial(convolutional, 32), (64, 1, 28, 28), 8),
    "attention": (attention, (16, 12, 32), 16),
    "LSTM": (Recurrent, (32, 20, 8), 8),
}


@pytest.mark.parametrize("name", ["fastbdl", "loop", "vmap"])
@pytest.mark.parametrize("model", UNFUSED)
def test_unfused_loss_and_grad(measure, model, name):
    """The aim here is to stay within 10% of the better peer."""
    if (model, name) == ("LSTM", "vmap"):
        pytest.skip("vmap fails on an LSTM")
    make_model, shape, n = UNFUSED[model]
    particles, loss_fn = fastbdl.Particles(make_model, n, seed=0), nn.CrossEntropyLoss()
    models, x, y = networks.modules(particles), torch.randn(shape), torch.randint(10, shape[:1])
    gradients = {
        "fastbdl": partial(particles.loss_and_grad, loss_fn),
        "loop": partial(networks.loop_gradients, models, loss_fn),
        "vmap": networks.vmap_gradients(models, loss_fn),
    }[name]
    case = f"unfused {model}, batch {shape[0]}, {n} particles"
    measure(case, name, partial(gradients, x, y), goal=1 / 1.1)
