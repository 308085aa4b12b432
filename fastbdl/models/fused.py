"""The fused route: a chain on the backend's kernels, with autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastbdl.backends import mlp
from fastbdl.backends.chain import Chain
from fastbdl.backends.reference.mlp import evaluate
from fastbdl.ops.checks import working


def under_transform() -> bool:
    """Whether torch.func or forward-mode differentiation is at work, which kernels would elude."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def operands(flat: Tensor, x: Tensor, chain: Chain) -> tuple[Tensor, Tensor]:
    """The weights and the rows as the primitives take them."""
    rows = x if x.ndim == 2 and x.shape[1] == chain.inputs else x.reshape(-1, chain.inputs)
    weights = working(flat).contiguous()
    return weights, (rows if rows.dtype is weights.dtype else rows.to(weights.dtype)).contiguous()


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, x: Tensor, chain: Chain) -> Tensor:
        ctx.save_for_backward(weights, x)
        ctx.chain = chain
        return mlp.mlp_forward(weights, x, chain)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        weights, x = ctx.saved_tensors
        # The kernel's gradient cannot itself be differentiated or batched.
        if torch.is_grad_enabled() or torch._C._functorch.is_legacy_batchedtensor(grad_output):
            create_graph = torch.is_grad_enabled()
            with torch.enable_grad():
                output = evaluate(weights, x, ctx.chain)
            (grad,) = torch.autograd.grad(output, weights, grad_output, create_graph=create_graph)
            return grad, None, None
        return mlp.mlp_backward(weights, x, ctx.chain, grad_output.contiguous()), None, None


def forward(flat: Tensor, x: Tensor, chain: Chain, shape: torch.Size) -> Tensor:
    """The chain's output for each row of `flat`, as (n, *shape); differentiable."""
    weights, rows = operands(flat, x, chain)
    records = torch.is_grad_enabled()
    if under_transform() or (records and rows.requires_grad):
        output = evaluate(weights, rows, chain)
    elif records and weights.requires_grad:
        output = _Forward.apply(weights, rows, chain)
    else:
        output = mlp.mlp_forward(weights, rows, chain)
    return output.reshape(len(flat), *shape).to(flat.dtype)
