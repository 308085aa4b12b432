"""Both estimators' primitives against float64 networks built from the same normals."""

import math
from itertools import pairwise

import pytest
import torch

from fastbdl.backends import errors
from fastbdl.backends.chain import Activation, Chain, Layer
from fastbdl.backends.noise import Noise
from fastbdl.backends.reference import sampling

NOISE = Noise(2**40 + 3, 2, first_draw=2**32 - 3, first_index=6)


def make_chain(widths, activation=Activation.RELU, bias=True):
    layers, size = [], 1
    for i, (inputs, outputs) in enumerate(pairwise(widths)):
        kind = activation if i < len(widths) - 2 else Activation.IDENTITY
        slope = 0.2 if kind == Activation.LEAKY_RELU else 0.0
        end = size + inputs * outputs
        layers.append(Layer(inputs, outputs, size, end if bias else None, kind, slope))
        size = end + outputs * bias
    return Chain(tuple(layers)), size


def make_problem(chain, size, rows):
    labels = torch.randint(max(2, chain.outputs), (rows,))
    return 0.3 * torch.randn(size), 0.3 * torch.rand(size), torch.randn(rows, chain.inputs), labels


def error_range(logits, labels):
    """The least and the most errors, where rows on the boundary may go either way."""
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], 1)
    own = logits.gather(1, labels[:, None])[:, 0]
    margin = own - logits.scatter(1, labels[:, None], -math.inf).amax(1)
    rounding = 1e-5 * logits.abs().mean()
    return int((margin <= -rounding).sum()), int((margin <= rounding).sum())


def check_count_errors(device, chain, size, rows, draws):
    mean, std, x, labels = problem = make_problem(chain, size, rows)
    counts = errors.count_errors(*(t.to(device) for t in problem), chain, draws, NOISE)
    assert (counts.shape, counts.dtype) == ((draws,), torch.int64)
    networks = sampling.sample(mean.double(), std.double(), draws, NOISE)
    for count, flat in zip(counts, networks, strict=True):
        h = x.double()
        for layer in chain.layers:
            h = layer.activate(torch.nn.functional.linear(h, *layer.split(flat)))
        least, most = error_range(h, labels)
        assert least <= count <= most


def check_count_row_errors(device, chain, size, rows, passes):
    mean, std, x, labels = problem = make_problem(chain, size, rows)
    count = errors.count_row_errors(*(t.to(device) for t in problem), chain, passes, NOISE)
    assert (count.shape, count.dtype) == ((), torch.int64)
    units, ranges = 0, []
    for _ in range(passes):
        h = x.double()
        for layer in chain.layers:
            e = sampling.normals(h, layer.outputs, rows, NOISE.shift(units)).T
            center = torch.nn.functional.linear(h, *layer.split(mean.double()))
            spread = torch.nn.functional.linear(h**2, *layer.split(std.double() ** 2))
            h, units = layer.activate(center + spread.sqrt() * e), units + layer.outputs
        ranges.append(error_range(h, labels))
    least, most = map(sum, zip(*ranges, strict=True))
    assert least <= count <= most


@pytest.fixture(params=[check_count_errors, check_count_row_errors], ids=["networks", "rows"])
def check(request):
    return request.param


@pytest.mark.parametrize(
    ("widths", "rows", "bias"),
    [((1, 1), 1, True), ((5, 1), 70, False), ((13, 50, 2), 131, True), ((7, 9, 8, 11), 45, False)],
    ids=str,
)
def test_small_shapes(device, check, widths, rows, bias):
    check(device, *make_chain(widths, bias=bias), rows, 3)


@pytest.mark.parametrize("activation", Activation, ids=lambda kind: kind.name)
def test_activations(fast_device, check, activation):
    check(fast_device, *make_chain((6, 7, 3), activation), 100, 2)


@pytest.mark.parametrize(
    ("widths", "rows", "repeats"),
    [((701, 130, 3), 300, 2), ((9, 301, 190, 3), 210, 2), ((3, 4, 2), 9001, 5), ((4, 3), 20, 150)],
    ids=["slabs of weights", "sparse products", "blocks of rows", "runs of draws"],
)
def test_large_shapes(fast_device, check, widths, rows, repeats):
    check(fast_device, *make_chain(widths), rows, repeats)


def test_a_tied_weight_is_drawn_once(device):
    layers = (Layer(4, 4, 0, 16, Activation.TANH), Layer(4, 4, 0, None))
    check_count_errors(device, Chain(layers), 20, 200, 3)


@pytest.mark.parametrize("count", [errors.count_errors, errors.count_row_errors])
@pytest.mark.parametrize(
    ("logits", "label", "wrong"),
    [
        ([1.0, 2.0, 0.0], 1, 0),
        ([2.0, 2.0, 0.0], 0, 1),
        ([2.0, 2.0, 0.0], 1, 1),
        ([math.nan, 2.0, 0.0], 1, 1),
        ([math.nan, 2.0, 0.0], 0, 1),
        ([math.inf, 2.0, 0.0], 0, 1),
        ([-math.inf, 2.0, 0.0], 1, 0),
        ([0.5], 1, 0),
        ([-0.5], 0, 0),
        ([0.5], 0, 1),
        ([0.0], 0, 1),
        ([0.0], 1, 1),
        ([math.nan], 0, 1),
    ],
    ids=str,
)
def test_ties_and_nan_are_errors(device, count, logits, label, wrong):
    mean = torch.tensor(logits, device=device)
    x, labels = mean.new_ones(3, 1), torch.full((3,), label, device=device)
    chain = Chain((Layer(1, len(logits), 0, None),))
    assert count(mean, torch.zeros_like(mean), x, labels, chain, 1, NOISE).sum() == 3 * wrong


def test_a_nan_weight_behind_a_closed_relu_still_spoils_the_row(fast_device):
    chain, size = make_chain((2, 300, 96, 2))
    mean, std, x, labels = (tensor.to(fast_device) for tensor in make_problem(chain, size, 300))
    mean[chain.layers[1].weight] = math.nan
    assert errors.count_row_errors(mean, std, x, labels, chain, 1, NOISE) == 300
