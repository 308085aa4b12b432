"""A user's module as a function of flat weight vectors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import Enum
from itertools import compress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only

from fastbdl.models import fused
from fastbdl.models.attributes import (
    class_names,
    fingerprint,
    restore_attributes,
    storable_attributes,
)
from fastbdl.models.copying import copy_module
from fastbdl.models.data import move
from fastbdl.models.integers import as_floats, find_features, whole_numbers
from fastbdl.models.layout import Inputs, Layout, bind, flatten, size_lazy_layers
from fastbdl.models.outside import SCALARS
from fastbdl.models.probes import fit_for_vmap
from fastbdl.models.routes import Plan, Planner, Route, global_hooks
from fastbdl.models.tracing import tensors_in

_MOST_PLANS = 256


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    return value if isinstance(value, (*SCALARS, np.generic, Enum)) else type(value)


def join(combine: Any, outputs: list[Any]) -> Any:
    """Outputs of one structure as one, by `torch.stack` or `torch.cat` of each tensor."""
    return tree_map(lambda *xs: combine(xs) if isinstance(xs[0], Tensor) else xs[0], *outputs)


class FlatModel(nn.Module):
    """A private copy of a module: `model(flat, x)` runs it with each row of `flat` as its weights.

    `flat` is (n, d), and each tensor of the output gains a leading n. The frozen parameters and the
    buffers, together the state, are held here. One copy serves all rows and is never updated, until
    `stack` or `repeat` gives each particle its own.

    >>> from fastbdl.models.layout import flatten
    >>> net = torch.nn.Linear(3, 2)
    >>> FlatModel(net)(flatten(net).expand(5, -1), torch.ones(4, 3)).shape
    torch.Size([5, 4, 2])
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        flatten(model)
        self.training = model.training
        # One layout, or one for each particle if their modules differ in more than tensors.
        self.layouts = [Layout(copy_module(model))]
        self.layout.check_mode_switch()
        self.size = self.layout.size
        # The particles whose state this holds; None while one copy serves any number.
        self.particles: int | None = None
        self.last_plan: Plan | None = None
        self._fingerprint = fingerprint(model)
        self._planner, self._plans = Planner(model.parameters()), dict[Any, Plan]()
        self._features: dict[Any, tuple[int, ...] | None] = {}
        self._modes = self._read_modes()
        for position, tensor in enumerate(self.layout.tensors[len(self.layout.entries) :]):
            self.register_buffer(f"state{position}", tensor.detach()[None])

    def __getstate__(self) -> dict[str, Any]:
        caches = {"_planner": Planner(), "_plans": {}, "last_plan": None}
        return super().__getstate__() | caches

    @property
    def layout(self) -> Layout:
        return self.layouts[0]

    @property
    def state(self) -> dict[str, Tensor]:
        """The frozen parameters and the buffers by name, each with a leading 1 or n."""
        return dict(zip(self.layout.state_names, self._state(), strict=True))

    def _state(self) -> list[Any]:
        return list(self._buffers.values())

    def changing_state(self) -> list[Tensor]:
        """The buffers, which a call in training mode may update."""
        return list(compress(self._state(), self._is_buffer())) if self._buffers else []

    def _is_buffer(self) -> list[bool]:
        tensors = self.layout.tensors[len(self.layout.entries) :]
        return [not isinstance(tensor, nn.Parameter) for tensor in tensors]

    @classmethod
    def stack(cls, models: Iterator[nn.Module], count: int) -> tuple[Self, Tensor]:
        """The model of `count` particles, and their (count, d) weights. Reads one at a time."""
        for i, model in enumerate(models):
            if i == 0:
                self = cls(model)._own_buffers(count)
                flat = self.layout.tensors[0].new_empty(count, self.size)
            flat[i] = self._absorb(i, count, model)
        return self, flat

    def _absorb(self, i: int, count: int, model: nn.Module) -> Tensor:
        weights, own = flatten(model), Layout(model)
        if own.shapes() != self.layout.shapes() or weights.dtype != self.layout.tensors[0].dtype:
            raise ValueError(
                f"model {i} must have the parameters and buffers of model 0, in names, shapes and "
                f"dtype: {self.layout.shapes()}, got {own.shapes()} in {weights.dtype}"
            )
        for (key, held), tensor in zip(
            self._buffers.items(), own.tensors[len(own.entries) :], strict=True
        ):
            assert held is not None
            if len(held) == 1 and not torch.equal(held[0], tensor.to(held.device)):
                held = self._buffers[key] = held.repeat_interleave(count, 0)
            if len(held) > 1:
                held[i] = tensor.detach()
        if len(self.layouts) > 1 or fingerprint(model) != self._fingerprint:
            self.layouts += [self.layout.fork() for _ in range(i - len(self.layouts))]
            placeholders = dict(zip(map(id, own.tensors), self.layout.tensors, strict=True))
            self.layouts[i:] = [Layout(copy_module(model, placeholders))]
            self._modes = self._read_modes()
        return weights

    def _own_buffers(self, count: int) -> Self:
        self.particles = count
        for key, is_buffer, held in zip(
            self._buffers, self._is_buffer(), self._state(), strict=True
        ):
            if is_buffer:
                self._buffers[key] = held[:1].repeat_interleave(count, 0)
        return self

    def repeat(self, count: int) -> "FlatModel":
        """A copy of a one-module model in which each of `count` particles has its own buffers."""
        copy = FlatModel(self.module(self.layout.tensors[0].new_zeros(self.size)))
        return copy._own_buffers(count)

    def _read_modes(self) -> tuple[bool, ...]:
        return tuple(part.training for each in self.layouts for part in each.module.modules())

    def train(self, mode: bool = True) -> Self:
        for layout in self.layouts:
            layout.module.train(mode)
        self._modes = self._read_modes()
        return super().train(mode)

    def set_modes(self, modes: tuple[bool, ...]) -> None:
        """Put back each submodule's mode. Particles that were split off since take the first's."""
        for layout in self.layouts:
            layout.module.train(modes[0])  # A module's own train() may set more than its flag.
        parts = [part for layout in self.layouts for part in layout.module.modules()]
        for position, part in enumerate(parts):
            part.training = modes[position % len(modes)]
        self.training, self._modes = modes[0], self._read_modes()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode for a block; then each submodule is in its own mode again."""
        modes = self._modes
        try:
            self.eval()
            yield
        finally:
            self.set_modes(modes)

    def bind(self, flat: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        """The arguments that the module gets for these inputs."""
        inputs = bind(self.layouts[0].module, flat, args, kwargs)
        if len(args) == 1 and not kwargs and getattr(args[0], "dtype", None) is flat.dtype:
            return inputs
        return as_floats(inputs, self._whole_features(flat, inputs), flat.dtype)

    def cast(self, like: Tensor, x: Any) -> Any:
        """A batch in its own structure, with the device and the types that `bind` gives it."""
        x = move(x, like)
        inputs = bind(self.layout.module, like, (x,), {})
        return as_floats(x, self._whole_features(like, inputs), like.dtype)

    def _whole_features(self, flat: Tensor, inputs: Inputs) -> tuple[int, ...]:
        if not whole_numbers(inputs) or fused.under_transform():
            return ()
        key = tuple((tensor.dtype, tensor.ndim) for tensor in tensors_in(inputs))
        if self._features.get(key) is None:
            weights = flat.reshape(-1, flat.shape[-1])[0, : self.size]
            self._features[key] = find_features(lambda: self.module(weights), inputs, flat)
        return self._features[key] or ()

    def route(self, flat: Tensor) -> Route:
        """How the last call ran. Before any, how rows as wide as the first Linear would run."""
        first = next((p for p in self.layout.module.modules() if p._parameters), None)
        if self.last_plan is None and isinstance(first, nn.Linear):
            with suppress(RuntimeError, ValueError, TypeError, IndexError):  # Not its input.
                self.plan(flat, flat.new_zeros(2, first.in_features))
        if self.last_plan is None:
            return Route("loop", "no input has been seen yet; the first call chooses the route")
        return self.last_plan.route

    def plan(self, flat: Tensor, *args: Any, **kwargs: Any) -> Plan:
        """How `self(flat, *args, **kwargs)` runs in the present mode."""
        return self.plan_bound(flat, self.bind(flat, args, kwargs))

    def plan_bound(self, flat: Tensor, inputs: Inputs) -> Plan:
        args, kwargs = inputs
        if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
            shapes: Any = _signature(args[0])
        else:
            leaves, structure = tree_flatten(inputs)
            shapes = (*map(_signature, leaves), str(structure))
        device = "cpu" if flat.is_cpu else flat.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        key = (shapes, flat.shape[0], flat.dtype, device, autocast, self._modes, global_hooks())
        plan = self._plans.get(key)
        if plan is not None and plan.settings and plan.settings != self._settings():
            plan = None
        if plan is None and fused.under_transform():
            plan = Plan(Route("loop", "its first call is inside a torch.func transform"))
        elif plan is None:
            if len(self._plans) >= _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
            plan = self._plans[key] = self._new_plan(flat, inputs)
        if plan is not self.last_plan:
            self.last_plan = plan
        return plan

    def _settings(self) -> tuple[Any, ...]:
        return tuple(read() for read in self.layout.outside_settings)

    def _new_plan(self, flat: Tensor, inputs: Inputs) -> Plan:
        differ = "the particles' modules differ in more than their parameters and buffers"
        plan = self._planner.plan(
            self.layout,
            flat[0, : self.size],
            [tensor[0] for tensor in self._state()],
            inputs,
            particles=len(flat),
            loop_reason=differ if len(self.layouts) > 1 else None,
        )
        if plan.has_memory and self.particles and len(self.layouts) < self.particles:
            self.layouts += [self.layout.fork() for _ in range(self.particles - 1)]
            self._modes = self._read_modes()
            self._plans.clear()
        return plan if plan.chain is None else replace(plan, settings=self._settings())

    def _state_of(self, start: int, count: int) -> tuple[list[Tensor], list[int | None]]:
        """The state of a run of particles, and for each tensor its vmap dimension."""
        tensors, dims = [], list[int | None]()
        for held, is_buffer in zip(self._state(), self._is_buffer(), strict=True):
            if is_buffer and self.particles is None:
                held = held.repeat_interleave(count, 0)
            elif is_buffer or len(held) > 1:
                # .data has its own version counter: one particle's update is not another's.
                held = held[start : start + count].data
            else:
                tensors.append(held[0])
                dims.append(None)
                continue
            tensors.append(held)
            dims.append(0)
        return tensors, dims

    def _one_state(self, i: int) -> list[Tensor]:
        if not self._buffers:
            return []
        tensors, dims = self._state_of(i, 1)
        return [t if dim is None else t[0] for t, dim in zip(tensors, dims, strict=True)]

    def run_one(self, plan: Plan, i: int, weights: list[Tensor], inputs: Inputs) -> Any:
        """The output of particle i, with these weights."""
        if plan.writes_inputs:
            inputs = tree_map_only(Tensor, torch.clone, inputs)
        layout = self.layouts[i if len(self.layouts) > 1 else 0]
        if plan.has_memory and self.particles is None:
            layout = layout.fork()
        homes = []
        if plan.assigns:  # Autograd forbids writing to one of several views.
            homes, weights = [w.data for w in weights], [w.clone() for w in weights]
        output = layout.run(weights, self._one_state(i), *inputs, rebuild=plan.rebuilds)
        for home, weight in zip(homes, weights, strict=False):
            home.copy_(weight.data)
        return output

    def run_chunk(self, plan: Plan, start: int, weights: list[Tensor], inputs: Inputs) -> Any:
        """The outputs of the particles from `start` on, with these weights, in one vmap call."""
        args, kwargs = tree_map_only(Tensor, torch.clone, inputs) if plan.writes_inputs else inputs
        state, dims = self._state_of(start, len(weights[0]))
        run = torch.vmap(
            lambda weights, state: self.layout.run(weights, state, args, kwargs),
            in_dims=(0, dims),
            randomness="different",
        )
        with fit_for_vmap():
            return run(weights, state)

    def forward(self, flat: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # The route is chosen by running the module for real.
            return torch.compiler.disable(self._forward)(flat, args, kwargs)
        return self._forward(flat, args, kwargs)

    def _forward(self, flat: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = self.bind(flat, args, kwargs)
        plan = self.plan_bound(flat, inputs)
        split = self.layout.split
        if plan.chain is not None:
            return fused.forward(flat, inputs[0][0], plan.chain, plan.output.shape)
        if plan.chunk == 1:
            rows = enumerate(flat.unbind())
            return join(torch.stack, [self.run_one(plan, i, split(row), inputs) for i, row in rows])
        chunks = enumerate(flat.split(plan.chunk))
        outputs = [self.run_chunk(plan, k * plan.chunk, split(part), inputs) for k, part in chunks]
        return outputs[0] if len(outputs) == 1 else join(torch.cat, outputs)

    def module(self, weights: Tensor, i: int = 0) -> nn.Module:
        """An ordinary module with a copy of these (d,) weights and of particle i's state."""
        layout = self.layouts[i if len(self.layouts) > 1 else 0]
        return layout.build(layout.split(weights.detach()), self._one_state(i))

    def record(self) -> dict[str, Any]:
        """Everything but the weights that `restore` needs, as tensors and plain values."""
        buffers = compress(self.state.items(), self._is_buffer())
        return {
            "shapes": self.layout.shapes(),
            "classes": [class_names(layout.module) for layout in self.layouts],
            "attributes": [storable_attributes(layout.module) for layout in self.layouts],
            "particles": self.particles,
            "state": self.state | {name: buffer.clone() for name, buffer in buffers},
        }

    def load(self, record: Mapping[str, Any]) -> None:
        """Take the state and the attributes from the `record` of a model like this one."""
        extra = len(record["attributes"]) - len(self.layouts)
        self.layouts += [self.layout.fork() for _ in range(extra)]
        for layout, attributes in zip(self.layouts, record["attributes"], strict=True):
            restore_attributes(layout.module, attributes)
        for (key, held), name in zip(self._buffers.items(), self.layout.state_names, strict=True):
            assert held is not None
            self._buffers[key] = record["state"][name].to(held.device, copy=True)
        self.particles = record["particles"]
        self.set_modes(self._read_modes())
        self._plans.clear()

    @classmethod
    def restore(cls, models: Iterator[nn.Module], record: Mapping[str, Any]) -> Self:
        """What `record` describes, with the code of new `models`: one, or one a particle."""
        layouts = [_restore_layout(next(models), record, classes) for classes in record["classes"]]
        self = cls(layouts[0].module)
        self.layouts += layouts[1:]
        self.load(record)
        return self


def _restore_layout(model: nn.Module, record: Mapping[str, Any], classes: list[str]) -> Layout:
    model = copy_module(model).cpu()
    size_lazy_layers(model, record["shapes"]["weights"] | record["shapes"]["state"])
    layout = Layout(model)
    for what, saved, built in (
        ("tensors", record["shapes"], layout.shapes()),
        (
            "order of parameters",
            list(record["shapes"]["weights"]),
            list(layout.shapes()["weights"]),
        ),
        ("layers", classes, class_names(model)),
    ):
        if saved != built:
            raise ValueError(f"the model must have the saved {what}, {saved}, got {built}")
    return layout
