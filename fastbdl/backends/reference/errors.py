"""Classification errors of a chain whose weights are drawn from N(mean, std^2).

In both primitives `mean` and `std` are (d,), `x` is (rows, chain.inputs) with rows >= 1, and
`labels` is (rows,) int64, each below max(2, chain.outputs). `mistakes` says which rows are wrong;
`chain.log_softmax` keeps the order of the outputs, and is ignored. Memory does not grow with the
draws or the passes, the counts aside. Products are exact to float32, never TF32.
"""

import math

import torch
from torch import Tensor

from fastbdl.backends.chain import Chain, Layer
from fastbdl.backends.noise import Noise
from fastbdl.backends.reference.mlp import mlp_forward
from fastbdl.backends.reference.sampling import sample

# The weights, or the activations, that one block may hold.
_BLOCK_VALUES = 2**22


def mistakes(logits: Tensor, labels: Tensor) -> Tensor:
    """(..., rows) bools from (..., rows, classes) logits and (rows,) labels. Not a primitive.

    A row is right only if its label's logit is finite and above every other, so ties and NaN are
    wrong. A single logit z stands for the pair (0, z): it must be finite, and of the label's sign.
    """
    if logits.shape[-1] == 1:
        margin = logits[..., 0] * (2 * labels - 1)
        return ~((margin > 0) & (margin < math.inf))
    own = logits.gather(-1, labels[:, None].expand(*logits.shape[:-1], 1))
    return ((own > logits).sum(-1) < logits.shape[-1] - 1) | (own[..., 0] == math.inf)


def count_errors(
    mean: Tensor, std: Tensor, x: Tensor, labels: Tensor, chain: Chain, draws: int, noise: Noise
) -> Tensor:
    """(draws,) int64: the rows that network k = mean + std * noise[k, :] gets wrong. draws >= 1."""
    counts = labels.new_zeros(draws)
    height = max(1, _BLOCK_VALUES // chain.outputs)
    step = max(1, _BLOCK_VALUES // max(len(mean), min(len(x), height) * chain.outputs))
    plain = Chain(chain.layers)
    for k in range(0, draws, step):
        weights = sample(mean, std, min(step, draws - k), noise.shift(k))
        for rows, targets in zip(x.split(height), labels.split(height), strict=True):
            counts[k : k + step] += mistakes(mlp_forward(weights, rows, plain), targets).sum(1)
    return counts


def moments(layer: Layer, mean: Tensor, variance: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and variance of a layer's (outputs, rows) sums of h (inputs, rows). Not a primitive."""
    (weight, bias), (weight_variance, bias_variance) = layer.split(mean), layer.split(variance)
    center, spread = weight @ h, weight_variance @ h.square()
    if bias is None or bias_variance is None:
        return center, spread
    return center + bias[:, None], spread + bias_variance[:, None]


def unit_noise(like: Tensor, noise: Noise) -> Tensor:
    """The corner of the table that has the shape of `like`. Not a primitive."""
    zero = like.new_zeros(like.shape[1])
    return sample(zero, zero + 1, len(like), noise)


def count_row_errors(
    mean: Tensor, std: Tensor, x: Tensor, labels: Tensor, chain: Chain, passes: int, noise: Noise
) -> Tensor:
    """0-d int64: the errors in `passes` >= 1 passes over the rows, each row on a fresh network.

    No two layers share a weight, so given its input h, each output of a layer is an independent
    Gaussian, and is drawn directly:

        z[j] = mean_W[j] . h + mean_b[j] + sqrt(std_W[j]^2 . h^2 + std_b[j]^2) * e

    Number the outputs of all the layers in turn from 0 to units - 1. For output u of row r in pass
    p, e = noise[p * units + u, r]. The first layer's two sums are the same in every pass.
    """
    total, variance = labels.new_zeros(()), std.square()
    height = max(1, _BLOCK_VALUES // max(chain.inputs, *(layer.outputs for layer in chain.layers)))
    with torch.autocast(x.device.type, enabled=False):
        for row in range(0, len(x), height):
            h, unit = x[row : row + height].T, 0
            first = moments(chain.layers[0], mean, variance, h)
            for _ in range(passes):
                for i, layer in enumerate(chain.layers):
                    center, spread = moments(layer, mean, variance, h) if i else first
                    e = unit_noise(center, noise.shift(unit, row))
                    h, unit = layer.activate(center + spread.sqrt() * e), unit + layer.outputs
                total += mistakes(h.T, labels[row : row + height]).sum()
    return total
