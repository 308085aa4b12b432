"""Copies a module so that the copy shares nothing with it that a call could use or change."""

import copy
from collections.abc import Iterator, Mapping
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def closure_values(function: FunctionType) -> Iterator[tuple[int, Any]]:
    """The position and the value of each variable that a function has captured."""
    for position, cell in enumerate(function.__closure__ or ()):
        if cell != CellType():
            yield position, cell.cell_contents


def _rebind(value: Any, copies: dict[int, Any], path: tuple[int, ...] = ()) -> Any:
    """`value`, but reaching the copied modules and tensors wherever it reached the originals."""
    if isinstance(value, nn.Module | Tensor):
        return copies.get(id(value), value)
    if id(value) in path or len(path) > 4:
        return value
    changed = False

    def inner(part: Any) -> Any:
        nonlocal changed
        rebound = _rebind(part, copies, (*path, id(value)))
        changed |= rebound is not part
        return rebound

    result: Any = value
    if isinstance(value, MethodType):
        result = MethodType(inner(value.__func__), inner(value.__self__))
    elif isinstance(value, partial):
        result = partial(inner(value.func), *inner(value.args), **inner(value.keywords))
    elif type(value) in (tuple, list):
        result = type(value)(map(inner, value))
    elif type(value) is dict:
        result = {key: inner(part) for key, part in value.items()}
    elif isinstance(value, FunctionType):
        scope = value.__globals__
        used = {name: inner(scope[name]) for name in value.__code__.co_names if name in scope}
        scope = scope | used if changed else scope
        cells = list(value.__closure__ or ())
        for position, captured in closure_values(value):
            if (rebound := inner(captured)) is not captured:
                cells[position] = CellType(rebound)
        defaults = inner(value.__defaults__)
        result = FunctionType(value.__code__, scope, value.__name__, defaults, tuple(cells))
        result.__kwdefaults__ = inner(value.__kwdefaults__)
    return result if changed else value


def copy_module(model: nn.Module, replace: Mapping[int, Tensor] | None = None) -> nn.Module:
    """A deep copy, with `replace[id(tensor)]` in the place of a tensor.

    `copy.deepcopy` alone refuses the tensors that weight norm leaves in a module, and shares
    functions: a patched `forward` or a hook would go on using the original's weights.
    """
    copies: dict[int, Any] = dict(replace or {})
    for part in model.modules():
        for buffer in part.buffers(recurse=False):
            if isinstance(buffer, nn.UninitializedBuffer):
                empty = nn.UninitializedBuffer(device=buffer.device, dtype=buffer.dtype)  # type: ignore[call-arg]
                copies.setdefault(id(buffer), empty)
        for value in vars(part).values():
            for leaf in tree_leaves(value) if isinstance(value, list | tuple) else [value]:
                if isinstance(leaf, Tensor) and not leaf.is_leaf:
                    copies.setdefault(id(leaf), leaf.detach().clone())
    clone = copy.deepcopy(model, copies)
    for part in clone.modules():
        for table in (vars(part), *(getattr(part, name) for name in HOOKS)):
            table.update({key: _rebind(f, copies) for key, f in table.items() if callable(f)})
    for parameter in model.parameters():
        if not nn.parameter.is_lazy(parameter) and parameter._backward_hooks:
            twin = copies[id(parameter)]
            if isinstance(twin, nn.Parameter) and not twin._backward_hooks:
                for hook in parameter._backward_hooks.values():
                    twin.register_hook(hook)
    return clone
