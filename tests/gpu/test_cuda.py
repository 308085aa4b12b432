"""What only a GPU can show: streams, capture, races, and offsets past 2^31."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

import fastbdl
from fastbdl import ops, pacbayes
from fastbdl.backends import mlp
from fastbdl.backends.chain import Activation
from tests.backends.test_mlp import make_chain
from tests.ops import clouds, truth
from tests.ops.test_drop_in import CALLS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
regimes = pytest.mark.parametrize(("n", "d"), [(9, 40_001), (300, 7001), (3000, 2), (6001, 20)])


def everything(x, score):
    return [call(x, score) for call in CALLS.values()]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@contextmanager
def sync_debug_mode(mode):
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@regimes
def test_ops_repeat_their_bits_and_never_wait(gpu, n, d):
    x, score = clouds.twins(n, d).to(gpu), clouds.gaussian(n, d).to(gpu)
    expected = everything(x, score)
    for _ in range(10):
        with sync_debug_mode("error"):
            results = everything(x, score)
        assert_same_bits(results, expected)
    result, rows = ops.svgd_direction(x, score, lengthscale=0.7), [0, n // 2, n - 1]
    assert truth.direction_error(result, x, score, 0.7, rows=rows) < 1e-4


@regimes
def test_ops_replay_from_a_graph_on_new_values(gpu, n, d):
    x, score = torch.randn(2, n, d, device=gpu)
    everything(x, score)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = everything(x, score)
    x.copy_(clouds.clusters(n, d))
    graph.replay()
    assert_same_bits(results, everything(x, score))


def test_ops_run_in_the_current_stream(gpu):
    source, score = torch.randn(2, 200, 300, device=gpu)
    expected, x = everything(source, score), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # A kernel in any other stream would find x still zero.
        results = everything(x.copy_(source), score)
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_ops_run_on_their_tensors_device(gpu):
    x, score = torch.randn(2, 200, 300, device=gpu)
    results = everything(x.to("cuda:1"), score.to("cuda:1"))
    assert_same_bits([result.to(gpu) for result in results], everything(x, score))


@pytest.mark.parametrize("widths", [[1, 64, 64, 64, 1], [301, 500, 203, 11]], ids=str)
def test_gradients_repeat_their_bits_and_never_wait(gpu, widths):
    chain, d = make_chain(widths, [Activation.TANH] * (len(widths) - 1))
    weights, x = torch.randn(7, d, device=gpu) / 8, torch.randn(1500, widths[0], device=gpu)
    target = torch.randn(1500, widths[-1], device=gpu)
    expected = mlp.mlp_squared_error(weights, x, chain, target)
    for _ in range(20):
        with sync_debug_mode("error"):
            result = mlp.mlp_squared_error(weights, x, chain, target)
        assert_same_bits(result, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "d"), [(9, 2**28), (129, 2**24 + 1)])
def test_the_last_row_past_two_to_the_31_values(gpu, n, d):
    if torch.cuda.mem_get_info()[0] < 10 * n * d:
        pytest.skip("too little memory")
    x, small = torch.zeros(n, d, device=gpu), torch.randn(n, 40)
    x[:, -40:] = small
    result = ops.svgd_direction(x, x)
    lengthscale = truth.median_lengthscale(small)
    assert truth.direction_error(result[:, -40:], small, small, lengthscale) < 1e-5
    assert result[-1, :-40].abs().max() == 0
    del x, result
    torch.cuda.empty_cache()


def classifier():
    return nn.Sequential(nn.Linear(5, 20), nn.Tanh(), nn.Linear(20, 2))


def test_both_methods_learn_on_the_device(gpu):
    x = torch.randn(2000, 5, device=gpu)
    data, quiet = (x, (x[:, 0] > 0).long()), {"seed": 0, "progress": False}
    fit = fastbdl.train_svgd(data, nn.CrossEntropyLoss(), 20, 4, classifier, lr=0.02, **quiet)
    predicted = fit.posterior_pred(x, f_reg=False, mode=["mode"])["mode"]
    assert (predicted == data[1]).float().mean() > 0.95
    posterior, certificate = pacbayes.train_certified(lambda: classifier().to(gpu), data, **quiet)
    assert posterior.mean.is_cuda
    assert certificate.bound < 0.15
