"""Each particle's loss on one batch and its gradient, by the route that the model takes."""

import copy
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbdl.backends import mlp
from fastbdl.backends.graphs import replayed
from fastbdl.models import fused, losses
from fastbdl.models.copying import closure_values
from fastbdl.models.data import move
from fastbdl.models.flat import FlatModel
from fastbdl.models.layout import Inputs
from fastbdl.models.losses import Loss, LossFn
from fastbdl.models.routes import Plan
from fastbdl.models.seeds import seeded
from fastbdl.models.tracing import tensors_in
from fastbdl.ops.checks import working

# The outputs that the fused route holds at a time for a loss without a kernel.
_OUTPUT_VALUES = 2**22
_MOST_LOSSES = 16


class Task(NamedTuple):
    """A model, a route and a loss that fit batches of one shape."""

    model: FlatModel
    plan: Plan
    loss: Loss

    def __call__(self, flat: Tensor, inputs: Inputs, y: Any) -> tuple[Tensor, Tensor]:
        """Losses (n,) and gradients shaped as `flat`, which may have columns past the model's d."""
        _, plan, loss = self
        loss.check(y)
        if self.has_kernel:
            return self.on_kernel(flat, inputs[0][0], y)
        y = loss.clean(y)
        with torch.inference_mode(False), torch.enable_grad():
            if plan.chain is None:
                return self._unfused(flat.detach(), inputs, y)
            return _fused(flat.detach(), plan, loss, inputs, y)

    @property
    def has_kernel(self) -> bool:
        """Whether one primitive gives the loss and its gradient, for the last target checked."""
        chain, kernel = self.plan.chain, self.loss.kernel
        if chain is None or kernel is None:
            return False
        if kernel == losses.SQUARED_ERROR:
            return True
        is_cross_entropy = kernel == losses.CROSS_ENTROPY or chain.log_softmax
        return is_cross_entropy and self.plan.output.shape[1:] == (chain.outputs,)

    def on_kernel(self, flat: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """As a call, with the target unchecked. On a GPU, a label that is no class gives NaN."""
        chain, y = self.plan.chain, self.loss.clean(y)
        assert chain is not None
        weights, rows = fused.operands(flat, x, chain)
        if self.loss.kernel == losses.SQUARED_ERROR:
            shape = (rows.shape[0], chain.outputs)
            target = working(y if y.shape == shape else y.reshape(shape)).contiguous()
            values, grad = replayed(mlp.mlp_squared_error, weights, rows, chain, target)
        else:
            values, grad = replayed(mlp.mlp_cross_entropy, weights, rows, chain, y.contiguous())
        if grad.dtype != flat.dtype:
            return values.to(flat.dtype), grad.to(flat.dtype)
        return values, grad

    def _unfused(self, flat: Tensor, inputs: Inputs, y: Any) -> tuple[Tensor, Tensor]:
        model, layout, plan, loss = self.model, self.model.layout, self.plan, self.loss
        values, grad = [], torch.empty_like(flat)
        grad[:, layout.size :] = 0

        def cut(matrix: Tensor) -> Iterator[tuple[Tensor, ...]]:
            """For each particle or chunk, a view of each of its weights."""
            views = layout.split(matrix)
            return zip(
                *(v.unbind() if plan.chunk == 1 else v.split(plan.chunk) for v in views),
                strict=True,
            )

        for k, (weights, slots) in enumerate(zip(cut(flat), cut(grad), strict=True)):
            leaves = [weight.data.requires_grad_() for weight in weights]
            if plan.chunk == 1:
                total = value = loss.one(model.run_one(plan, k, leaves, inputs), y)
            else:
                value = loss.each(model.run_chunk(plan, k * plan.chunk, leaves, inputs), y)
                total = value.sum()
            values.append(value.detach())
            parts = torch.autograd.grad(total, leaves, materialize_grads=True)
            torch._foreach_copy_(slots, [p.to_dense() if p.is_sparse else p for p in parts])
        return torch.hstack(values).to(flat.dtype), grad


class Gradients:
    """Prepares `loss_and_grad` for one model, and remembers what it learnt about each loss."""

    def __init__(self, model: FlatModel) -> None:
        self._model = model
        self._losses: dict[Any, tuple[Loss, Plan]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_losses": {}}

    def prepare(self, flat: Tensor, loss_fn: LossFn, x: Any, y: Any) -> tuple[Task, Inputs, Any]:
        """The task for arguments like these, and the inputs and the target to call it with."""
        inputs, y = self._model.bind(flat, (x,), {}), move(y, flat)
        plan = self._model.plan_bound(flat, inputs)
        return Task(self._model, plan, self._fit_loss(flat, loss_fn, plan, inputs, y)), inputs, y

    def _fit_loss(self, flat: Tensor, loss_fn: LossFn, plan: Plan, inputs: Inputs, y: Any) -> Loss:
        if loss := losses.stock_loss(loss_fn, plan.output, y):
            return loss
        key = (_identity(loss_fn), id(plan), *((t.shape, t.dtype) for t in tensors_in(y)))
        if key not in self._losses:
            if len(self._losses) >= _MOST_LOSSES:
                del self._losses[next(iter(self._losses))]
            with torch.inference_mode(False), torch.enable_grad():
                with seeded(0, flat.device), torch.no_grad():
                    args, kwargs = losses.copies(inputs)
                    output = self._model.module(flat[0])(*args, **kwargs)
                # Holding the function and the plan keeps their ids from being reused.
                self._losses[key] = losses.custom_loss(loss_fn, output, y), plan
        loss = self._losses[key][0]
        if loss.loss_fn is not loss_fn:
            loss = copy.copy(loss)
            loss.loss_fn = loss_fn
        return loss


def _identity(loss_fn: LossFn) -> Any:
    """Equal for functions that treat shapes alike, as a lambda that is written in a loop does."""
    if not isinstance(loss_fn, FunctionType):
        return id(loss_fn)
    held = [*(value for _, value in closure_values(loss_fn)), *(loss_fn.__defaults__ or ())]
    return loss_fn.__code__, *(type(v) if isinstance(v, float | Tensor) else id(v) for v in held)


def _fused(flat: Tensor, plan: Plan, loss: Loss, inputs: Inputs, y: Any) -> tuple[Tensor, Tensor]:
    """The fused forward and backward passes, with autograd through the loss between them."""
    assert plan.chain is not None
    x, values, grads = inputs[0][0].detach(), [], []
    for part in flat.split(max(1, _OUTPUT_VALUES // plan.output.numel())):
        leaf = part.detach().requires_grad_()
        value = loss.each(fused.forward(leaf, x, plan.chain, plan.output.shape), y)
        values.append(value.detach())
        grads += torch.autograd.grad(value.sum(), leaf)
    return torch.cat(values), grads[0] if len(grads) == 1 else torch.cat(grads)
