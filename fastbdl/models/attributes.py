"""What a module holds besides its parameters and buffers, and whether that differs or changes."""

import pickle
from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fastbdl.models.copying import HOOKS, closure_values
from fastbdl.models.outside import GENERATORS, SCALARS, outside_generators
from fastbdl.models.storage import digest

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


def _is_storable(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_storable, value))
    if type(value) is dict:
        return _is_storable(list(value.items()))
    return type(value) in (*SCALARS, Tensor)


def storable_attributes(model: nn.Module) -> dict[str, Any]:
    """The attributes that a `weights_only` file can hold; arrays and generators as tensors."""
    stored = {}
    for name, value in attributes(model):
        if isinstance(value, Generator):
            stored[name] = value.get_state()
        elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            stored[name] = torch.from_numpy(np.array(value)) if value.ndim else value.item()
        elif _is_storable(value):
            stored[name] = tree_map(lambda leaf: leaf, value)
    return stored


def restore_attributes(model: nn.Module, stored: dict[str, Any]) -> None:
    """Undo `storable_attributes`. A tensor takes the kind and the device of what it replaces."""
    for name, value in stored.items():
        path, _, key = name.rpartition(".")
        part = model.get_submodule(path)
        old = getattr(part, key, None)
        if isinstance(value, Tensor):
            if isinstance(old, Generator):
                value = old.set_state(value)
            elif isinstance(old, np.ndarray):
                value = value.numpy()
        if placed := [leaf for leaf in tree_leaves(old) if isinstance(leaf, Tensor)]:
            value = tree_map_only(Tensor, partial(Tensor.to, device=placed[0].device), value)
        setattr(part, key, value)


def class_names(model: nn.Module) -> list[str]:
    """The class of each submodule; for a lazy one, the class that it becomes."""
    return [
        (getattr(part, "cls_to_become", None) or type(part)).__name__ for part in model.modules()
    ]


def summarise(value: Any, skip: frozenset[int] = frozenset(), depth: int = 5) -> Any:
    """Plain values that stand for an object, equal for equal objects in any process."""
    if isinstance(value, (*SCALARS, np.generic)):
        return repr(value)
    if isinstance(value, type | ModuleType):
        return value.__name__
    if id(value) in skip or depth == 0:
        return type(value).__name__
    if isinstance(value, Tensor):
        return digest(value)
    if isinstance(value, np.ndarray):
        return digest(value.tobytes())
    if isinstance(value, GENERATORS):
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
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        parts = [*fields, *fields.values()]
    return [name, *(summarise(part, skip, depth - 1) for part in parts)]


def fingerprint(model: nn.Module) -> list[Any]:
    """Equal for two modules that compute the same from the same parameters and buffers."""
    parts = list(model.modules())
    registered = frozenset(map(id, [*parts, *model.parameters(), *model.buffers()]))
    hooks = [hook for part in parts for table in HOOKS for hook in getattr(part, table).values()]
    unset = [name for part in parts for name, buffer in part._buffers.items() if buffer is None]
    held = [(name, summarise(value, registered)) for name, value in attributes(model)]
    return [
        class_names(model),
        held,
        summarise(hooks, registered),
        unset,
        summarise(outside_generators(model)),
    ]
