"""Gaussian noise in Triton. `reference/sampling.py` defines its layout and its values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbdl.backends.chain import Chain, Layer
from fastbdl.backends.noise import Noise
from fastbdl.backends.triton.launching import WORKSPACE, ceil_div, launch, pick, split_span
from fastbdl.backends.triton.network import Sweep, plan

# Each seed or place in the table would otherwise compile a kernel of its own.
_ADDRESS = ["key_low", "key_high", "stream", "first_draw", "first_block", "skip", "draws"]
_MOST_DRAWS = 1024  # in one float32 sum


@triton.jit
def _box_muller(a, b):
    a, b = a.to(tl.int32, bitcast=True), b.to(tl.int32, bitcast=True)
    u = (a & 0x7FFFFFFF).to(tl.float32) + ((b & 255).to(tl.float32) + 0.5) * 2.0**-8
    radius = tl.sqrt(-2 * tl.log(u * 2.0**-31))
    radius = tl.where(a < 0, -radius, radius)
    angle = (b >> 8).to(tl.float32) * (3.141592653589793 * 2.0**-24)
    # Within a quarter turn, seven terms of each Taylor series are exact to float32.
    square, cosine, sine = angle * angle, 1.0, 1.0
    for k in tl.static_range(12, 0, -2):
        cosine = 1 - square * cosine * (1 / (k * (k - 1)))
        sine = 1 - square * sine * (1 / (k * (k + 1)))
    return radius * cosine, radius * (angle * sine)


@triton.jit
def _normals(key_low, key_high, stream, draw, block):
    """The (DRAWS, 4 BLOCKS) normals of (DRAWS, 1) draws and (1, BLOCKS) blocks of four indices."""
    draw, block = tl.broadcast(draw, block)
    w0, w1, w2, w3 = tl.philox_impl(
        block.to(tl.uint32), draw.to(tl.uint32), (draw >> 32).to(tl.uint32),
        tl.broadcast_to(stream.to(tl.uint32), draw.shape),
        key_low.to(tl.uint32, bitcast=True), key_high.to(tl.uint32, bitcast=True),
    )  # fmt: skip
    z0, z1 = _box_muller(w0, w1)
    z2, z3 = _box_muller(w2, w3)
    return tl.interleave(tl.interleave(z0, z2), tl.interleave(z1, z3))


@triton.jit
def _columns(tile, first_block, skip, BLOCKS: tl.constexpr):
    """A tile's blocks in the table, and its columns in a matrix that starts `skip` into a block."""
    block = first_block + tile * BLOCKS + tl.arange(0, BLOCKS)[None, :]
    return block, tile * (4 * BLOCKS) - skip + tl.arange(0, 4 * BLOCKS)[None, :]


@triton.jit(do_not_specialize=[*_ADDRESS, "d", "stride"])
def _sample(
    out, mean, std, draws, d, stride,
    key_low, key_high, stream, first_draw: tl.int64, first_block: tl.int64, skip,
    DRAWS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """out[k, i] = mean[i] + std[i] * noise[k, i], or the noise itself if there is no mean."""
    program, down = tl.program_id(0).to(tl.int64), tl.cdiv(draws, DRAWS)
    k = program % down * DRAWS + tl.arange(0, DRAWS)[:, None]
    block, i = _columns(program // down, first_block, skip, BLOCKS)
    inside = (i >= 0) & (i < d)
    values = _normals(key_low, key_high, stream, first_draw + k, block)
    if mean is not None:
        values = tl.load(mean + i, inside) + tl.load(std + i, inside) * values
    tl.store(out + k * stride + i, values, inside & (k < draws))


@triton.jit(do_not_specialize=[*_ADDRESS, "d", "span"])
def _noise_dot(
    out, grad, draws, d, span,
    key_low, key_high, stream, first_draw: tl.int64, first_block: tl.int64, skip,
    DRAWS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """out[s, i] = the sum of grad[k, i] * noise[k, i] over the s-th `span` of draws."""
    program, splits = tl.program_id(0).to(tl.int64), tl.cdiv(draws, span)
    split = program % splits
    block, i = _columns(program // splits, first_block, skip, BLOCKS)
    inside = (i >= 0) & (i < d)
    total = tl.full((DRAWS, 4 * BLOCKS), 0.0, tl.float32)
    for start in range(0, tl.minimum(draws - split * span, span), DRAWS):
        k = split * span + start + tl.arange(0, DRAWS)[:, None]
        values = _normals(key_low, key_high, stream, first_draw + k, block)
        total += tl.load(grad + k * d + i, inside & (k < draws), 0.0) * values
    tl.store(out + split * d + i, tl.sum(total, 0, keep_dims=True), inside)


def _address(noise: Noise) -> tuple[int, ...]:
    """The kernels' last arguments. Signed halves of the seed are int32 whatever its value."""
    halves = ((half + 2**31) % 2**32 - 2**31 for half in (noise.seed, noise.seed >> 32))
    return *halves, int(noise.stream), noise.first_draw, *divmod(noise.first_index, 4)


def _tiles_across(d: int, noise: Noise, blocks: int) -> int:
    return ceil_div(noise.first_index % 4 + d, 4 * blocks)


def fill(out: Tensor, mean: Tensor | None, std: Tensor | None, noise: Noise) -> Tensor:
    """`sample` into `out`, whose rows may be padded. With no mean and std, standard normals."""
    if out.numel():
        (draws, d), setting = out.shape, pick("normals", out, out.shape[1])
        grid = (ceil_div(draws, setting["DRAWS"]) * _tiles_across(d, noise, setting["BLOCKS"]),)
        launch(_sample, grid, out, mean, std, draws, d, out.stride(0), *_address(noise), **setting)
    return out


def sample(mean: Tensor, std: Tensor, draws: int, noise: Noise) -> Tensor:
    return fill(mean.new_empty(draws, len(mean)), mean, std, noise)


@torch.no_grad()
def sampled_product(x: Tensor, mean: Tensor, std: Tensor, bias: Tensor, noise: Noise) -> Tensor:
    (outputs, inputs), draws, batch = mean.shape, len(bias), x.shape[1]
    out, x = bias[:, None].repeat(1, batch, 1), x.expand(draws, -1, -1)
    if out.numel() == 0 or inputs == 0:
        return out
    height = min(outputs, max(1, WORKSPACE // max(inputs, batch)))
    step = max(1, WORKSPACE // (height * max(inputs, batch)))
    for unit in range(0, outputs, height):
        units = slice(unit, unit + height)
        layout = plan(Chain((Layer(inputs, len(mean[units]), 0, None),)), x.device)
        for k in range(0, draws, step):
            rows, place = x[k : k + step], noise.shift(k, unit * inputs)
            weights = sample(mean[units].flatten(), std[units].flatten(), len(rows), place)
            out[k : k + step, :, units].add_(Sweep(layout, weights, rows).outputs)
    return out


def noise_dot(grad: Tensor, noise: Noise) -> Tensor:
    (draws, d), setting = grad.shape, pick("normals", grad, grad.shape[1])
    if grad.numel() == 0:
        return grad.new_zeros(d)
    tiles = _tiles_across(d, noise, setting["BLOCKS"])
    span = split_span(draws, tiles, 16 * setting["DRAWS"], _MOST_DRAWS * setting["DRAWS"])
    splits = ceil_div(draws, span)
    out = grad.new_empty(d) if splits == 1 else grad.new_empty(splits, d)
    launch(_noise_dot, (tiles * splits,), out, grad, draws, d, span, *_address(noise), **setting)
    return out if splits == 1 else out.sum(0)
