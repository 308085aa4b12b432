"""The ops that return a matrix over all pairs: squared distances and the RBF kernel."""

from typing import Any

from torch import Tensor

from fastbdl.backends import pairwise
from fastbdl.backends.reference.pairwise import wide_dtype
from fastbdl.ops.checks import check_alike, check_floats, in_dtype_of, working
from fastbdl.ops.library import define, derivative_of
from fastbdl.ops.memory import free_memory
from fastbdl.ops.particles import (
    Lengthscale,
    as_lengthscale,
    check_particles,
    checked,
    median_rule,
    stored_distances,
)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _empty_matrix(x: Tensor, y: Tensor | None, lengthscale: Tensor | None = None) -> Tensor:
    return x.new_empty(x.shape[0], (x if y is None else y).shape[0])


def check_fits(x: Tensor, y: Tensor | None, copies: int = 1) -> None:
    """Refuse at once if this many (n, m) matrices exceed the free memory."""
    n, m = x.shape[0], (x if y is None else y).shape[0]
    needed = copies * n * m * x.element_size()
    if needed < 2**28:
        return
    free = free_memory(x.device)
    if needed > free:
        raise ValueError(
            f"x needs {needed / 1e9:,.1f} GB for its {n:,} x {m:,} pairs, but {free / 1e9:,.1f} GB "
            "are free. On particles that need no gradient, svgd_direction, median_lengthscale and "
            "kernel_stein_discrepancy store no such matrix"
        )


def _gradient_formula(
    x: Tensor, y: Tensor | None, lengthscale: Tensor | None, matrix: Tensor, grad: Tensor
) -> Tensor:
    wide = wide_dtype(x)
    weights = (grad + grad.T if y is None else grad).to(wide)
    weights = 2 * weights if lengthscale is None else -weights * matrix / lengthscale.to(wide) ** 2
    other = x if y is None else y
    centre = other.detach().to(wide).mean(0)
    return weights.sum(1, keepdim=True) * (x - centre) - weights @ (other - centre)


@define(fake=lambda x, *_: x.new_empty(x.shape), **derivative_of(_gradient_formula))
def pair_gradient(
    x: Tensor, y: Tensor | None, lengthscale: Tensor | None, matrix: Tensor, grad: Tensor
) -> Tensor:
    """The gradient in x of sum(grad * matrix), for matrix = pair_matrix(x, y, lengthscale)."""
    if matrix.numel() == 0:
        return x.new_zeros(x.shape)
    return pairwise.pair_gradient(x.contiguous(), _contiguous(y), lengthscale, matrix, grad)


def _save_matrix(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs, output)


def _save_median_kernel(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    matrix, lengthscale = output
    ctx.mark_non_differentiable(lengthscale)
    ctx.save_for_backward(*inputs, lengthscale, matrix)


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    x, y, lengthscale, matrix = ctx.saved_tensors
    needed = ctx.needs_input_grad
    gradients: list[Tensor | None] = [None] * len(needed)
    if needed[0]:
        gradients[0] = pair_gradient(x, y, lengthscale, matrix, grad)
    if needed[1]:
        gradients[1] = pair_gradient(y, x, lengthscale, matrix.T, grad.T)
    if any(needed[2:]):
        gradients[2] = (
            pair_matrix(x, y, None) / lengthscale**2 * matrix * grad
        ).sum() / lengthscale
    return tuple(gradients)


@define(fake=_empty_matrix, setup_context=_save_matrix, backward=_backward)
def pair_matrix(x: Tensor, y: Tensor | None, lengthscale: Tensor | None) -> Tensor:
    """Squared distances or, given a lengthscale, the RBF kernel."""
    check_fits(x, y)
    if x.numel() == 0 or (y is not None and y.numel() == 0):
        return _empty_matrix(x, y)
    lengthscale = None if lengthscale is None else checked(lengthscale)
    return pairwise.pair_matrix(x.contiguous(), _contiguous(y), lengthscale)


@define(
    fake=lambda x, y: (_empty_matrix(x, y), x.new_empty(())),
    setup_context=_save_median_kernel,
    backward=_backward,
)
def _median_rbf_kernel(x: Tensor, y: Tensor | None) -> tuple[Tensor, Tensor]:
    check_fits(x, y)
    x = x.contiguous()
    distances = stored_distances(x)
    lengthscale = median_rule(x, distances)
    if distances is None or y is not None:
        return pair_matrix(x, y, lengthscale), lengthscale
    return distances.div_(-2 * lengthscale.square()).exp_(), lengthscale


def _operands(x: Any, y: Any) -> tuple[Tensor, Tensor | None]:
    check_floats("x", x, "n", "d")
    if x.shape[1] == 0:
        raise ValueError(f"x must have a column at least, got shape {tuple(x.shape)}")
    if y is None or y is x:
        return working(x), None
    check_floats("y", y, "m", "d")
    if y.shape[1] != x.shape[1]:
        raise ValueError(f"y must have x's {x.shape[1]} columns, got shape {tuple(y.shape)}")
    check_alike("y", y, "x", x)
    return working(x), working(y)


def _kernel_and_lengthscale(x: Tensor, y: Tensor | None, lengthscale: Any) -> tuple[Tensor, Tensor]:
    given = as_lengthscale(lengthscale, x)
    if given is not None:
        return pair_matrix(x, y, given), given
    check_particles(x)
    return _median_rbf_kernel(x, y)


def squared_distances(x: Tensor, y: Tensor | None = None) -> Tensor:
    """D[i, j] = |x[i] - y[j]|^2 for x (n, d) and y (m, d), which defaults to x. Differentiable.

    Each entry is within 1e-4 of its own value, however far the rows are from the origin.

    >>> import torch
    >>> squared_distances(torch.tensor([[700001.0], [700090.0]]))
    tensor([[   0., 7921.],
            [7921.,    0.]])
    """
    return in_dtype_of(pair_matrix(*_operands(x, y), None), x, y)


def rbf_kernel(
    x: Tensor, y: Tensor | None = None, *, lengthscale: Lengthscale = "median"
) -> Tensor:
    """K[i, j] = exp(-|x[i] - y[j]|^2 / (2 l^2)) for x (n, d) and y (m, d), which defaults to x.

    Differentiable in x, y and a tensor lengthscale. "median" is `median_lengthscale(x)`.

    >>> import torch
    >>> rbf_kernel(torch.tensor([[0.0], [1.0]]))
    tensor([[1.0000, 0.5000],
            [0.5000, 1.0000]])
    """
    return in_dtype_of(_kernel_and_lengthscale(*_operands(x, y), lengthscale)[0], x, y)


def rbf_kernel_and_grad(x: Tensor, *, lengthscale: Lengthscale = "median") -> tuple[Tensor, Tensor]:
    """The kernel K (n, n) and the repulsion R[i] = sum_j K[i, j] (x[i] - x[j]) / l^2, (n, d).

    >>> import torch
    >>> K, R = rbf_kernel_and_grad(torch.tensor([[0.0], [1.0]]), lengthscale=1.0)
    >>> R
    tensor([[-0.6065],
            [ 0.6065]])
    """
    particles, _ = _operands(x, None)
    matrix, scale = _kernel_and_lengthscale(particles, None, lengthscale)
    # Each pair is in K twice, so R is the gradient of -sum(K) / 2.
    halves = matrix.new_full((), -0.5).expand_as(matrix)
    repulsion = pair_gradient(particles, None, scale, matrix, halves)
    return in_dtype_of(matrix, x), in_dtype_of(repulsion, x)
