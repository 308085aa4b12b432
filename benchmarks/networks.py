"""The networks that the particle benchmarks run, and the peers that compute their gradients.

Each peer keeps its weights in the form that suits it, and is not charged for flattening them.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastbdl
from fastbdl.datasets.sine import SineNet


def mlp(*widths, activation=nn.ReLU):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


@dataclass(frozen=True)
class Case:
    name: str
    make_model: object
    batch: int
    n: int
    # What follows each Linear layer: a name that torch.nn.functional and jax.nn share, or None.
    activations: tuple

    def __str__(self):
        return f"{self.name}, batch {self.batch}, {self.n} particles"

    def setup(self, rows=None):
        """Particles, inputs, targets and the loss: regression for one output, else classes."""
        particles = fastbdl.Particles(self.make_model, self.n, seed=0)
        layers, rows = linears(particles.module(0)), rows or self.batch
        x, outputs = torch.randn(rows, layers[0].in_features), layers[-1].out_features
        if outputs == 1:
            return particles, x, torch.randn(rows, 1), nn.MSELoss()
        return particles, x, torch.randint(outputs, (rows,)), nn.CrossEntropyLoss()

    def operations(self, backward=True):
        """Two for each multiply-add of the products. The input needs no gradient."""
        sizes = [layer.weight.numel() for layer in linears(self.make_model())]
        return 2 * self.n * self.batch * (3 * sum(sizes) - sizes[0] if backward else sum(sizes))


def chain_case(widths, batch, n, activation=nn.ReLU):
    name = activation.__name__.lower()
    label = "-".join(map(str, widths)) + ("" if name == "relu" else f" {name}")
    make_model = partial(mlp, *widths, activation=activation)
    return Case(label, make_model, batch, n, (name,) * (len(widths) - 2) + (None,))


def sine_case(batch, n):
    return Case("sine network", SineNet, batch, n, (None, *("relu", None) * 4, None))


def linears(model):
    return [part for part in model.modules() if isinstance(part, nn.Linear)]


def modules(particles):
    return [particles.module(i) for i in range(len(particles))]


def stacked(particles):
    """[W1, b1, W2, ...], each with a leading n, and with W as (inputs, outputs)."""
    tensors = torch.func.stack_module_state(modules(particles))[0].values()
    return [(t.mT if t.ndim == 3 else t).detach().contiguous() for t in tensors]


def loop_gradients(models, loss_fn, x, y):
    losses = [None] * len(models)
    grads = [None] * len(models)
    for i, model in enumerate(models):
        losses[i] = loss_fn(model(x), y)
        grads[i] = torch.autograd.grad(losses[i], list(model.parameters()))
    return losses, grads


def vmap_forward(models):
    """(weights, forward), where forward(weights, x) runs all the models at once."""
    weights, buffers = torch.func.stack_module_state(models)

    def one(weights, buffers, x):
        return torch.func.functional_call(models[0], (weights, buffers), (x,))

    batched = torch.vmap(one, in_dims=(0, 0, None), randomness="different")
    return weights, lambda weights, x: batched(weights, buffers, x)


def vmap_gradients(models, loss_fn):
    weights, forward = vmap_forward(models)
    each_loss = torch.vmap(loss_fn, in_dims=(0, None))

    def call(x, y):
        losses = each_loss(forward(weights, x), y)
        return losses, torch.autograd.grad(losses.sum(), list(weights.values()))

    return call


def forward(functions, activations, weights, h):
    """One network, for torch.nn.functional or jax.nn as `functions`."""
    for activation, weight, bias in zip(activations, weights[::2], weights[1::2], strict=True):
        h = h @ weight + bias
        h = getattr(functions, activation)(h) if activation else h
    return h


def torch_gradients(case):
    """(weights, x, y) -> (gradients, losses), to be compiled."""

    def loss(weights, x, y):
        output = forward(F, case.activations, weights, x)
        return F.mse_loss(output, y) if y.is_floating_point() else F.cross_entropy(output, y)

    return torch.vmap(torch.func.grad_and_value(loss), in_dims=(0, None, None))


def jax_gradients(case):
    """(weights, x, y) -> (losses, gradients), to be jitted."""
    jax = pytest.importorskip("jax")

    def loss(weights, x, y):
        output = forward(jax.nn, case.activations, weights, x)
        if y.ndim == 2:
            return ((output - y) ** 2).mean()
        return -jax.numpy.take_along_axis(jax.nn.log_softmax(output), y[:, None], 1).mean()

    return jax.vmap(jax.value_and_grad(loss), in_axes=(0, None, None))


def to_jax(tensors):
    jax = pytest.importorskip("jax")
    return jax.tree.map(lambda tensor: jax.numpy.asarray(tensor.cpu().numpy()), tensors)


def jitted(function, *tensors):
    """A call of the jitted function on these tensors that waits for its result."""
    jax = pytest.importorskip("jax")
    function, arrays = jax.jit(function), to_jax(tensors)
    return lambda: jax.block_until_ready(function(*arrays))
