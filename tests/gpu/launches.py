"""Calls of the Triton primitives on meta tensors that between them reach every kind of launch.

Triton compiles a kernel anew for sizes that are 1 or multiples of 16, so each regime comes in odd
and in round sizes.
"""

from functools import partial

import torch

from fastbdl.backends.triton import pairwise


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
    for kernel in ("imq", "rbf"):
        yield partial(pairwise.stein_sum, x, x, scale, kernel, stored)
        yield partial(pairwise.direction, x, x, scale, kernel, stored, x)


def every_kind():
    odd = [(7, 2), (301, 3), (1001, 7), (9, 16833), (31, 101), (63, 101), (101, 753), (6001, 31)]
    even = [
        (8192, 2),
        (512, 4),
        (512, 8),
        (16, 2**21),
        (32, 2**17),
        (64, 2**25),
        (1024, 4096),
        (8192, 32),
    ]
    for n, d in odd + even:
        yield from pairwise_calls(n, d)
