"""A step of bound optimisation in Triton. `reference/training.py` defines it."""

from functools import cache
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbdl.backends.chain import Chain
from fastbdl.backends.noise import Noise
from fastbdl.backends.reference import training as reference
from fastbdl.backends.reference.errors import mistakes
from fastbdl.backends.triton.activations import exp_remainder
from fastbdl.backends.triton.launching import PROGRAMS, ceil_div, launch, pick
from fastbdl.backends.triton.network import Sweep, plan
from fastbdl.backends.triton.sampling import fill

_FIRST_RATE = tl.constexpr(1 - reference.DECAYS[0])
_SECOND_RATE = tl.constexpr(1 - reference.DECAYS[1])
_EPSILON = tl.constexpr(reference.EPSILON)
_LEAST_LOG_RATIO = tl.constexpr(reference.LEAST_LOG_RATIO)


@torch.no_grad()
def surrogate_gradient(
    gaussian: Tensor,
    x: Tensor,
    labels: Tensor,
    chain: Chain,
    noise: Noise,
    sharpness: float,
    exponent: float,
    grad: Tensor,
    errors: Tensor,
) -> None:
    layout = plan(chain, x.device)
    e = fill(x.new_empty(layout.units, len(x)), None, None, noise)
    sweep = Sweep(layout, gaussian[:1], x, variance=gaussian[1], noise=e[None], training=True)
    logits = sweep.outputs[0]
    with torch.enable_grad():
        leaf = logits.clone().requires_grad_()
        (upstream,) = torch.autograd.grad(
            reference.surrogate(leaf, labels, sharpness, exponent), leaf
        )
    sweep.backward(upstream)
    sweep.write_gradient(grad[:1])
    sweep.write_gradient(grad[1:], of_variance=True)
    errors += mistakes(logits, labels).sum()


@triton.jit
def _adam_step(moments, d, slope, inside):
    """Update one parameter's moments, which lie 2 d apart, and give its step at a rate of 1."""
    first, second = tl.load(moments, inside, 0.0), tl.load(moments + 2 * d, inside, 0.0)
    first += (slope - first) * _FIRST_RATE
    second += (slope * slope - second) * _SECOND_RATE
    tl.store(moments, first, inside)
    tl.store(moments + 2 * d, second, inside)
    return first / (tl.sqrt(second) + _EPSILON)


@triton.jit(do_not_specialize=["d", "parts"])
def _update(
    gaussian, grad, state, center, edges, scales, out, d: tl.int64, parts,
    kl_weight, a_rate, r_rate, BLOCK: tl.constexpr,
):  # fmt: skip
    """Adam on (a, r) in one of a group's `parts`. `out` gets its KL and its slope in the scale."""
    program = tl.program_id(0)
    group, part = program // parts, program % parts
    begin, end, scale = tl.load(edges + group), tl.load(edges + group + 1), tl.load(scales + group)
    kl = tl.full((BLOCK,), 0.0, tl.float32)
    by_scale = tl.full((BLOCK,), 0.0, tl.float32)
    for start in range(begin + part * BLOCK, end, parts * BLOCK):
        i = start + tl.arange(0, BLOCK).to(tl.int64)
        inside = i < end
        a, r = tl.load(state + i, inside, 0.0), tl.load(state + d + i, inside, 0.0)
        by_a = scale * tl.load(grad + i, inside, 0.0)
        by_r = 2 * tl.load(gaussian + d + i, inside, 0.0) * tl.load(grad + d + i, inside, 0.0)
        by_scale += by_a * a + by_r
        by_r += kl_weight * (exp_remainder(2 * r) + 2 * r)
        a -= a_rate * _adam_step(state + 2 * d + i, d, by_a + kl_weight * a, inside)
        r -= r_rate * _adam_step(state + 3 * d + i, d, by_r, inside)
        r = tl.where(r < _LEAST_LOG_RATIO, _LEAST_LOG_RATIO, r)
        tl.store(state + i, a, inside)
        tl.store(state + d + i, r, inside)
        tl.store(gaussian + i, tl.load(center + i, inside, 0.0) + scale * a, inside)
        tl.store(gaussian + d + i, tl.exp(2 * r) * (scale * scale), inside)
        kl += a * a + exp_remainder(2 * r)
    tl.store(out + 2 * program, 0.5 * tl.sum(kl, 0))
    tl.store(out + 2 * program + 1, tl.sum(by_scale, 0))


@cache
def _edges(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor([0, *accumulate(sizes)], device=device)


def update(
    gaussian: Tensor,
    grad: Tensor,
    state: Tensor,
    center: Tensor,
    sizes: list[int],
    scales: list[float],
    kl_weight: float,
    rates: tuple[float, float],
    totals: Tensor,
) -> None:
    setting, device = pick("update", gaussian), gaussian.device
    parts = min(ceil_div(max(sizes), setting["BLOCK"]), PROGRAMS)
    out = gaussian.new_empty(len(sizes), parts, 2)
    uploaded = torch.tensor(scales, dtype=torch.float32, device="cpu").to(device, non_blocking=True)
    launch(
        _update, (len(sizes) * parts,),
        gaussian, grad, state, center, _edges(tuple(sizes), device), uploaded, out,
        len(center), parts, float(kl_weight), float(rates[0]), float(rates[1]), **setting,
    )  # fmt: skip
    totals[:, 0].zero_()
    totals += out.sum(1)
