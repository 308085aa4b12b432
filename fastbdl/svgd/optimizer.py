"""SVGD as a PyTorch optimizer, for a training loop of one's own."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastbdl.distributed.ranks import Group, Ranks
from fastbdl.distributed.shards import Shards
from fastbdl.ops.checks import working
from fastbdl.ops.particles import Lengthscale
from fastbdl.svgd.faults import check_finite, check_spread
from fastbdl.svgd.sharding import ShardedKernel, check_divisible, check_own_rows, kernel_for


def check_optimizer(optimizer: Any) -> None:
    """Require an optimizer that follows the gradient it is given, and nothing else."""
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, torch.optim.LBFGS | SVGD):
        raise TypeError(
            "optimizer must be a first-order torch optimizer such as Adam, "
            f"got {type(optimizer).__name__}"
        )
    for group in optimizer.param_groups:
        for option in ("weight_decay", "lambd"):
            if group.get(option):
                raise ValueError(
                    f"optimizer must have {option}=0, got {group[option]}: weight decay outside "
                    "the kernel changes the distribution that SVGD targets. Use a prior instead"
                )
        if group.get("maximize"):
            raise ValueError("optimizer must minimise, got maximize=True")


def plain_options(group: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in group.items() if isinstance(value, int | float | str | tuple)
    }


def _width(tensor: Tensor) -> int:
    return math.prod(tensor.shape[1:])


def _join(tensors: list[Tensor]) -> Tensor:
    columns = [working(tensor).reshape(len(tensor), _width(tensor)) for tensor in tensors]
    return columns[0].contiguous() if len(columns) == 1 else torch.cat(columns, 1)


class SVGD(Optimizer):
    """Makes another optimizer follow the SVGD direction (Liu & Wang 2016).

    Every tensor of `optimizer` is (n, ...), one particle a row, and its `.grad` holds the gradient
    of -log p: sum over the particles, do not average. One kernel spans all the tensors, joined.
    `step` leaves `.grad` as it was. A learning-rate scheduler can take either optimizer.

    With a process `group`, the tensors hold this rank's particles, of which it may have none, and
    the kernel spans those of all ranks. Every rank must call `step`.

    >>> x = torch.linspace(-1, 1, 50)[:, None].requires_grad_()
    >>> opt = SVGD(torch.optim.Adam([x], lr=0.1))
    >>> for _ in range(300):
    ...     opt.zero_grad()
    ...     ((x - 3) ** 2 / 2).sum().backward()
    ...     opt.step()
    >>> round(x.mean().item(), 1), round(x.std().item(), 1)
    (3.0, 1.0)
    """

    def __init__(
        self,
        optimizer: Optimizer,
        lengthscale: Lengthscale = "median",
        kernel: str | None = "rbf",
        *,
        group: Group = None,
    ) -> None:
        self._ranks = Ranks(group)
        with self._ranks.together():
            check_optimizer(optimizer)
            super().__init__(optimizer.param_groups, optimizer.defaults)
            shards = Shards.even(self._ranks, 0)  # Each step counts the particles.
            check_divisible(optimizer, shards)
            self.optimizer, self.steps = optimizer, 0
            self.kernel = kernel_for(kernel, lengthscale, shards)
            self._share()
            self._particles()

    def _share(self) -> None:
        # Loading a state replaces these, so they are shared again after each load.
        self.param_groups, self.state = self.optimizer.param_groups, self.optimizer.state

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("optimizer", "kernel", "steps", "_ranks")}
        return super().__getstate__() | own

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict() | {"svgd_steps": self.steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)
        self.steps = state_dict.get("svgd_steps", 0)
        self._share()

    def _particles(self) -> list[Tensor]:
        tensors = [
            tensor
            for group in self.param_groups
            for tensor in group["params"]
            if (tensor.requires_grad or tensor.grad is not None)
            and not torch.nn.parameter.is_lazy(tensor)
        ]
        if len({(t.shape[:1], t.device) for t in tensors}) > 1 or not all(t.ndim for t in tensors):
            raise ValueError(
                "optimizer's tensors must all be (n, ...), one particle a row, on one device, got "
                f"{[tuple(t.shape) for t in tensors]}. For a module, use fastbdl.Particles"
            )
        return tensors

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Move the particles. If one of them or its gradient is not finite, raise and move none."""
        if self._ranks.group is None:
            return self._step(closure)
        with self._ranks.together():
            return self._step(closure)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._share()
        check_optimizer(self.optimizer)
        tensors = self._particles()
        counts: tuple[int, ...] = (tensors[0].shape[0] if tensors else 0,)
        has_grad = any(tensor.grad is not None for tensor in tensors)
        if isinstance(self.kernel, ShardedKernel):
            self._agree(tensors)
            lengths, grads = zip(*self._ranks.gather_numbers(*counts, has_grad), strict=True)
            counts, has_grad = tuple(map(int, lengths)), any(grads)
            self.kernel.shards = Shards(self._ranks, counts)
        if has_grad:
            self._move(tensors, Shards(self._ranks, counts))
        return loss

    def _agree(self, tensors: list[Tensor]) -> None:
        self._ranks.agree(
            kernel=self.kernel.name,
            lengthscale=self.kernel.lengthscale,
            optimizer=(type(self.optimizer).__name__, *map(plain_options, self.param_groups)),
            **{
                "the number of steps taken": self.steps,
                "a particle's tensors": [(*t.shape[1:], t.dtype, t.device.type) for t in tensors],
            },
        )

    def _move(self, tensors: list[Tensor], shards: Shards) -> None:
        if not shards.total:
            raise ValueError("optimizer's tensors must have a row at least, got none")
        grads = [tensor.grad for tensor in tensors]
        try:
            with torch.no_grad():
                parts = self._direction(tensors, shards).split(list(map(_width, tensors)), 1)
                for tensor, part in zip(tensors, parts, strict=True):
                    # Fused optimizers read a gradient in the memory order of its tensor.
                    like = part.view(tensor.shape)
                    tensor.grad = torch.neg(like.to(tensor.dtype), out=torch.empty_like(tensor))
            self.optimizer.step()
        finally:
            for tensor, grad in zip(tensors, grads, strict=True):
                tensor.grad = grad
        self.steps += 1

    def _direction(self, tensors: list[Tensor], shards: Shards) -> Tensor:
        x = _join([tensor.detach() for tensor in tensors])
        grads = [torch.zeros_like(t) if t.grad is None else t.grad.to_dense() for t in tensors]
        score = -_join(grads)
        check_finite(self.steps, shards, position=x, gradient=score)
        if self.steps == 0 and self.kernel.name is not None:
            check_spread("optimizer's tensors", x, shards)
            check_own_rows("optimizer's tensors", x, shards)
        direction = self.kernel.direction(x, score)
        if self.steps == 0:
            self.kernel.summary(x)
        return direction
