"""The Triton network kernels' several tiles, launches, splits and blocks, at small sizes."""

import pytest
import torch

from fastbdl.backends.chain import Activation, Chain, Layer
from fastbdl.backends.noise import DRAW_LIMIT, INDEX_LIMIT, Noise
from fastbdl.backends.reference.sampling import normals
from fastbdl.backends.triton import errors, network, sampling
from tests.backends import test_errors, test_mlp, test_training


@pytest.mark.parametrize(
    ("noise", "draws", "d"),
    [
        (Noise(2**64 - 1, 3, 2**32 - 2, 2**33 - 7), 3, 1100),
        (Noise(2**31, 1, DRAW_LIMIT - 300, INDEX_LIMIT - 70), 300, 67),
    ],
    ids=["long rows", "many draws"],
)
def test_noise_over_several_tiles(gpu, noise, draws, d):
    grad, (mean, std) = torch.randn(draws, d), torch.rand(2, d)
    exact = normals(grad.double(), draws, d, noise)
    result = sampling.sample(mean.to(gpu), std.to(gpu), draws, noise).cpu().double()
    torch.testing.assert_close(result, mean + std * exact, atol=2e-6, rtol=0)
    result = sampling.noise_dot(grad.to(gpu), noise).cpu().double()
    torch.testing.assert_close(result, (grad * exact).sum(0), atol=1e-5 * draws**0.5, rtol=0)


@pytest.mark.parametrize("copies", [1, 3])
def test_sampled_product_in_blocks_of_units_and_draws(gpu, monkeypatch, copies):
    monkeypatch.setattr(sampling, "WORKSPACE", 30)
    x, (mean, std), bias = torch.randn(copies, 4, 6), torch.rand(2, 7, 6), torch.randn(3, 7)
    weights = mean + std * normals(x.double(), 3, 42, Noise(5)).view(3, 7, 6)
    result = sampling.sampled_product(*(t.to(gpu) for t in (x, mean, std, bias)), Noise(5))
    expected = x.double() @ weights.mT + bias[:, None]
    torch.testing.assert_close(result.cpu().double(), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("fused_weights", "gap"), [(0, 3), (10**6, 0)], ids=["layer by layer", "fused and aligned"]
)
def test_layers_of_several_tiles(gpu, monkeypatch, fused_weights, gap):
    monkeypatch.setattr(network, "_FUSED_WEIGHTS", fused_weights)
    chain, size = test_mlp.make_chain([20, 68, 4], [Activation.SILU] * 2, log_softmax=True, gap=gap)
    test_mlp.check_all(gpu, chain, size, n=1, rows=9)


def test_blocks_and_splits_of_rows_with_shared_weights(gpu, monkeypatch):
    monkeypatch.setattr(network, "WORKSPACE", 8 * 66)
    monkeypatch.setattr(network, "_LEAST_SPAN", 48)
    layers = [Layer(3, 3, 3, bias, Activation.TANH) for bias in (0, 12)]
    test_mlp.check_all(gpu, Chain(tuple(layers)), 15, n=1, rows=70)


def test_estimators_in_blocks_of_rows_and_draws(gpu, monkeypatch):
    monkeypatch.setattr(errors, "WORKSPACE", 200)
    monkeypatch.setattr(network, "WORKSPACE", 200)
    chain, size = test_errors.make_chain((4, 4, 3), Activation.GELU)
    test_errors.check_count_errors(gpu, chain, size, 30, 3)
    test_errors.check_count_row_errors(gpu, chain, size, 30, 2)
    test_errors.check_count_row_errors(gpu, chain, size, 7, 3)


def test_surrogate_gradient_layer_by_layer(gpu, monkeypatch):
    monkeypatch.setattr(network, "_FUSED_WEIGHTS", 0)
    test_training.check_gradient(gpu, *test_errors.make_chain((5, 35, 3), Activation.TANH), 20)
