"""Calls of the Triton primitives on meta tensors that between them reach every kind of launch.

Triton compiles a kernel anew for sizes that are 1 or multiples of 16, so each regime comes in odd
and in round sizes.
"""

from dataclasses import replace
from functools import partial
from unittest import mock

import torch
from triton.runtime.jit import KernelInterface

from fastbdl.backends.chain import Activation
from fastbdl.backends.noise import Noise
from fastbdl.backends.triton import (
    blocks,
    errors,
    launching,
    mlp,
    pairwise,
    sampling,
    training,
    updates,
)
from tests.backends.test_mlp import make_chain


def record(calls, chip=90):
    """The (kernel, grid, arguments, constants) of every launch that these calls would make."""
    found = []

    def launcher(kernel, grid):
        return lambda *args, **named: found.append((kernel, grid, args, named))

    with (
        mock.patch.object(KernelInterface, "__getitem__", launcher),
        mock.patch.object(launching, "is_hopper", return_value=chip == 90),
    ):
        for call in calls:
            call()
    return found


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def pairwise_calls(n, d):
    x, scale, matrix = meta(n, d), meta(), meta(n, n)
    stored = matrix if d >= 64 and n <= 4096 else None
    for lengthscale in (None, scale):
        for y in (None, x):
            yield partial(pairwise.pair_matrix, x, y, lengthscale)
        yield partial(pairwise.pair_gradient, x, None, lengthscale, matrix, matrix)
    yield partial(pairwise.median_distance, x, stored)
    yield partial(blocks.cross_forces, x, x, x, x, scale, "rbf", 1.0, x, x)
    for kernel in ("imq", "rbf"):
        yield partial(pairwise.stein_sum, x, x, scale, kernel, stored)
        yield partial(pairwise.direction, x, x, scale, kernel, stored, x)


def elementwise_calls(d):
    noise = Noise(2**64 - 1, first_draw=2**40)
    yield partial(sampling.sample, meta(d), meta(d), 3, noise)
    yield partial(sampling.noise_dot, meta(3, d), noise)
    yield partial(updates.adam_ascent, *[meta(3, d)] * 4, 0.9, 0.99, 0.1, 1.0, meta(3, d))
    yield partial(updates.adam_ascent, *[meta(3, d)] * 4, 0.9, 0.99, meta(), meta(), meta(3, d))


def network_calls(*widths):
    chain, d = make_chain(widths, [Activation.RELU] * (len(widths) - 1))
    x, labels, noise = meta(100, widths[0]), meta(100, dtype=torch.int64), Noise(1)
    for count in (errors.count_errors, errors.count_row_errors):
        yield partial(count, meta(d), meta(d), x, labels, chain, 3, noise)
    gaussian = meta(2, d)
    arguments = (x, labels, chain, noise, 1.0, 0.5, gaussian, labels[:1])
    yield partial(training.surrogate_gradient, gaussian, *arguments)
    arguments = (meta(3, 2, d), meta(d), [d], [0.1], 1.0, (0.1, 0.1), meta(1, 2))
    yield partial(training.update, gaussian, gaussian, *arguments)
    weights, outputs = meta(3, d), meta(3, 100, widths[-1])
    yield partial(mlp.mlp_cross_entropy, weights, x, chain, labels)
    # A log-softmax adds to a head's code, so it is left to the round sizes.
    chain = replace(chain, log_softmax=widths[0] % 16 == 0)
    yield partial(mlp.mlp_forward, weights, x, chain)
    yield partial(mlp.mlp_backward, weights, x, chain, outputs)
    yield partial(mlp.mlp_squared_error, weights, x, chain, outputs[0])


def every_kind():
    for d in (1, 4096):
        yield from elementwise_calls(d)
    for widths in [(1, 7, 2), (784, 20, 8, 4), (13, 50, 9, 1), (31, 19), (784, 600, 600, 12)]:
        yield from network_calls(*widths)
    # Few columns, few particles, and many of both.
    odd = [(7, 2), (301, 3), (1001, 7), (9, 16833), (31, 101), (301, 16833), (6001, 31)]
    even = [(8192, 2), (16, 2**21), (32, 2**17), (4096, 4096), (8192, 32)]
    for n, d in odd + even:
        yield from pairwise_calls(n, d)
    for n in (60, 100, 181):
        yield partial(pairwise.median_distance, meta(n, 64), meta(n, n))
    yield partial(pairwise.usable_lengthscale, meta(), 0.5, 1.0, 1e-15, 1e15)
    # Sizes of 1, and sizes that int32 cannot hold.
    for n, d in [(1, 9), (2, 2**31 + 1)]:
        x = meta(n, d)
        yield partial(pairwise.pair_matrix, x, None, None)
        yield partial(pairwise.direction, x, x, meta(), "rbf", meta(n, n), x)
