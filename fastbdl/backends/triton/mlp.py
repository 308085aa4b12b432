"""The fused MLP primitives in Triton. `reference/mlp.py` defines them.

The layers are kernels. The losses touch only the few outputs, so they are torch ops.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fastbdl.backends.chain import Chain
from fastbdl.backends.triton.network import Sweep, plan


def _differentiate(
    weights: Tensor,
    x: Tensor,
    chain: Chain,
    log_softmax: bool,
    slope: Callable[[Tensor, slice, slice], Tensor],
) -> Tensor:
    """The gradient in the weights, from slope(outputs, particles, rows), that in the outputs."""
    layout, grad = plan(chain, x.device), torch.empty_like(weights)
    for particles, rows in layout.blocks(len(weights), len(x)):
        sweep = Sweep(layout, weights[particles], x[rows], training=True)
        outputs = sweep.outputs.log_softmax(2) if log_softmax else sweep.outputs
        upstream = slope(outputs, particles, rows)
        if log_softmax:
            upstream = upstream.addcmul(outputs.exp(), upstream.sum(-1, keepdim=True), value=-1)
        sweep.backward(upstream)
        sweep.write_gradient(grad[particles], add=rows.start > 0)
        del sweep, outputs  # or two blocks' buffers would be held at once
    return grad


@torch.no_grad()
def mlp_forward(weights: Tensor, x: Tensor, chain: Chain) -> Tensor:
    layout, out = plan(chain, x.device), x.new_empty(len(weights), len(x), chain.outputs)
    for particles, rows in layout.blocks(len(weights), len(x)):
        out[particles, rows] = Sweep(layout, weights[particles], x[rows]).outputs
    return out.log_softmax(2) if chain.log_softmax else out


@torch.no_grad()
def mlp_backward(weights: Tensor, x: Tensor, chain: Chain, grad_output: Tensor) -> Tensor:
    return _differentiate(
        weights,
        x,
        chain,
        chain.log_softmax,
        lambda _, particles, rows: grad_output[particles, rows],
    )


@torch.no_grad()
def mlp_squared_error(
    weights: Tensor, x: Tensor, chain: Chain, target: Tensor
) -> tuple[Tensor, Tensor]:
    losses, share = weights.new_zeros(len(weights)), 1 / target.numel()

    def slope(outputs: Tensor, particles: slice, rows: slice) -> Tensor:
        error = outputs - target[rows]
        losses[particles].add_(error.square().sum((1, 2)), alpha=share)
        return error.mul_(2 * share)

    return losses, _differentiate(weights, x, chain, chain.log_softmax, slope)


@torch.no_grad()
def mlp_cross_entropy(
    weights: Tensor, x: Tensor, chain: Chain, labels: Tensor
) -> tuple[Tensor, Tensor]:
    losses, share = weights.new_zeros(len(weights)), 1 / len(labels)

    def slope(outputs: Tensor, particles: slice, rows: slice) -> Tensor:
        index = labels[rows, None]
        own = outputs.gather(2, index.expand(len(outputs), -1, -1))
        losses[particles].sub_(own.sum((1, 2)), alpha=share)
        return outputs.new_zeros(outputs.shape[1:]).scatter_(1, index, -share)

    return losses, _differentiate(weights, x, chain, True, slope)
