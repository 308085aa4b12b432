"""The SVGD direction and the kernel Stein discrepancy, which never store a large n x n matrix."""

import math
from typing import Any

import torch
from torch import Tensor

from fastbdl.backends import pairwise
from fastbdl.backends.reference.pairwise import kernel_and_slope, stein_trace, wide_dtype
from fastbdl.ops.checks import check_apart, in_dtype_of, working
from fastbdl.ops.library import define, derivative_of, is_plain, is_real
from fastbdl.ops.matrices import check_fits, pair_gradient, pair_matrix
from fastbdl.ops.particles import (
    Lengthscale,
    as_lengthscale,
    check_kernel,
    check_like_particles,
    check_particles,
    checked,
    median_lengthscale,
    median_rule,
    stored_distances,
)

# The most n x n float32 matrices that a backward pass holds at once.
_BACKWARD_MATRICES = 28


def _operands(
    x: Any, score: Any, lengthscale: Any, kernel: Any
) -> tuple[Tensor, Tensor, Tensor | None, str]:
    check_particles(x)
    check_like_particles("score", score, x)
    check_kernel(kernel)
    particles = working(x)
    return particles, working(score), as_lengthscale(lengthscale, particles), kernel


def _primitive_arguments(
    x: Tensor, score: Tensor, lengthscale: Tensor | None, kernel: str
) -> tuple[Tensor, Tensor, Tensor, str, Tensor | None]:
    x = x.contiguous()
    distances = stored_distances(x)
    lengthscale = median_rule(x, distances) if lengthscale is None else checked(lengthscale)
    return x, score.contiguous(), lengthscale, kernel, distances


def _formulas(
    x: Tensor, score: Tensor, lengthscale: Tensor | None, kernel: str
) -> tuple[Tensor, Tensor]:
    """The direction and the discrepancy from stored matrices, for their derivatives."""
    n, d = x.shape
    if not (torch.compiler.is_compiling() or x.is_meta):
        check_fits(x, None, _BACKWARD_MATRICES)
    lengthscale = median_lengthscale(x) if lengthscale is None else lengthscale
    # In units of a power of two near the lengthscale, no derivative leaves float32's range.
    unit = lengthscale.detach().log2().round().exp2()
    x, score = x / unit, score.to(wide_dtype(x)) * unit
    distances = pair_matrix(x, None, None)
    wide = distances.to(score.dtype)
    k, slope = kernel_and_slope(wide, lengthscale / unit, kernel)
    attraction = k @ score
    repulsion = pair_gradient(x, None, None, distances.detach(), (slope / 4).to(x.dtype))
    trace = stein_trace(wide, k, slope, d, kernel).sum()
    total = ((attraction + 2 * repulsion) * score).sum() + trace
    return (attraction + repulsion) / (n * unit), total.sqrt() / (n * unit)


@define(fake=lambda x, *_: x.new_empty(x.shape), **derivative_of(lambda *a: _formulas(*a)[0]))
def _svgd_direction(x: Tensor, score: Tensor, lengthscale: Tensor | None, kernel: str) -> Tensor:
    arguments = _primitive_arguments(x, score, lengthscale, kernel)
    out = torch.empty_like(arguments[0])
    pairwise.direction(*arguments, out)
    return out


@define(fake=lambda x, *_: x.new_empty(()), **derivative_of(lambda *a: _formulas(*a)[1]))
def _kernel_stein_discrepancy(
    x: Tensor, score: Tensor, lengthscale: Tensor | None, kernel: str
) -> Tensor:
    total = pairwise.stein_sum(*_primitive_arguments(x, score, lengthscale, kernel))
    if total.is_cpu:  # Each step below takes a few microseconds.
        return total.fill_(math.sqrt(max(total.item(), 0)) / x.shape[0]).to(x.dtype)
    return total.clamp_min_(0).sqrt_().div_(x.shape[0]).to(x.dtype)


def svgd_direction(
    x: Tensor,
    score: Tensor,
    *,
    lengthscale: Lengthscale = "median",
    kernel: str = "rbf",
    out: Tensor | None = None,
) -> Tensor:
    """The direction in which SVGD moves each particle (Liu & Wang 2016), (n, d).

        direction[i] = sum_j (k(x[j], x[i]) score[j] + grad_x[j] k(x[j], x[i])) / n

    x is (n, d), and `score` is the gradient of log p at each row. With D the squared distance, the
    kernel "rbf" is exp(-D / (2 l^2)) and "imq" is (1 + D / l^2)^(-1/2). `out` receives the result
    and must not overlap an input.

    >>> x = torch.tensor([[0.0], [1.0]])
    >>> svgd_direction(x, torch.zeros_like(x), lengthscale=1.0)
    tensor([[-0.3033],
            [ 0.3033]])
    """
    operands = _operands(x, score, lengthscale, kernel)
    if out is None:
        return in_dtype_of(_svgd_direction(*operands), x, score)
    check_like_particles("out", out, x)
    if is_real(x, score, out):
        check_apart("out", out, "x", x)
        check_apart("out", out, "score", score)
    if is_plain(*operands, out) and out.is_contiguous() and out.dtype == operands[0].dtype:
        pairwise.direction(*_primitive_arguments(*operands), out)
        torch.autograd.graph.increment_version(out)
        return out
    return out.copy_(_svgd_direction(*operands))


def kernel_stein_discrepancy(
    x: Tensor, score: Tensor, *, lengthscale: Lengthscale = "median", kernel: str = "imq"
) -> Tensor:
    """How far the particles are from p: the root of the V-statistic sum_ij u[i, j] / n^2, 0-d.

        u = k score[i].score[j] + score[i].grad_j k + score[j].grad_i k + trace(grad_i grad_j k)

    The arguments are those of `svgd_direction`. The default kernel is the one that detects
    non-convergence in many dimensions (Gorham & Mackey 2017).

    >>> x = torch.tensor([[3.0, 0.0]])
    >>> kernel_stein_discrepancy(x, -x, lengthscale=1.0)  # the root of |score|^2 + d / l^2
    tensor(3.3166)
    """
    operands = _operands(x, score, lengthscale, kernel)
    return in_dtype_of(_kernel_stein_discrepancy(*operands), x, score)
