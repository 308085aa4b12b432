"""The fused MLP primitives in Triton. `reference/mlp.py` defines them."""

import torch
from torch import Tensor

from fastbdl.backends.chain import Chain
from fastbdl.backends.triton.network import Head, Sweep, plan


def _part(target: Tensor, particles: slice, rows: slice) -> Tensor:
    return target[particles, rows] if target.ndim == 3 else target[rows]


def _differentiate(weights: Tensor, x: Tensor, chain: Chain, head: Head) -> tuple[Tensor, Tensor]:
    """The head's losses, if it has any, and the gradient in the weights."""
    layout, grad = plan(chain, x.device), torch.empty_like(weights)
    blocks = layout.blocks(weights, x.shape[0], True)
    if len(blocks) == 1:  # Slicing would take as long as a small network does.
        sweep = Sweep(layout, weights, x, head, training=True)
        sweep.write_gradient(grad)
        return grad.new_empty(0) if sweep.losses is None else sweep.losses.sum(1), grad
    assert head.target is not None
    losses = weights.new_zeros(len(weights))
    for particles, rows in blocks:
        part = head._replace(target=_part(head.target, particles, rows))
        sweep = Sweep(layout, weights[particles], x[rows], part, training=True)
        sweep.write_gradient(grad[particles], add=rows.start > 0)
        if sweep.losses is not None:
            losses[particles].add_(sweep.losses.sum(1))
        del sweep  # or two blocks' buffers would be held at once
    return losses, grad


def mlp_forward(weights: Tensor, x: Tensor, chain: Chain) -> Tensor:
    layout, out = plan(chain, x.device), x.new_empty((weights.shape[0], x.shape[0], chain.outputs))
    for particles, rows in layout.blocks(weights, x.shape[0], False):
        head = Head("outputs", out[particles, rows], chain.log_softmax)
        Sweep(layout, weights[particles], x[rows], head)
    return out


def mlp_backward(weights: Tensor, x: Tensor, chain: Chain, grad_output: Tensor) -> Tensor:
    return _differentiate(weights, x, chain, Head("given", grad_output, chain.log_softmax))[1]


def mlp_squared_error(
    weights: Tensor, x: Tensor, chain: Chain, target: Tensor
) -> tuple[Tensor, Tensor]:
    head = Head("squared error", target, chain.log_softmax, 1 / target.numel())
    return _differentiate(weights, x, chain, head)


def mlp_cross_entropy(
    weights: Tensor, x: Tensor, chain: Chain, labels: Tensor
) -> tuple[Tensor, Tensor]:
    return _differentiate(
        weights, x, chain, Head("cross-entropy", labels, True, 1 / labels.numel())
    )
