"""What a module holds besides its parameters and buffers, and whether that differs or changes."""

import pickle
import random
from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Generator, Tensor, nn

from fastbdl.models.copying import HOOKS, closure_values
from fastbdl.models.storage import digest

_SCALARS = (bool, int, float, str, type(None))
# nn.Module's own tables, and what recurrent layers rebuild from their weights.
_INTERNAL = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"} - {"training"}


def attributes(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each plain attribute of a module and its submodules, under its dotted name."""
    for prefix, part in model.named_modules():
        for name, value in vars(part).items():
            # Weight norm, spectral norm and pruning recompute their weight in every call.
            is_derived = f"{name}_g" in part._parameters or f"{name}_orig" in part._parameters
            if name not in _INTERNAL and not is_derived:
                yield f"{prefix}.{name}" if prefix else name, value


def storable_attributes(model: nn.Module) -> dict[str, Any]:
    """The attributes that a `weights_only` file can hold."""
    return {name: value for name, value in attributes(model) if type(value) in (*_SCALARS, Tensor)}


def restore_attributes(model: nn.Module, stored: dict[str, Any]) -> None:
    """Undo `storable_attributes`. A tensor goes to the device of the one that it replaces."""
    for name, value in stored.items():
        path, _, key = name.rpartition(".")
        part = model.get_submodule(path)
        old = getattr(part, key, None)
        is_placed = isinstance(old, Tensor) and isinstance(value, Tensor)
        setattr(part, key, value.to(old.device) if is_placed else value)  # type: ignore[union-attr]


def class_names(model: nn.Module) -> list[str]:
    """The class of each submodule; for a lazy one, the class that it becomes."""
    return [
        (getattr(part, "cls_to_become", None) or type(part)).__name__ for part in model.modules()
    ]


def summarise(value: Any, skip: frozenset[int] = frozenset(), depth: int = 5) -> Any:
    """Plain values that stand for an object, equal for equal objects in any process."""
    if isinstance(value, (*_SCALARS, np.generic)):
        return repr(value)
    if isinstance(value, type | ModuleType):
        return value.__name__
    if id(value) in skip or depth == 0:
        return type(value).__name__
    if isinstance(value, Tensor):
        return digest(value)
    if isinstance(value, np.ndarray):
        return digest(value.tobytes())
    if isinstance(value, random.Random | np.random.Generator | np.random.RandomState | Generator):
        state = value.get_state() if isinstance(value, Generator) else pickle.dumps(value)
        return digest(state)
    name = getattr(value, "__qualname__", type(value).__name__)
    parts: Any
    if isinstance(value, FunctionType):
        code = value.__code__
        captured = [part for _, part in closure_values(value)]
        parts = [*code.co_names, *code.co_consts, *(value.__defaults__ or ()), *captured]
    elif isinstance(value, MethodType):
        parts = [value.__self__]
    elif isinstance(value, partial):
        parts = [value.func, *value.args, value.keywords]
    elif isinstance(value, nn.Module):
        parts = [*dict(attributes(value)).values(), *value.parameters(), *value.buffers()]
    elif isinstance(value, list | tuple):
        parts = value
    else:
        parts = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return [name, *(summarise(part, skip, depth - 1) for part in parts)]


def fingerprint(model: nn.Module) -> list[Any]:
    """Equal for two modules that compute the same from the same parameters and buffers."""
    parts = list(model.modules())
    registered = frozenset(map(id, [*parts, *model.parameters(), *model.buffers()]))
    hooks = [hook for part in parts for table in HOOKS for hook in getattr(part, table).values()]
    unset = [name for part in parts for name, buffer in part._buffers.items() if buffer is None]
    held = [(name, summarise(value, registered)) for name, value in attributes(model)]
    return [class_names(model), held, summarise(hooks, registered), unset]
