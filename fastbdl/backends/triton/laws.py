"""The laws of force. Each is a sum over pairs of weight (score[j] + ratio (x[i] - y[j])).

A law gives both factors, with p = 1 / l^2 and g the gradient that reaches an entry of the matrix:

    law           reads    weight                  ratio
    "rbf"         D        exp(-D p / 2)           p
    "imq"         D        (1 + D p)^(-1/2)        p weight^2
    "distances"   D, g     2 g                     1               (no score)
    "kernel"      K, g     -g K                    p               (no score)
"""

import triton
import triton.language as tl

from fastbdl.backends.triton.tiles import rbf

# A pair goes through the product if it is more than an eighth as far apart as from the centre.
_CLOSE = tl.constexpr(1 / 64)


@triton.jit
def factors(entry, g, inside, precision, LAW: tl.constexpr):
    """A law's weight, which is zero outside the matrix, and its ratio."""
    ratio = precision
    if LAW == "rbf":
        weight = rbf(entry, precision)
    elif LAW == "imq":
        weight = tl.rsqrt(1 + entry * precision)
        ratio = precision * weight * weight
    elif LAW == "distances":
        weight = 2 * g + 0 * entry
    else:
        weight = -g * entry
    return tl.where(inside, weight, 0.0), ratio


@triton.jit
def stein_trace(distances, weight, ratio, d, LAW: tl.constexpr):
    """The trace of the kernel's mixed second derivative."""
    # Where this would overflow the weight is zero, and the product must be too.
    reach = tl.minimum(distances * ratio, 1e30)
    return weight * ratio * (d - (1 if LAW == "rbf" else 3) * reach)


@triton.jit
def read(matrix, grad, strides, mirrored, i, j, inside):
    """Entries of the matrix and of its gradient. If `mirrored`, g[j, i] counts as well."""
    entry = tl.load(matrix + i * strides[0] + j * strides[1], inside, 0.0)
    g = 0.0
    if grad is not None:
        g = tl.load(grad + i * strides[2] + j * strides[3], inside, 0.0)
        g += tl.load(grad + j * strides[2] + i * strides[3], inside & (mirrored != 0), 0.0)
    return entry, g


@triton.jit
def close_limit(entry, LAW: tl.constexpr):
    """The entry at which a row's pairs become close, from its entry for the centre."""
    return tl.exp2(tl.log2(entry) * _CLOSE) if LAW == "kernel" else entry * _CLOSE


@triton.jit
def is_close(entry, limit, LAW: tl.constexpr):
    # A distance of 0 means equal rows, but a kernel of 1 does not.
    return entry >= limit if LAW == "kernel" else entry < limit
