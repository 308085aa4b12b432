"""Where a module's tensors lie in a flat vector, and how to run the module on other tensors."""

import inspect
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils._pytree import tree_map_only

from fastbdl.models.copying import copy_module
from fastbdl.models.data import move
from fastbdl.models.integers import as_floats, find_features
from fastbdl.models.outside import outside_settings
from fastbdl.models.storage import digest

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Entry:
    """One tensor of a module. `offset` places a trainable one in the flat vector."""

    name: str
    shape: tuple[int, ...]
    offset: int
    size: int


def has_lazy_tensors(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()]))


def _named_inputs(model: nn.Module) -> list[inspect.Parameter]:
    parameters = inspect.signature(model.forward).parameters.values()
    return [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def required_inputs(model: nn.Module) -> list[str]:
    """The names of the arguments that the module's `forward` cannot do without."""
    return [p.name for p in _named_inputs(model) if p.default is p.empty]


def bind(model: nn.Module, like: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    """The inputs moved to the weights, with a lone tuple or dict spread if `forward` wants that."""
    if len(args) == 1 and not kwargs:
        x = args[0]
        if isinstance(x, Tensor):
            return (move(x, like),), kwargs
        if type(x) in (tuple, list) and 1 < len(x) <= len(_named_inputs(model)):
            args = tuple(x)
        elif isinstance(x, Mapping) and set(required_inputs(model)) <= set(x):
            args, kwargs = (), dict(x)
    return move((args, kwargs), like)


def materialize(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> nn.Module:
    """A copy of a module whose lazy layers have drawn their weights, from a batch of inputs."""
    model = copy_module(model)
    modes = {part: part.training for part in model.modules()}
    first = next(model.parameters())
    like = torch.empty(0, device=first.device, dtype=first.dtype)
    inputs = tree_map_only(Tensor, torch.clone, bind(model, like, args, kwargs))
    features = find_features(partial(copy_module, model), inputs, like) or ()
    args, kwargs = as_floats(inputs, features, like.dtype)
    with torch.no_grad():
        model.eval()(*args, **kwargs)
    for part, mode in modes.items():
        part.training = mode
    return model


def size_lazy_layers(model: nn.Module, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Leave lazy layers as their first call would, but with empty tensors of these shapes."""
    parts = (part for part in model.modules() if isinstance(part, LazyModuleMixin))
    waiting: list[Any] = list(filter(has_lazy_tensors, parts))
    for tensors in named_tensors(model):
        for name, tensor in tensors.items():
            if nn.parameter.is_lazy(tensor) and name in shapes:
                tensor.materialize(shapes[name])
    for part in waiting:
        for hook in ("_initialize_hook", "_load_hook"):
            vars(part).pop(hook).remove()
        part.__class__ = part.cls_to_become or type(part)


def named_tensors(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The trainable parameters; then the state, which is the frozen ones and the buffers.

    A tensor that is registered under several names comes once.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"a model must be an nn.Module, got {type(model).__name__}")
    if any(isinstance(part, torch.jit.ScriptModule) for part in model.modules()):
        raise TypeError("a model must be an ordinary nn.Module, got one compiled by TorchScript")
    parameters = dict(model.named_parameters())
    weights: dict[str, Tensor] = {k: p for k, p in parameters.items() if p.requires_grad}
    frozen = {k: p for k, p in parameters.items() if not p.requires_grad}
    return weights, {**frozen, **dict(model.named_buffers())}


def flatten(model: nn.Module) -> Tensor:
    """A new (d,) vector of the trainable parameters, in `parameters()` order."""
    weights = named_tensors(model)[0].values()
    if has_lazy_tensors(model):
        raise ValueError("the model has lazy layers with no weights yet: call it once on a batch")
    if not weights:
        raise ValueError("the model must have a trainable parameter, got none")
    kinds = {(weight.dtype, weight.device) for weight in weights}
    if len(kinds) > 1 or not all(dtype.is_floating_point for dtype, _ in kinds):
        raise TypeError(
            "the model's trainable parameters must share one real dtype and one device, got "
            + ", ".join(sorted(f"{dtype} on {device}" for dtype, device in kinds))
        )
    return torch.cat([weight.detach().reshape(-1) for weight in weights])


class Layout:
    """A module that belongs to us, as a function of its weights and its state."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        weights, state = named_tensors(module)
        self.entries: list[Entry] = []
        self.size = 0
        for name, weight in weights.items():
            self.entries.append(Entry(name, tuple(weight.shape), self.size, weight.numel()))
            self.size += weight.numel()
        self.state_names = list(state)
        self.tensors = [*weights.values(), *state.values()]
        self.gradient_hooks = [
            (position, hook)
            for position, weight in enumerate(weights.values())
            for hook in (weight._backward_hooks or {}).values()
        ]
        self._sizes = [entry.size for entry in self.entries]
        self.outside_settings = outside_settings(module)
        self._find_places()

    def _find_places(self) -> None:
        positions = {id(tensor): position for position, tensor in enumerate(self.tensors)}
        # Each place that holds a tensor, so a tied weight is replaced under all its names.
        self._places: list[tuple[Any, str, int]] = [
            (table, key, positions[id(tensor)])
            for part in self.module.modules()
            for table in (part._parameters, part._buffers)
            for key, tensor in table.items()
            if tensor is not None
        ]
        # Two threads would otherwise run on each other's weights.
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.module,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Layout":
        return self.fork()

    def fork(self, tensors: list[Tensor] | None = None) -> "Layout":
        """A layout with its own attributes, around `tensors` or around the same placeholders."""
        twin = object.__new__(Layout)
        vars(twin).update(vars(self), tensors=tensors or self.tensors)
        replace = dict(zip(map(id, self.tensors), twin.tensors, strict=True))
        with self._lock:
            twin.module = copy_module(self.module, replace)
        twin._find_places()
        return twin

    def check_mode_switch(self) -> None:
        """Refuse a module whose `train` or `eval` edits its tensors: it holds only placeholders."""
        if all(type(part).train is nn.Module.train for part in self.module.modules()):
            return
        twin = self.build(
            [t.detach() + 1 if t.is_floating_point() else t for t in self.tensors], []
        )
        before = digest(list(twin.state_dict().values()))
        if digest(list(twin.train(not twin.training).state_dict().values())) != before:
            raise ValueError(
                "the model must keep its weights when it changes mode, but its train() edits them. "
                "For LoRA layers, pass merge_weights=False"
            )

    def shapes(self) -> dict[str, dict[str, tuple[int, ...]]]:
        """The shape of each tensor by name, under "weights" and "state"."""
        state = zip(self.state_names, self.tensors[len(self.entries) :], strict=True)
        return {
            "weights": {entry.name: entry.shape for entry in self.entries},
            "state": {name: tuple(tensor.shape) for name, tensor in state},
        }

    def split(self, flat: Tensor) -> list[Tensor]:
        """Views of the weights in flat vectors (..., d). Columns past d are ignored."""
        lead = flat.shape[:-1]
        parts = flat.split_with_sizes([*self._sizes, flat.shape[-1] - self.size], -1)
        return [
            part.view(lead + entry.shape) for part, entry in zip(parts, self.entries, strict=False)
        ]

    def run(
        self,
        weights: Sequence[Tensor],
        state: Sequence[Tensor],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        rebuild: bool = False,
    ) -> Any:
        """Call the module with these tensors in the places of its own. It may update `state`.

        `rebuild` calls a new copy instead, which holds them everywhere and for good. That serves a
        module that reaches a weight through a list or a closure, or runs again in `backward`.
        """
        tensors = [*weights, *state]
        if rebuild:
            return self.fork(tensors).run(weights, state, args, kwargs)
        for position, hook in self.gradient_hooks:
            if tensors[position].requires_grad:
                tensors[position].register_hook(hook)
        with self._lock:
            try:
                for table, key, position in self._places:
                    table[key] = tensors[position]
                output = self.module(*args, **kwargs)
                for table, key, position in self._places if state else ():
                    if position >= len(weights) and table[key] is not tensors[position]:
                        _keep_assignment(key, table[key], tensors[position])
                return output
            finally:
                for table, key, position in self._places:
                    table[key] = self.tensors[position]

    def build(self, weights: Sequence[Tensor], state: Sequence[Tensor]) -> nn.Module:
        """An ordinary module with copies of these tensors."""
        replace = {}
        for old, value in zip(self.tensors, [*weights, *state], strict=True):
            new = value.detach().clone()
            is_parameter = isinstance(old, nn.Parameter)
            replace[id(old)] = nn.Parameter(new, old.requires_grad) if is_parameter else new
        with self._lock:
            return copy_module(self.module, replace)


def _keep_assignment(name: str, value: Tensor | None, buffer: Tensor) -> None:
    if value is None or value.shape != buffer.shape:
        got = None if value is None else tuple(value.shape)
        raise ValueError(f"the buffer {name} must keep its shape, {tuple(buffer.shape)}, got {got}")
    with torch.no_grad():
        buffer.copy_(value)
