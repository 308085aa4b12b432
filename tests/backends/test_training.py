"""A step of bound optimisation against float64 autograd and torch's Adam."""

import math

import pytest
import torch
import torch.nn.functional as F

from fastbdl.backends import training
from fastbdl.backends.chain import Activation
from fastbdl.backends.reference import sampling
from tests.backends.test_errors import NOISE, error_range, make_chain, make_problem


def gradient(device, gaussian, x, labels, chain):
    grad = torch.zeros_like(gaussian, device=device)
    errors = torch.full((1,), 5, device=device)
    inputs = (tensor.to(device) for tensor in (gaussian, x, labels))
    training.surrogate_gradient(*inputs, chain, NOISE, 3.0, 0.4, grad, errors)
    return grad.cpu(), int(errors) - 5


def check_gradient(device, chain, size, rows):
    mean, std, x, labels = make_problem(chain, size, rows)
    gaussian = torch.stack([mean, std**2 + 1e-4])
    grad, errors = gradient(device, gaussian, x, labels, chain)

    leaf, h, units = gaussian.double().requires_grad_(), x.double(), 0
    for layer in chain.layers:
        e = sampling.normals(h, layer.outputs, rows, NOISE.shift(units)).T
        z = F.linear(h, *layer.split(leaf[0])) + F.linear(h**2, *layer.split(leaf[1])).sqrt() * e
        h, units = layer.activate(z), units + layer.outputs
    z = torch.cat([-h, h], 1) if chain.outputs == 1 else h - h.mean(1, keepdim=True)
    p = (-F.cross_entropy(3 * z / z.square().mean().sqrt(), labels, reduction="none")).exp()
    (exact,) = torch.autograd.grad(((1 - p**0.4) / 0.4).mean(), leaf)
    assert ((grad - exact).norm(dim=1) < 1e-4 * exact.norm(dim=1)).all()
    least, most = error_range(h.detach(), labels)
    assert least <= errors <= most


@pytest.mark.parametrize(
    ("widths", "rows", "bias"),
    [
        ((2, 1), 3, True),
        ((5, 4, 1), 70, False),
        ((13, 50, 2), 131, True),
        ((7, 9, 8, 11), 45, True),
    ],
    ids=str,
)
def test_gradient_on_small_shapes(device, widths, rows, bias):
    check_gradient(device, *make_chain(widths, Activation.TANH, bias), rows)


@pytest.mark.parametrize("activation", Activation, ids=lambda kind: kind.name)
def test_gradient_of_each_activation(fast_device, activation):
    check_gradient(fast_device, *make_chain((6, 7, 3), activation), 20)


def test_gradient_on_wide_layers(fast_device):
    check_gradient(fast_device, *make_chain((301, 190, 210, 5), Activation.SILU), 300)


def test_threads_change_no_bit_of_the_gradient(isa):
    chain, size = make_chain((150, 40, 3))
    mean, std, x, labels = make_problem(chain, size, 200)
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(gradient(isa, torch.stack([mean, std**2]), x, labels, chain)[0])
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


def test_a_row_without_variance_has_a_finite_gradient(fast_device):
    chain, size = make_chain((3, 4, 2), bias=False)
    mean, std, x, labels = make_problem(chain, size, 9)
    x[2] = 0
    grad, _ = gradient(fast_device, torch.stack([mean, std**2]), x, labels, chain)
    assert grad.isfinite().all()


def test_update_is_adam_on_the_surrogate_plus_the_kl(device):
    sizes, scales, d = [3, 4200, 21], [0.5, 0.1, 2.0], 4224
    center, state = torch.randn(d), torch.zeros(3, 2, d)
    state[0] = 0.3 * torch.randn(2, d)
    a, r = (row.double().requires_grad_() for row in state[0])
    log_scales = torch.tensor(scales, dtype=torch.float64).log().requires_grad_()
    groups = [{"params": [a], "lr": 0.1}, {"params": [r], "lr": 0.03}]
    adam = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-15)

    def exact():
        scale = log_scales.exp().repeat_interleave(torch.tensor(sizes))
        posterior = torch.distributions.Normal(center + scale * a, scale * r.exp())
        kl = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(center, scale))
        return torch.stack([posterior.mean, posterior.variance]), kl

    gaussian, totals = exact()[0].detach().float(), torch.zeros(3, 2)
    gaussian, state, origin, totals = (t.to(device) for t in (gaussian, state, center, totals))
    for step in (1, 2, 3):
        grad, (values, kl) = torch.randn(2, d), exact()
        adam.zero_grad()
        ((grad * values).sum() + 0.2 * kl.sum()).backward()
        adam.step()
        correction = math.sqrt(1 - 0.99**step) / (1 - 0.9**step)
        rates = (0.1 * correction, 0.03 * correction)
        training.update(gaussian, grad.to(device), state, origin, sizes, scales, 0.2, rates, totals)
    values, kl = exact()
    torch.testing.assert_close(gaussian.cpu().double(), values, atol=1e-4, rtol=1e-4)
    kls = torch.stack([part.sum() for part in kl.split(sizes)])
    expected = torch.stack([kls, log_scales.grad], 1)
    torch.testing.assert_close(totals.cpu().double(), expected, atol=1e-3, rtol=1e-4)
