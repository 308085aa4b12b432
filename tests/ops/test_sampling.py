"""sample_gaussian and sampled_linear: values, gradients, transforms and bad input."""

import pytest
import torch

from fastbdl.backends.noise import Noise
from fastbdl.backends.reference import sampling
from fastbdl.backends.reference.sampling import normals
from fastbdl.ops import sample_gaussian, sampled_linear


def operands(*x_shape, outputs=3, **options):
    shapes = [x_shape, *[(outputs, x_shape[-1])] * 2, (outputs,), (outputs,)]
    return [torch.rand(shape, requires_grad=True, **options) for shape in shapes]


def plain_linear(x, weight_mean, weight_std, bias_mean, bias_std, draws, seed, first_draw=0):
    size = weight_mean.numel()
    e = normals(x, draws, size + len(bias_mean), Noise(seed, first_draw=first_draw))
    weight = weight_mean + weight_std * e[:, :size].unflatten(1, weight_mean.shape)
    return x @ weight.mT + (bias_mean + bias_std * e[:, size:])[:, None]


def assert_same_with_gradients(result, exact, inputs):
    grad = torch.randn_like(result)
    found = result, *torch.autograd.grad(result, inputs, grad)
    expected = exact.float(), *torch.autograd.grad(exact, inputs, grad.double())
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)


def test_sample_gaussian_and_its_gradients(device):
    mean, std = (torch.rand(37, device=device, requires_grad=True) for _ in range(2))
    exact = mean + std * normals(mean.double(), 5, 37, Noise(2**64 - 1, first_draw=9))
    result = sample_gaussian(mean, std, 5, seed=2**64 - 1, first_draw=9)
    assert_same_with_gradients(result, exact, (mean, std))


@pytest.mark.parametrize("block", [2**20, 50, 8], ids=["whole", "by draws", "by units"])
@pytest.mark.parametrize("x_shape", [(4, 7), (5, 4, 7)], ids=str)
def test_sampled_linear_and_its_gradients(fast_device, monkeypatch, block, x_shape):
    monkeypatch.setattr(sampling, "_BLOCK_WEIGHTS", block)
    inputs = operands(*x_shape, device=fast_device)
    result = sampled_linear(*inputs, draws=5, seed=3, first_draw=2)
    assert_same_with_gradients(result, plain_linear(*(t.double() for t in inputs), 5, 3, 2), inputs)


@pytest.mark.parametrize(("batch", "inputs", "outputs"), [(2100, 3, 17), (55, 1601, 70)])
def test_sampled_linear_on_several_tiles(fast_device, batch, inputs, outputs):
    tensors = operands(batch, inputs, outputs=outputs, device=fast_device)
    exact = plain_linear(*(t.double() for t in tensors), 2, 3).float()
    result = sampled_linear(*tensors, draws=2, seed=3)
    torch.testing.assert_close(result, exact, rtol=1e-5, atol=1e-5)


def test_a_bias_may_be_absent_or_fixed():
    x, mean, std, bias, _ = operands(4, 7)
    bare = sampled_linear(x, mean, std, draws=2, seed=1)
    torch.testing.assert_close(bare, plain_linear(x, mean, std, 0 * bias, 0 * bias, 2, 1))
    torch.testing.assert_close(sampled_linear(x, mean, std, bias, draws=2, seed=1), bare + bias)


def test_second_derivatives():
    def linear(*inputs):
        return sampled_linear(*inputs, draws=2, seed=1)

    assert torch.autograd.gradgradcheck(linear, operands(2, 2, dtype=torch.float64), fast_mode=True)


def test_backward_keeps_no_noise():
    inputs, saved = operands(1, 50, outputs=50), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        sampled_linear(*inputs, draws=100, seed=0)
    assert sum(saved) <= sum(t.numel() for t in inputs)


def test_func_transforms():
    x, mean, std, bias, bias_std = (t.detach() for t in operands(4, 7))

    def gradients(linear):
        def loss(mean, std, x):
            return linear(x, mean, std, bias, bias_std, draws=3, seed=1).square().sum()

        return torch.vmap(torch.func.grad(loss, (0, 1, 2)), (None, None, 0))(mean, std, x[:, None])

    torch.testing.assert_close(
        gradients(sampled_linear), gradients(plain_linear), atol=1e-4, rtol=0
    )


def test_opcheck():
    x, mean, std, bias, bias_std = operands(4, 7)
    noise = (1, 3, 5)
    torch.library.opcheck(torch.ops.fastbdl.sample_gaussian, (bias, bias_std, 2, *noise))
    torch.library.opcheck(
        torch.ops.fastbdl.sampled_linear, (x[None], mean, std, bias[None], *noise)
    )


def test_compiles_to_one_graph_for_changing_seeds():
    inputs = operands(4, 7)
    compiled = torch.compile(sampled_linear, backend="aot_eager", fullgraph=True)
    for seed in (1, 2, 2**40):
        exact = plain_linear(*(t.double() for t in inputs), 3, seed)
        assert_same_with_gradients(compiled(*inputs, draws=3, seed=seed), exact, inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(dtype):
    mean, std = torch.rand(2, 9, dtype=dtype)
    exact = sample_gaussian(mean.float(), std.float(), 4, seed=0)
    assert torch.equal(sample_gaussian(mean, std, 4, seed=0), exact.to(dtype))


def test_strides_and_autocast_change_nothing():
    x, mean, std = torch.rand(7, 4).T, torch.rand(3, 14)[:, ::2], torch.tensor(0.5).expand(3, 7)
    clean = sampled_linear(*(t.contiguous() for t in (x, mean, std)), draws=2, seed=0)
    with torch.autocast("cpu"):
        torch.testing.assert_close(sampled_linear(x, mean, std, draws=2, seed=0), clean)


@pytest.mark.parametrize(("draws", "batch", "inputs"), [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_empty_sizes(draws, batch, inputs):
    result = sampled_linear(*operands(batch, inputs), draws=draws, seed=0)
    result.sum().backward()
    assert result.shape == (draws, batch, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mean": [0.0]}, "mean must be a torch.Tensor"),
        ({"std": torch.ones(4)}, "std must have mean's shape"),
        ({"std": torch.ones(3).double()}, "std must have mean's dtype"),
        ({"draws": 1.5}, "draws must be an integer"),
        ({"seed": None}, "seed must be an integer"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"seed": 2**64}, r"seed must be below 2\^64"),
        ({"first_draw": -1}, "first_draw must be at least 0"),
        ({"first_draw": 2**63 - 2}, "would wrap"),
        (dict.fromkeys(["mean", "std"], torch.ones(1).expand(2**34 + 1)), "would wrap"),
    ],
)
def test_bad_input_to_sample_gaussian(change, message):
    arguments = {"mean": torch.ones(3), "std": torch.ones(3), "draws": 2, "seed": 0} | change
    with pytest.raises((TypeError, ValueError), match=message):
        sample_gaussian(**arguments)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, torch.ones(4, 6), r"x must have shape \(batch, 7\)"),
        (0, torch.ones(3, 4, 7), r"or \(2, batch, 7\)"),
        (2, torch.ones(7, 3), "weight_std must have weight_mean's shape"),
        (3, None, "bias_std needs a bias_mean"),
        (4, torch.ones(1), "bias_std must have bias_mean's shape"),
    ],
)
def test_bad_input_to_sampled_linear(position, value, message):
    inputs = operands(4, 7)
    inputs[position] = value
    with pytest.raises(ValueError, match=message):
        sampled_linear(*inputs, draws=2, seed=0)
