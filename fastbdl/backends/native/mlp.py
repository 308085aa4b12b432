"""The fused MLP primitives on the CPU: `csrc/mlp.cpp`."""

import torch
from torch import Tensor

from fastbdl.backends import native
from fastbdl.backends.chain import Chain
from fastbdl.backends.native.folding import find_folding


def mlp_forward(weights: Tensor, x: Tensor, chain: Chain) -> Tensor:
    if folding := find_folding(chain, x.shape[0]):
        return mlp_forward(folding.weights(weights), x, folding.folded)
    output = weights.new_empty(weights.shape[0], x.shape[0], chain.outputs)
    native.run("mlp_forward", weights, x, chain.table, chain.log_softmax, output)
    return output


def _gradient(kernel: str, weights: Tensor, x: Tensor, chain: Chain, *others: object) -> Tensor:
    if folding := find_folding(chain, x.shape[0]):
        folded = _gradient(kernel, folding.weights(weights), x, folding.folded, *others)
        return folding.gradient(weights, folded)
    grad = torch.empty_like(weights)
    native.run(kernel, weights, x, chain.table, *others, grad)
    return grad


def mlp_backward(weights: Tensor, x: Tensor, chain: Chain, grad_output: Tensor) -> Tensor:
    return _gradient("mlp_backward", weights, x, chain, chain.log_softmax, grad_output)


def mlp_squared_error(
    weights: Tensor, x: Tensor, chain: Chain, target: Tensor
) -> tuple[Tensor, Tensor]:
    losses = weights.new_empty(weights.shape[0])
    grad = _gradient("mlp_squared_error", weights, x, chain, chain.log_softmax, target, losses)
    return losses, grad


def mlp_cross_entropy(
    weights: Tensor, x: Tensor, chain: Chain, labels: Tensor
) -> tuple[Tensor, Tensor]:
    losses = weights.new_empty(weights.shape[0])
    return losses, _gradient("mlp_cross_entropy", weights, x, chain, labels, losses)
