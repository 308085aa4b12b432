"""The kernel ops as an expert would write them for speed, once for torch and JAX alike.

They use the centred Gram form, which is the fastest and misses the accuracy contract on clusters.
`xp` is `torch` or `jax.numpy`.
"""

import math

import numpy as np
import pytest
import torch


def squared_distances(xp, x, y=None):
    centre = x.mean(0)
    x = x - centre
    y = x if y is None else y - centre
    return xp.clip((x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * (x @ y.T), 0)


def _median_rule(xp, squared):
    if xp is torch:
        rows, columns = torch.triu_indices(*squared.shape, 1, device=squared.device)
    else:
        rows, columns = xp.triu_indices(len(squared), 1)
    return xp.sqrt(xp.median(squared[rows, columns]) / (2 * math.log(len(squared))))


def median_lengthscale(xp, x):
    return _median_rule(xp, squared_distances(xp, x))


def rbf_kernel(xp, x, lengthscale):
    squared = squared_distances(xp, x)
    if lengthscale == "median":
        lengthscale = _median_rule(xp, squared)
    return xp.exp(squared * (-0.5 / lengthscale**2)), lengthscale


def rbf_kernel_and_grad(xp, x, lengthscale):
    k, _ = rbf_kernel(xp, x, lengthscale)
    x = (x - x.mean(0)) / lengthscale**2
    return k, k.sum(1)[:, None] * x - k @ x


def svgd_direction(xp, x, score, lengthscale):
    k, lengthscale = rbf_kernel(xp, x, lengthscale)
    x = (x - x.mean(0)) / lengthscale**2
    return (k @ (score - x) + k.sum(1)[:, None] * x) / len(x)


def kernel_stein_discrepancy(xp, x, score, lengthscale):
    squared = squared_distances(xp, x) / lengthscale**2
    x = x - x.mean(0)
    k = 1 / xp.sqrt(1 + squared)
    cross = 2 * ((score * x).sum(1)[:, None] - score @ x.T)
    trace = x.shape[1] - 3 * squared * k * k
    return xp.sqrt((k * (score @ score.T) + k**3 / lengthscale**2 * (cross + trace)).sum()) / len(x)


def keops_direction(x, score, lengthscale):
    lazy = pytest.importorskip("pykeops.torch").LazyTensor
    x = x / lengthscale
    difference = lazy(x[:, None]) - lazy(x[None])
    k = (-0.5 * (difference**2).sum(-1)).exp()
    return (k * (lazy(score[None]) + difference / lengthscale)).sum(1) / len(x)


def prepare(peer, formula, *tensors):
    """A call without arguments that runs formula(xp, *tensors) the peer's way, and waits for it."""
    if peer == "jax":
        jax = pytest.importorskip("jax")
        arrays = [jax.numpy.asarray(tensor.detach().cpu().numpy()) for tensor in tensors]
        jitted = jax.jit(lambda *args: formula(jax.numpy, *args))
        return lambda: jax.block_until_ready(jitted(*arrays))
    function = torch.compile(formula, dynamic=False) if peer == "compile" else formula
    return lambda: function(torch, *tensors)


def prepare_backward(peer, formula, x, grad):
    """As `prepare`, for the backward pass alone of formula(xp, x)."""
    if peer == "jax":
        jax = pytest.importorskip("jax")
        x, grad = (jax.numpy.asarray(tensor.cpu().numpy()) for tensor in (x, grad))
        _, pullback = jax.vjp(jax.jit(lambda x: formula(jax.numpy, x)), x)
        jitted = jax.jit(lambda pullback, grad: pullback(grad)[0])
        return lambda: jitted(pullback, grad).block_until_ready()
    x = x.detach().requires_grad_()
    with torch._functorch.config.patch(donated_buffer=False):
        result = prepare(peer, formula, x)()
        torch.autograd.grad(result, x, grad, retain_graph=True)
    return lambda: torch.autograd.grad(result, x, grad, retain_graph=True)[0]


def error_against_float64(exact):
    """Maps a result to its largest error, relative to the largest value that exact() gives."""

    def error(result):
        result = result[-1] if isinstance(result, tuple) else result
        result = (
            result.detach().cpu() if torch.is_tensor(result) else torch.tensor(np.asarray(result))
        )
        expected = exact().cpu()
        return (result - expected).abs_().max() / expected.abs().max()

    return error
