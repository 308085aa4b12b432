"""One chain of Linear layers, run with n weight vectors on the same rows.

In every primitive `weights` is (n, d), `x` is (rows, chain.inputs), and n and rows are at least 1.
f_i(x), of shape (rows, chain.outputs), is the chain with `weights[i]`, its log-softmax included.
A gradient is a new (n, d) matrix: zero in the columns that no layer uses, and summed over the
layers that share a block. At 0, ReLU's slope is 0 and LeakyReLU's is its argument, as in torch.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fastbdl.backends.chain import Chain

# The activations that one block of particles and rows may hold.
_BLOCK_VALUES = 2**22


def evaluate(weights: Tensor, x: Tensor, chain: Chain) -> Tensor:
    """f_i(x) for every i, in differentiable torch ops and in one piece. Not a primitive."""
    # Rows run along the last axis, so that a gradient comes out in its weight's layout.
    h = x.T.expand(len(weights), -1, -1)
    for layer in chain.layers:
        weight, bias = layer.split(weights)
        h = layer.activate(weight @ h if bias is None else bias[..., None].baddbmm(weight, h))
    return (h.log_softmax(1) if chain.log_softmax else h).mT


def _blocks(n: int, rows: int, chain: Chain) -> Iterator[tuple[slice, slice]]:
    width = sum(layer.outputs for layer in chain.layers)
    row_step = min(rows, max(1, _BLOCK_VALUES // width))
    step = max(1, _BLOCK_VALUES // (width * row_step))
    for i in range(0, n, step):
        for row in range(0, rows, row_step):
            yield slice(i, i + step), slice(row, row + row_step)


def _differentiate(
    weights: Tensor, x: Tensor, chain: Chain, total: Callable[[Tensor, slice, slice], Tensor]
) -> tuple[Tensor, Tensor]:
    """Sums total(outputs, particles, rows), one value a particle, over blocks; and its gradient."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(x.device.type, enabled=False),
    ):
        values, grad = weights.new_zeros(len(weights)), torch.zeros_like(weights)
        for particles, rows in _blocks(len(weights), len(x), chain):
            block = weights[particles].detach().clone().requires_grad_()
            value = total(evaluate(block, x[rows].clone(), chain), particles, rows)
            values[particles] += value.detach()
            grad[particles] += torch.autograd.grad(value.sum(), block)[0]
    return values, grad


def mlp_forward(weights: Tensor, x: Tensor, chain: Chain) -> Tensor:
    """f_i(x) for every i, as (n, rows, chain.outputs)."""
    output = weights.new_empty(len(weights), len(x), chain.outputs)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        for particles, rows in _blocks(len(weights), len(x), chain):
            output[particles, rows] = evaluate(weights[particles], x[rows], chain)
    return output


def mlp_backward(weights: Tensor, x: Tensor, chain: Chain, grad_output: Tensor) -> Tensor:
    """The gradient of sum(grad_output[i] * f_i(x)) in weights[i]. It repeats the forward pass."""

    def total(output: Tensor, particles: slice, rows: slice) -> Tensor:
        return (output * grad_output[particles, rows].clone()).sum((1, 2))

    return _differentiate(weights, x, chain, total)[1]


def mlp_squared_error(
    weights: Tensor, x: Tensor, chain: Chain, target: Tensor
) -> tuple[Tensor, Tensor]:
    """The mean of (f_i(x) - target)^2 over rows and outputs, (n,), and its gradient.

    `target` is (rows, chain.outputs), in the type of `weights`.
    """

    def total(output: Tensor, _: slice, rows: slice) -> Tensor:
        return (output - target[rows]).square().sum((1, 2)) / target.numel()

    return _differentiate(weights, x, chain, total)


def mlp_cross_entropy(
    weights: Tensor, x: Tensor, chain: Chain, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """The mean of -log_softmax(f_i(x))[row, labels[row]] over rows, (n,), and its gradient.

    `labels` is (rows,) int64, each in [0, chain.outputs). A second log-softmax changes nothing, so
    `chain.log_softmax` makes no difference here.
    """

    def total(output: Tensor, _: slice, rows: slice) -> Tensor:
        index = labels[rows].clone().expand(len(output), -1)[..., None]
        return -output.log_softmax(2).gather(2, index).sum((1, 2)) / len(labels)

    return _differentiate(weights, x, chain, total)
