"""The accuracy contract with the tensor cores' rounding, which the interpreter leaves out."""

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from fastbdl import ops
from tests.ops import clouds, truth

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU does its own rounding")


def tf32(values, carry=0):
    """Ten bits of each mantissa: truncated, or with a carry of 0x1000 rounded."""
    bits = np.ascontiguousarray(values).view(np.uint32)
    return ((bits + np.uint32(carry)) & np.uint32(0xFFFFE000)).view(np.float32)


def tensor_core(a, b, total):
    """Eight products a step, each sum cut towards zero, which biases it the most."""
    a, b = tf32(a).astype(np.float64), tf32(b).astype(np.float64)
    for k in range(0, a.shape[1], 8):
        bits = (a[:, k : k + 8] @ b[k : k + 8] + total).view(np.uint64)
        total = (bits >> np.uint64(29) << np.uint64(29)).view(np.float64)
    return total.astype(np.float32)


def tf32x3(a, b):
    a_big, b_big = tf32(a, 0x1000), tf32(b, 0x1000)
    small = tensor_core(a_big, b - b_big, tensor_core(a - a_big, b_big, 0.0))
    return tensor_core(a_big, b_big, small)


@pytest.fixture
def round_as(monkeypatch):
    def use(product):
        def dot(_builder, a, b, total, *_):
            return TensorHandle(product(a.data, b.data) + total.data, total.dtype.scalar)

        monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)

    return use


def barely_apart(n, d):
    """Pairs just far enough apart to be taken from a product, in columns that all err alike."""
    return (torch.cat([torch.zeros(1), 1.68 ** torch.arange(n - 1)])[:, None] / 3).repeat(1, d)


def distance_error(x):
    squared = truth.distances(x)
    return ((truth.wide(ops.squared_distances(x)) - squared).abs() / squared).nan_to_num(0).max()


def test_distances_keep_a_margin_over_a_whole_segment(gpu, monkeypatch, round_as):
    monkeypatch.setattr("fastbdl.backends.triton.launching.PROGRAMS", 1)
    round_as(tf32x3)
    assert distance_error(barely_apart(33, 1024)) < 5e-5
    assert distance_error(clouds.line(30, 1024)) < 6e-6
    assert distance_error(clouds.offset(16, 1024)) < 1e-6


@pytest.mark.parametrize("n", [12, 40])
def test_the_direction_keeps_a_margin(gpu, round_as, n):
    round_as(tf32x3)
    x = torch.cat([torch.zeros(1, 16), 1 + 0.13 * (torch.arange(n - 1) % 2)[:, None].repeat(1, 16)])
    x += 0.002 * torch.randn(n, 16)
    result = ops.svgd_direction(x, 0 * x, lengthscale=0.4)
    assert truth.direction_error(result, x, 0 * x, 0.4) < 1e-5


def test_plain_tf32_would_break_the_contract(gpu, round_as):
    round_as(lambda a, b: tensor_core(a, b, 0.0))
    assert distance_error(barely_apart(12, 32)) > 1e-3
