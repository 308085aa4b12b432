"""The fused MLP primitives on the CPU: `csrc/mlp.cpp`."""

import torch
from torch import Tensor

from fastbdl.backends import native
from fastbdl.backends.chain import Chain


def mlp_forward(weights: Tensor, x: Tensor, chain: Chain) -> Tensor:
    output = weights.new_empty(weights.shape[0], x.shape[0], chain.outputs)
    native.run("mlp_forward", weights, x, chain.table, chain.log_softmax, output)
    return output


def mlp_backward(weights: Tensor, x: Tensor, chain: Chain, grad_output: Tensor) -> Tensor:
    grad = torch.empty_like(weights)
    native.run("mlp_backward", weights, x, chain.table, chain.log_softmax, grad_output, grad)
    return grad


def mlp_squared_error(
    weights: Tensor, x: Tensor, chain: Chain, target: Tensor
) -> tuple[Tensor, Tensor]:
    losses, grad = weights.new_empty(weights.shape[0]), torch.empty_like(weights)
    native.run(
        "mlp_squared_error", weights, x, chain.table, chain.log_softmax, target, losses, grad
    )
    return losses, grad


def mlp_cross_entropy(
    weights: Tensor, x: Tensor, chain: Chain, labels: Tensor
) -> tuple[Tensor, Tensor]:
    losses, grad = weights.new_empty(weights.shape[0]), torch.empty_like(weights)
    native.run("mlp_cross_entropy", weights, x, chain.table, labels, losses, grad)
    return losses, grad
