"""Differentiable Gaussian draws whose noise is regenerated, never stored."""

from typing import Any

import torch
from torch import Tensor

from fastbdl.backends import sampling
from fastbdl.backends.noise import Noise, Stream
from fastbdl.ops.checks import check_alike, check_count, check_floats, working
from fastbdl.ops.library import define


def check_noise(seed: Any, first_draw: Any, draws: int, indices: int) -> Noise:
    """The table of (draws, indices) normals that a public call's seed and first_draw name."""
    seed = check_count("seed", seed, least=0)
    if seed >= 2**64:
        raise ValueError(f"seed must be below 2^64, got {seed}")
    noise = Noise(seed, Stream.SAMPLE, check_count("first_draw", first_draw, least=0))
    noise.check(draws, indices)
    return noise


def _pack(noise: Noise) -> tuple[int, int, int]:
    """An op's key, draw and index. Its integers are signed, so the key is the seed less 2^63."""
    return noise.seed - 2**63, noise.first_draw, noise.first_index


def _unpack(key: int, draw: int, index: int) -> Noise:
    return Noise(key + 2**63, Stream.SAMPLE, draw, index)


def _keep_noise(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.noise, ctx.draws = inputs[-3:], inputs[0].shape[0]


def _noise_dot_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _sample_gaussian(torch.zeros_like(grad), grad, ctx.draws, *ctx.noise), None, None, None


@define(
    fake=lambda grad, *_: grad.new_empty(grad.shape[1]),
    setup_context=_keep_noise,
    backward=_noise_dot_backward,
)
def _noise_dot(grad: Tensor, key: int, draw: int, index: int) -> Tensor:
    return sampling.noise_dot(grad.contiguous(), _unpack(key, draw, index))


def _sample_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_mean = grad.sum(0) if ctx.needs_input_grad[0] else None
    grad_std = _noise_dot(grad, *ctx.noise) if ctx.needs_input_grad[1] else None
    return grad_mean, grad_std, None, None, None, None


@define(
    fake=lambda mean, std, draws, *_: mean.new_empty(draws, mean.shape[0]),
    setup_context=_keep_noise,
    backward=_sample_backward,
)
def _sample_gaussian(
    mean: Tensor, std: Tensor, draws: int, key: int, draw: int, index: int
) -> Tensor:
    return sampling.sample(mean.contiguous(), std.contiguous(), draws, _unpack(key, draw, index))


def draw_vectors(mean: Tensor, std: Tensor, draws: int, noise: Noise) -> Tensor:
    """`sample_gaussian` at any place in its stream, without its checks."""
    return _sample_gaussian(working(mean), working(std), draws, *_pack(noise)).to(mean.dtype)


def _check_gaussian(prefix: str, mean: Any, std: Any, *dims: str) -> None:
    check_floats(f"{prefix}mean", mean, *dims)
    check_floats(f"{prefix}std", std, *dims)
    check_alike(f"{prefix}std", std, f"{prefix}mean", mean)
    if std.shape != mean.shape:
        raise ValueError(
            f"{prefix}std must have {prefix}mean's shape, {tuple(mean.shape)}, "
            f"got {tuple(std.shape)}"
        )


def sample_gaussian(
    mean: Tensor, std: Tensor, draws: int, *, seed: int, first_draw: int = 0
) -> Tensor:
    """Draws from N(mean, std^2): out[k, i] = mean[i] + std[i] * noise(seed, first_draw + k, i).

    `mean` and `std` are (d,), and the result is (draws, d), differentiable in both. The noise is a
    pure function of its three arguments on every backend, so draws can be made in any pieces.

    >>> mean, std = torch.zeros(3), torch.ones(3)
    >>> four = sample_gaussian(mean, std, 4, seed=7)
    >>> torch.equal(four[3:], sample_gaussian(mean, std, 1, seed=7, first_draw=3))
    True
    """
    _check_gaussian("", mean, std, "d")
    draws = check_count("draws", draws, least=0)
    return draw_vectors(mean, std, draws, check_noise(seed, first_draw, draws, mean.shape[0]))


def _keep_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.noise = inputs[4:]


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, mean, std), (key, draw, index) = ctx.saved_tensors, ctx.noise
    is_shared, inputs = x.shape[0] == 1, x.shape[2]
    # Made from grad, so that under vmap they are batched whenever what is added to them is.
    grad_x = grad.new_zeros(x.shape) if ctx.needs_input_grad[0] else None
    grad_mean, grad_std = grad.new_zeros(mean.shape), grad.new_zeros(std.shape)
    with torch.autocast(x.device.type, enabled=False):
        for draws, units in sampling.weight_blocks(grad.shape[0], *mean.shape):
            block, shape = grad[draws, :, units], mean[units].shape
            noise = key, draw + draws.start, index + units.start * inputs
            if grad_x is not None:
                gaussian = mean[units].flatten(), std[units].flatten()
                weight = _sample_gaussian(*gaussian, block.shape[0], *noise).unflatten(1, shape)
                if is_shared:
                    grad_x += block.transpose(0, 1).flatten(1) @ weight.flatten(0, 1)
                else:
                    grad_x[draws] += block @ weight
            grad_weight = block.mT @ (x[0] if is_shared else x[draws])
            grad_mean[units] += grad_weight.sum(0)
            grad_std[units] += _noise_dot(grad_weight.flatten(1), *noise).view(shape)
    return grad_x, grad_mean, grad_std, grad.sum(1), None, None, None


@define(
    fake=lambda x, mean, std, bias, *_: x.new_empty(bias.shape[0], x.shape[1], mean.shape[0]),
    setup_context=_keep_operands,
    backward=_linear_backward,
    # On a GPU its first call keeps a table of layers, which must not lie in a graph's memory.
    tags=(torch.Tag.cudagraph_unsafe,),
)
def _sampled_linear(
    x: Tensor, mean: Tensor, std: Tensor, bias: Tensor, key: int, draw: int, index: int
) -> Tensor:
    x, mean, std, bias = (tensor.contiguous() for tensor in (x, mean, std, bias))
    return sampling.sampled_product(x, mean, std, bias, _unpack(key, draw, index))


def sampled_linear(
    x: Tensor,
    weight_mean: Tensor,
    weight_std: Tensor,
    bias_mean: Tensor | None = None,
    bias_std: Tensor | None = None,
    *,
    draws: int,
    seed: int,
    first_draw: int = 0,
) -> Tensor:
    """out[k] = x W_k^T + b_k for Gaussian weights, without holding all the draws at once.

    (W_k, b_k) is draw k of `sample_gaussian` on the flattened (out, in) weight followed by the
    (out,) bias. `x` is (batch, in), or (draws, batch, in) to give each draw its own rows; the
    result is (draws, batch, out), differentiable in every tensor. Without `bias_std` the bias is
    fixed. Give each layer of a network its own seed, or the layers share their noise.

    >>> x, mean, std = torch.ones(5, 3), torch.zeros(2, 3), torch.ones(2, 3)
    >>> weights = sample_gaussian(mean.flatten(), std.flatten(), 4, seed=7).view(4, 2, 3)
    >>> torch.allclose(sampled_linear(x, mean, std, draws=4, seed=7), x @ weights.mT)
    True
    """
    stacked = isinstance(x, Tensor) and x.ndim == 3
    check_floats("x", x, *(["draws"] if stacked else []), "batch", "in")
    _check_gaussian("weight_", weight_mean, weight_std, "out", "in")
    check_alike("weight_mean", weight_mean, "x", x)
    draws = check_count("draws", draws, least=0)
    outputs, inputs = weight_mean.shape
    if x.shape[-1] != inputs or (stacked and x.shape[0] != draws):
        raise ValueError(
            f"x must have shape (batch, {inputs}) or ({draws}, batch, {inputs}), "
            f"got {tuple(x.shape)}"
        )
    if bias_mean is None and bias_std is not None:
        raise ValueError("bias_std needs a bias_mean, got None")
    if bias_mean is not None:
        _check_gaussian("bias_", bias_mean, bias_mean if bias_std is None else bias_std, "out")
        check_alike("bias_mean", bias_mean, "x", x)
        if bias_mean.shape[0] != outputs:
            raise ValueError(
                f"bias_mean must have shape ({outputs},), got {tuple(bias_mean.shape)}"
            )
    noise = check_noise(seed, first_draw, draws, outputs * (inputs + 1))

    bias = working(x.new_zeros(outputs) if bias_mean is None else bias_mean)
    if bias_std is not None:
        bias = draw_vectors(bias, bias_std, draws, noise.shift(indices=outputs * inputs))
    rows, mean, std = working(x if stacked else x[None]), working(weight_mean), working(weight_std)
    return _sampled_linear(rows, mean, std, bias.expand(draws, outputs), *_pack(noise)).to(x.dtype)
