"""Registers a function as a `torch.library` op that every PyTorch transform can see through."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

P = ParamSpec("P")
R = TypeVar("R")

_LIBRARY = torch.library.Library("fastbdl", "DEF")
_APPLIES: list[Callable[..., Any]] = []
_ORDINARY = (Tensor, torch.nn.Parameter)


def _loop_over_batch(op: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    def rule(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Any, Any]:
        size = info.batch_size
        pairs = list(zip(args, in_dims, strict=True))
        if size == 0:  # No entry to run, so the shapes come from the fake.
            results = [fake(*(a if dim is None else a.sum(dim) for a, dim in pairs))]
        else:
            results = [
                op(*(a if dim is None else a.select(dim, i) for a, dim in pairs))
                for i in range(size)
            ]
        if isinstance(results[0], Tensor):
            return torch.stack(results)[:size], 0
        stacks = tuple(torch.stack(parts)[:size] for parts in zip(*results, strict=True))
        return stacks, (0,) * len(stacks)

    return rule


def derivative_of(formula: Callable[..., Tensor]) -> dict[str, Any]:
    """`define`'s `setup_context` and `backward`, from the op's formula in differentiable calls."""

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in inputs))
        ctx.constants = [None if isinstance(arg, Tensor) else arg for arg in inputs]

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        args = [
            c if t is None else t for t, c in zip(ctx.saved_tensors, ctx.constants, strict=True)
        ]
        wanted = {i: args[i] for i, needed in enumerate(ctx.needs_input_grad) if needed}

        def evaluate(varied: dict[int, Tensor]) -> Tensor:
            return formula(*(varied.get(i, arg) for i, arg in enumerate(args))).to(grad.dtype)

        wrapped = any(map(torch._C._functorch.is_functorch_wrapped_tensor, wanted.values()))
        if wrapped or torch._C._are_functorch_transforms_active():
            (grads,) = torch.func.vjp(evaluate, wanted)[1](grad)
        else:  # torch.func refuses to run under saved-tensor hooks, such as checkpointing's.
            again = torch.is_grad_enabled()
            with torch.enable_grad():
                # Aliases, so that a tensor given twice, or made from another, varies on its own.
                varied = {
                    i: t.view_as(t) if t.requires_grad else t.detach().requires_grad_()
                    for i, t in wanted.items()
                }
                values = torch.autograd.grad(
                    evaluate(varied),
                    [*varied.values()],
                    grad,
                    create_graph=again,
                    allow_unused=True,
                )
            grads = dict(zip(varied, values, strict=True))
        return tuple(grads.get(i) for i in range(len(args)))

    return {"setup_context": setup_context, "backward": backward}


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def _is_real(tensor: Tensor) -> bool:
    return (
        type(tensor) in _ORDINARY
        and not (tensor.is_meta or tensor._is_zerotensor())
        and torch._C._has_storage(tensor)
    )


def is_real(*tensors: Tensor) -> bool:
    """Whether these hold memory of their own: not traced, batched or fake."""
    return not _is_traced() and all(map(_is_real, tensors))


def is_plain(*args: Any) -> bool:
    """Whether the tensors among these are real, and nothing records what is done with them."""
    if (
        _is_traced()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    ):
        return False
    for arg in args:
        if isinstance(arg, Tensor) and (
            not _is_real(arg) or (arg.requires_grad and torch.is_grad_enabled()) or arg.is_neg()
        ):
            return False
    return True


def _allow_in_graph() -> None:
    """Have torch.compile call the Functions as they are: under torch.func it cannot trace them."""
    for apply in _APPLIES:
        torch.compiler.allow_in_graph(apply)


# torch.compile runs a function so marked while it traces. Its decorators would import the compiler.
_allow_in_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def define(
    *,
    fake: Callable[..., Any],
    setup_context: Callable[[Any, tuple[Any, ...], Any], None] | None = None,
    backward: Callable[..., Any] | None = None,
    tags: tuple[torch.Tag, ...] = (),
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register the decorated function as `torch.ops.fastbdl.<its name>`, and return its caller.

    The function takes positional arguments only, changes none of them and returns new tensors.
    `setup_context` and `backward` are those of `torch.autograd.Function`. An op that is given
    neither must be called on detached tensors.
    """

    def register(compute: Callable[P, R]) -> Callable[P, R]:
        name = compute.__name__.lstrip("_")
        _LIBRARY.define(name + torch.library.infer_schema(compute, mutates_args=()), tags=tags)
        _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
        op = getattr(torch.ops.fastbdl, name).default
        torch.library.register_fake(op, fake, lib=_LIBRARY)
        torch.library.register_vmap(op, _loop_over_batch(op, fake), lib=_LIBRARY)
        if backward is not None:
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

        def apply(*args: Any) -> Any:
            return function.apply(*args)

        _APPLIES.append(apply)

        def call(*args: Any) -> Any:
            if is_plain(*args):  # The dispatcher would add nothing but several microseconds.
                return compute(*args)  # type: ignore[call-arg]
            if backward is not None and (
                torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
            ):
                if torch.compiler.is_dynamo_compiling():
                    _allow_in_graph()
                return apply(*args)
            return op(*args)

        return call  # type: ignore[return-value]

    return register
