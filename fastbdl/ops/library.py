"""Registers a function as a `torch.library` op that every PyTorch transform can see through."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

P = ParamSpec("P")
R = TypeVar("R")

_LIBRARY = torch.library.Library("fastbdl", "DEF")


def _loop_over_batch(op: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    def rule(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
        def call(function: Callable[..., Tensor], pick: Callable[[Tensor, int], Tensor]) -> Tensor:
            pairs = zip(args, in_dims, strict=True)
            return function(*(arg if dim is None else pick(arg, dim) for arg, dim in pairs))

        if info.batch_size == 0:
            return call(fake, torch.sum).unsqueeze(0)[:0], 0
        results = [call(op, lambda t, dim, i=i: t.select(dim, i)) for i in range(info.batch_size)]  # type: ignore[misc]
        return torch.stack(results), 0

    return rule


def define(
    *,
    fake: Callable[..., Any],
    setup_context: Callable[[Any, tuple[Any, ...], Any], None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register the decorated function as `torch.ops.fastbdl.<its name>`, and return its caller.

    The function takes positional arguments only, changes none of them and returns one new tensor.
    `setup_context` and `backward` are those of `torch.autograd.Function`. An op that is given
    neither must be called on detached tensors.
    """

    def register(compute: Callable[P, R]) -> Callable[P, R]:
        name = compute.__name__.lstrip("_")
        _LIBRARY.define(name + torch.library.infer_schema(compute, mutates_args=()))
        _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
        op = getattr(torch.ops.fastbdl, name).default
        torch.library.register_fake(op, fake, lib=_LIBRARY)
        torch.library.register_vmap(op, _loop_over_batch(op, fake), lib=_LIBRARY)
        if backward is None:
            return op
        torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_LIBRARY)

        # torch.func cannot use what register_autograd installs, and forward-mode differentiation
        # would silently skip it. A Function serves the first and makes the second raise.
        members = {"forward": lambda *args: op(*args), "setup_context": setup_context}
        members["backward"] = backward
        function: Any = type(
            name,
            (torch.autograd.Function,),
            {"generate_vmap_rule": True} | {k: staticmethod(f) for k, f in members.items() if f},
        )

        def call(*args: Any) -> Any:
            if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
                return function.apply(*args)
            return op(*args)

        return call  # type: ignore[return-value]

    return register
