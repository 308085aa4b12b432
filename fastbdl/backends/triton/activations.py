"""The activations of `chain.py` and their slopes, from the few functions that a GPU has."""

import triton
import triton.language as tl

from fastbdl.backends.chain import Activation

_RELU = tl.constexpr(Activation.RELU.value)
_LEAKY_RELU = tl.constexpr(Activation.LEAKY_RELU.value)
_TANH = tl.constexpr(Activation.TANH.value)
_SIGMOID = tl.constexpr(Activation.SIGMOID.value)
_GELU = tl.constexpr(Activation.GELU.value)
_GELU_TANH = tl.constexpr(Activation.GELU_TANH.value)
_SILU = tl.constexpr(Activation.SILU.value)


@triton.jit
def exp_remainder(z):
    """exp(z) - 1 - z, to rounding near 0 too."""
    series = 1.0
    for k in tl.static_range(9, 2, -1):
        series = 1 + z * series * (1 / k)
    return tl.where(tl.abs(z) < 0.5, 0.5 * z * z * series, tl.exp(z) - 1 - z)


@triton.jit
def _sigmoid(z):
    """The logistic function and its slope, neither of which overflows or cancels."""
    small = tl.exp(-tl.abs(z))
    large = 1 / (1 + small)
    return tl.where(z >= 0, large, small * large), small * large * large


@triton.jit
def activate(z, kind, argument):
    """An activation's value and slope. Every thread takes the same branch."""
    value, slope = z, tl.full(z.shape, 1.0, tl.float32)
    if kind == _RELU:
        value, slope = tl.where(z < 0, 0.0, z), tl.where(z > 0, 1.0, 0.0)
    elif kind == _LEAKY_RELU:
        slope = tl.where(z > 0, 1.0, argument)
        value = z * slope
    elif kind == _TANH:
        gate, slope = _sigmoid(2 * z)
        square = z * z
        series = z + z * square * (
            -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
        )
        value, slope = tl.where(square < 0.0625, series, 2 * gate - 1), 4 * slope
    elif kind == _SIGMOID:
        value, slope = _sigmoid(z)
    elif kind == _GELU:
        gate = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
        value, slope = z * gate, gate + z * tl.exp(-0.5 * z * z) * 0.3989422804014327
    elif kind == _GELU_TANH:
        gate, slope = _sigmoid(z * (1.5957691216057308 + 0.07135481627260025 * z * z))
        value = z * gate
        slope = gate + z * slope * (1.5957691216057308 + 0.21406444881780073 * z * z)
    elif kind == _SILU:
        gate, slope = _sigmoid(z)
        value, slope = z * gate, gate + z * slope
    return value, slope
