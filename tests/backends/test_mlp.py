"""The fused MLP primitives against torch's own layers in float64."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fastbdl.backends import mlp
from fastbdl.backends.chain import Activation, Chain, Layer
from fastbdl.backends.native.folding import find_folding

FUNCTIONS = {
    Activation.IDENTITY: torch.nn.Identity(),
    Activation.RELU: torch.nn.ReLU(),
    Activation.LEAKY_RELU: torch.nn.LeakyReLU(-0.3),
    Activation.TANH: torch.nn.Tanh(),
    Activation.SIGMOID: torch.nn.Sigmoid(),
    Activation.GELU: torch.nn.GELU(),
    Activation.GELU_TANH: torch.nn.GELU("tanh"),
    Activation.SILU: torch.nn.SiLU(),
}


def make_chain(widths, activations, *, bias=True, log_softmax=False, gap=0):
    layers, size = [], gap
    for (inputs, outputs), activation in zip(pairwise(widths), activations, strict=True):
        end = size + inputs * outputs
        layers.append(Layer(inputs, outputs, size, end if bias else None, activation, -0.3))
        size = end + outputs * bias + gap
    return Chain(tuple(layers), log_softmax), size


def network(flat, h, chain):
    for layer in chain.layers:
        weight = flat[layer.weight :][: layer.inputs * layer.outputs].view(-1, layer.inputs)
        bias = None if layer.bias is None else flat[layer.bias :][: layer.outputs]
        h = FUNCTIONS[layer.activation](F.linear(h, weight, bias))
    return h.log_softmax(1) if chain.log_softmax else h


def assert_near(actual, expected):
    assert actual.shape == expected.shape
    assert (actual.cpu() - expected).abs().max() <= 2e-5 * expected.abs().max() + 1e-7


def check_all(device, chain, size, n, rows):
    torch.manual_seed(0)
    weights = torch.randn(n, size) / max(layer.inputs for layer in chain.layers) ** 0.5
    x, target = torch.randn(rows, chain.inputs), torch.randn(rows, chain.outputs)
    labels, upstream = torch.randint(chain.outputs, (rows,)), torch.randn(n, rows, chain.outputs)
    exact = weights.double().requires_grad_()
    outputs = torch.stack([network(flat, x.double(), chain) for flat in exact])

    def gradient(value):
        return torch.autograd.grad(value.sum(), exact, retain_graph=True)[0]

    arguments = weights.to(device), x.to(device), chain
    assert_near(mlp.mlp_forward(*arguments), outputs)
    assert_near(mlp.mlp_backward(*arguments, upstream.to(device)), gradient(outputs * upstream))
    for primitive, loss_fn, y in (
        (mlp.mlp_squared_error, lambda output: F.mse_loss(output, target.double()), target),
        (mlp.mlp_cross_entropy, lambda output: F.cross_entropy(output, labels), labels),
    ):
        expected = torch.stack([loss_fn(output) for output in outputs])
        losses, grad = primitive(*arguments, y.to(device))
        assert_near(losses, expected)
        assert_near(grad, gradient(expected))


@pytest.mark.parametrize("activation", Activation, ids=lambda activation: activation.name)
def test_each_activation_inside_and_at_the_end(device, activation):
    check_all(device, *make_chain([3, 17, 5], [activation] * 2), n=2, rows=21)


@given(
    widths=st.lists(st.sampled_from([1, 2, 5, 8, 13, 16, 33, 64, 70]), min_size=2, max_size=5),
    activations=st.lists(st.sampled_from(Activation), min_size=4, max_size=4),
    options=st.fixed_dictionaries(
        {"bias": st.booleans(), "log_softmax": st.booleans(), "gap": st.sampled_from([0, 3])}
    ),
    n=st.integers(1, 4),
    rows=st.sampled_from([1, 7, 16, 65, 100, 300]),
)
def test_random_chains(fast_device, widths, activations, options, n, rows):
    check_all(fast_device, *make_chain(widths, activations[: len(widths) - 1], **options), n, rows)


@pytest.mark.parametrize(
    ("widths", "n", "rows"),
    [
        ([301, 210, 203, 11], 3, 290),
        ([130, 9, 2], 3, 5000),
        ([2, 3, 1], 700, 3),
        ([1, 4, 1], 1, 60000),
    ],
    ids=["wide", "many rows", "many particles", "one particle"],
)
def test_sizes_past_every_block(fast_device, widths, n, rows):
    check_all(fast_device, *make_chain(widths, [Activation.SILU] * (len(widths) - 1)), n, rows)


@pytest.mark.parametrize("biases", [(1, 1, 1, 1), (0, 1, 1, 0), (0, 0, 0, 0)], ids=str)
@pytest.mark.parametrize(
    ("widths", "rectified"),
    [([1, 70, 64, 33, 1], {1}), ([16, 40, 48, 35, 3], set()), ([17, 50, 19, 2, 60], {1, 3})],
    ids=["two pairs", "four in a row", "a pair and a bottleneck"],
)
def test_layers_with_nothing_between_them(isa, widths, rectified, biases):
    activations = [Activation(i in rectified) for i in range(4)]
    chain, size = make_chain(widths, activations, gap=2)
    layers = (
        replace(x, bias=x.bias if b else None) for x, b in zip(chain.layers, biases, strict=True)
    )
    chain = Chain(tuple(layers))
    assert find_folding(chain, 700).starts == ((0, 2, 3, 4) if widths[3] == 2 else (0, 2, 4))
    check_all(isa, chain, size, n=3, rows=700)


@pytest.mark.parametrize("activation", [Activation.RELU, Activation.TANH])
def test_layers_of_one_unit(isa, activation):
    check_all(isa, *make_chain([4, 19, 1, 1, 6, 1], [activation] * 5), n=5, rows=600)
    layers = [Layer(1, 1, 0, 1, activation)] * 3
    check_all(isa, Chain(tuple(layers)), 2, n=5, rows=300)


def test_shared_blocks_sum_their_gradients(fast_device):
    layers = [Layer(9, 9, 9, bias, Activation.TANH) for bias in (0, 90, 0)]
    check_all(fast_device, Chain(tuple(layers)), 99, n=3, rows=300)


@pytest.mark.parametrize("activation", Activation, ids=lambda activation: activation.name)
def test_activations_over_their_whole_range(fast_device, activation):
    positive = torch.cat([torch.logspace(-6, 4, 101), torch.linspace(0, 9, 100)])
    z = torch.cat([positive, -positive, torch.tensor([torch.nan])])
    chain, _ = make_chain([1, 1], [activation], bias=False)
    exact = z.double().requires_grad_()
    expected = FUNCTIONS[activation](exact)
    (slopes,) = torch.autograd.grad(expected.sum(), exact)
    # Each z is a particle's one weight.
    arguments = z[:, None].to(fast_device), torch.ones(1, 1, device=fast_device), chain
    values = mlp.mlp_forward(*arguments)
    grad = mlp.mlp_backward(*arguments, torch.ones_like(values))
    tolerances = {"rtol": 1e-6, "atol": 1e-6, "equal_nan": True, "check_dtype": False}
    torch.testing.assert_close(values.cpu().flatten(), expected, **tolerances)
    torch.testing.assert_close(grad.cpu().flatten()[:-1], slopes[:-1], **tolerances)


def test_nan_stays_in_its_particle(device):
    chain, size = make_chain([3, 9, 4], [Activation.RELU, Activation.IDENTITY])
    weights, x = torch.randn(3, size, device=device), torch.randn(5, 3, device=device)
    weights[1, 0] = torch.nan
    labels, target = torch.zeros_like(x[:, 0]).long(), x.new_zeros(5, 4)
    for losses, grad in (
        mlp.mlp_cross_entropy(weights, x, chain, labels),
        mlp.mlp_squared_error(weights, x, chain, target),
    ):
        assert losses.isnan().tolist() == grad.isnan().any(1).tolist() == [False, True, False]


def test_cross_entropy_of_huge_logits(device):
    chain, _ = make_chain([1, 2], [Activation.IDENTITY], bias=False)
    weights = torch.tensor([[1e4, -1e4]], device=device)
    x, labels = weights.new_ones(2, 1), torch.tensor([0, 1], device=device)
    losses, grad = mlp.mlp_cross_entropy(weights, x, chain, labels)
    assert (losses.tolist(), grad.tolist()) == ([1e4], [[0.5, -0.5]])


@pytest.mark.usefixtures("isa")
def test_threads_change_no_bit():
    chain, size = make_chain([5, 40, 3], [Activation.TANH, Activation.IDENTITY])
    arguments = torch.randn(3, size), torch.randn(1500, 5), chain, torch.randn(1500, 3)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(mlp.mlp_squared_error(*arguments))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)
