"""Gaussian draws by `csrc/sampling.cpp`."""

from torch import Tensor

from fastbdl.backends.native import run
from fastbdl.backends.noise import Noise


def sample(mean: Tensor, std: Tensor, draws: int, noise: Noise) -> Tensor:
    out = mean.new_empty(draws, mean.shape[0])
    run("sample", mean, std, noise, out)
    return out


def noise_dot(grad: Tensor, noise: Noise) -> Tensor:
    out = grad.new_empty(grad.shape[1])
    run("noise_dot", grad, noise, out)
    return out


def sampled_product(x: Tensor, mean: Tensor, std: Tensor, bias: Tensor, noise: Noise) -> Tensor:
    out = x.new_empty(bias.shape[0], x.shape[1], mean.shape[0])
    run("sampled_product", x, mean, std, bias, noise, out)
    return out
