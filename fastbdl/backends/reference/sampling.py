"""Gaussian noise as a pure function of (seed, stream, draw, index). This layout never changes.

Philox4x32-10 (Salmon et al. 2011) maps the key (seed % 2^32, seed // 2^32) and the counter
(index // 4, draw % 2^32, draw // 2^32, stream) to four words. Words 0 and 1 give the normals at
index % 4 = 0 and 1; words 2 and 3 give those at 2 and 3. For such a pair (a, b), read as int32:

    u = (float32(a & 0x7fffffff) + ((b & 255) + 0.5) / 256) / 2^31      # summed in float32
    radius = sqrt(-2 log u), negated if a < 0
    angle = pi (b >> 8) / 2^24                                          # in [-pi / 2, pi / 2)
    normals = radius cos(angle), radius sin(angle)

This is Box-Muller with u as small as 2^-40, so the tails reach 7.4 standard deviations.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fastbdl.backends.noise import Noise

_WORD = 0xFFFFFFFF
_BLOCK = 2**17
# The drawn weights that a product holds at one time.
_BLOCK_WEIGHTS = 2**20


def philox(counter: list[Tensor], seed: int) -> list[Tensor]:
    """Philox4x32-10 of four broadcastable int64 tensors that hold unsigned 32-bit words."""
    c0, c1, c2, c3 = counter
    for step in range(10):
        # The products may wrap to negative numbers, which keeps their 64 bits.
        p, q = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0 = ((q >> 32) ^ (c1 ^ ((seed + step * 0x9E3779B9) & _WORD))) & _WORD
        c2 = ((p >> 32) ^ (c3 ^ (((seed >> 32) + step * 0xBB67AE85) & _WORD))) & _WORD
        c1, c3 = q, p
    return [c0, c1 & _WORD, c2, c3 & _WORD]


def box_muller(a: Tensor, b: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """The two normals of a pair of words."""
    u = ((a & 0x7FFFFFFF).float() + ((b & 255).float() + 0.5) / 256).to(dtype) / 2**31
    radius = (-2 * u.log()).sqrt() * (1 - 2 * (a >> 31))
    angle = (((b >> 8) ^ 2**23) - 2**23).to(dtype) * (math.pi / 2**24)
    return [radius * angle.cos(), radius * angle.sin()]


def normals(like: Tensor, draws: int, count: int, noise: Noise) -> Tensor:
    """The (draws, count) corner of the table, in the dtype and on the device of `like`."""
    first, skip = divmod(noise.first_index, 4)
    block = torch.arange((skip + count + 3) // 4, device=like.device) + first
    draw = torch.arange(draws, device=like.device)[:, None] + noise.first_draw
    stream = block.new_full((), int(noise.stream))
    w0, w1, w2, w3 = philox([block, draw & _WORD, draw >> 32, stream], noise.seed)
    values = torch.stack(box_muller(w0, w1, like.dtype) + box_muller(w2, w3, like.dtype), -1)
    return values.flatten(1)[:, skip : skip + count]


def _blocks(table: Tensor, noise: Noise) -> Iterator[tuple[slice, slice, Tensor]]:
    """Covers a table with blocks of its normals that are small enough to stay in cache."""
    draws, d = table.shape
    height = max(1, _BLOCK // max(d, 1))
    for k in range(0, draws, height):
        for i in range(0, d, _BLOCK):
            values = normals(table, min(height, draws - k), min(_BLOCK, d - i), noise.shift(k, i))
            yield slice(k, k + height), slice(i, i + _BLOCK), values


def sample(mean: Tensor, std: Tensor, draws: int, noise: Noise) -> Tensor:
    """(draws, d): out[k, i] = mean[i] + std[i] * noise[k, i]. Either size may be 0."""
    out = mean.new_empty(draws, len(mean))
    for rows, columns, values in _blocks(out, noise):
        out[rows, columns] = mean[columns] + std[columns] * values
    return out


def noise_dot(grad: Tensor, noise: Noise) -> Tensor:
    """(d,): the sum over k of grad[k, i] * noise[k, i], in a fixed order. Either size may be 0."""
    out = grad.new_zeros(grad.shape[1])
    for rows, columns, values in _blocks(grad, noise):
        out[columns] += (grad[rows, columns] * values).sum(0)
    return out


def weight_blocks(draws: int, outputs: int, inputs: int) -> Iterator[tuple[slice, slice]]:
    """Covers drawn weight matrices with bounded blocks of draws and outputs. Not a primitive."""
    height = max(1, min(outputs, _BLOCK_WEIGHTS // max(inputs, 1)))
    depth = max(1, _BLOCK_WEIGHTS // max(height * inputs, 1))
    for i in range(0, outputs, height):
        for k in range(0, draws, depth):
            yield slice(k, min(k + depth, draws)), slice(i, min(i + height, outputs))


def sampled_product(
    x: Tensor,
    mean: Tensor,
    std: Tensor,
    bias: Tensor,
    noise: Noise,
    sampler: Callable[[Tensor, Tensor, int, Noise], Tensor] = sample,
) -> Tensor:
    """(draws, batch, out): out[k] = x W_k^T + bias[k], where W_k is draw k of `sample`.

    `mean` and `std` are (out, in) and are drawn flattened; `bias` is (draws, out); `x` is
    (1 or draws, batch, in). Any size may be 0. Another backend may pass its own `sampler`.
    """
    (outputs, inputs), draws = mean.shape, len(bias)
    out, x = x.new_empty(draws, x.shape[1], outputs), x.expand(draws, -1, -1)
    with torch.autocast(x.device.type, enabled=False):
        for block, units in weight_blocks(draws, outputs, inputs):
            count, place = block.stop - block.start, noise.shift(block.start, units.start * inputs)
            weight = sampler(mean[units].flatten(), std[units].flatten(), count, place)
            weight = weight.view(count, *mean[units].shape)
            out[block, :, units] = bias[block, None, units].baddbmm(x[block], weight.mT)
    return out
