"""Chooses how to run a module on many weight vectors: fused, by vmap or in a loop.

The choice follows from a trace and never from a timing, so that a seed fixes the result.
"""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_leaves, tree_map_only

from fastbdl.backends.chain import Chain
from fastbdl.models import tracing
from fastbdl.models.costs import vmap_chunk
from fastbdl.models.layout import Inputs, Layout
from fastbdl.models.outside import SCALARS
from fastbdl.models.probes import Probe
from fastbdl.models.recognition import read_chain
from fastbdl.models.seeds import seeded
from fastbdl.models.tracing import Trace, tensors_in

# A chain that would write more values than this is planned on a few rows and on shapes alone.
_MOST_TRACED_VALUES, _FEW_ROWS = 2**25, 64


class InputError(ValueError, RuntimeError, IndexError):
    """The module refused an input. On its own it would have raised one of the last two."""


class Route(str):
    """Equals "fused", "vmap" or "loop", and prints with its `reason`."""

    reason: str

    def __new__(cls, name: str, reason: str = "") -> "Route":
        route = super().__new__(cls, name)
        route.reason = reason
        return route

    @property
    def name(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"

    def __repr__(self) -> str:
        return f"Route({self.name!r}, {self.reason!r})"


@dataclass(frozen=True)
class Plan:
    """How to run a module, in its present mode, on inputs of one shape."""

    route: Route
    # One particle's output, with meta tensors in the places of its tensors.
    output: Any = None
    # If fused, the output is this chain on x.reshape(-1, chain.inputs), reshaped.
    chain: Chain | None = None
    # Whether, too, each Linear is applied once to one vector a row, and shares no weight.
    linear_per_row: bool = False
    # The particles that one vmap call takes.
    chunk: int = 1
    # How many values a call writes for one particle.
    values: int = 0
    writes_inputs: bool = True
    # Whether a call changes the module's plain attributes, so each particle needs its own.
    has_memory: bool = False
    # Whether each call needs a new copy of the module: see `Layout.run`.
    rebuilds: bool = False
    # Whether a call writes to a weight or assigns its `.data`, as a max-norm constraint does.
    assigns: bool = False
    # The name of the last operation that is not a view.
    last_operation: str = ""
    # The values from outside the module that held when it was traced.
    settings: tuple[Any, ...] = ()


def global_hooks() -> tuple[bool, bool]:
    """Whether every module has forward hooks, and backward hooks."""
    return (
        bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks),
        bool(torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks),
    )


def _hooks(layout: Layout) -> tuple[bool, bool]:
    forward, backward = global_hooks()
    for part in layout.module.modules():
        forward |= bool(part._forward_hooks or part._forward_pre_hooks)
        backward |= bool(part._backward_hooks or part._backward_pre_hooks)
    return forward, backward or bool(layout.gradient_hooks)


def _loop_reason(trace: Trace) -> str | None:
    """What rules out vmap even if it should pass on this batch."""
    for operation in trace.operations:
        tags = operation.op.tags
        if torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags:
            if operation.name != "index":
                return f"it branches on values ({operation.name})"
        elif operation.name == "embedding" and len(operation.args) > 2:
            return "vmap mishandles an Embedding's padding_idx, frequency scaling and sparsity"
    return trace.unseen


def _uses(trace: Trace, tensors: Iterable[Tensor]) -> bool:
    ids = set(map(id, tensors))
    return any(id(t) in ids for operation in trace.operations for t in tensors_in(operation.args))


def _find_chain(trace: Trace, layout: Layout, weights: list[Tensor], inputs: Inputs) -> Chain | str:
    args, given = inputs[0], tensors_in(inputs)
    if _hooks(layout)[0]:
        return "it has hooks"
    if tracing.custom_functions(trace.output):
        return "it uses an autograd.Function"
    if len(args) != 1 or len(given) != 1 or given[0] is not args[0] or not args[0].numel():
        return "its input is not one tensor with rows"
    others = [leaf for leaf in tree_leaves(inputs) if leaf is not args[0]]
    if args[0].layout != torch.strided or not all(isinstance(leaf, SCALARS) for leaf in others):
        return "its input is sparse, or comes with an object that could change the chain"
    return read_chain(trace, args[0], weights, layout.entries)


def _for_more_rows(
    plan: Plan, layout: Layout, flat: Tensor, state: Sequence[Tensor], x: Tensor
) -> Plan | None:
    """The fused plan of x's first rows, if the module runs the same chain on x's shape."""
    if plan.chain is None or plan.values * len(x) <= _MOST_TRACED_VALUES * _FEW_ROWS:
        return None
    with torch.inference_mode(False), torch.enable_grad():
        x, *tensors = (torch.empty_like(t, device="meta") for t in (x, *layout.split(flat), *state))
        weights = [weight.requires_grad_() for weight in tensors[: len(layout.entries)]]
        trace = tracing.record(
            lambda: layout.fork().run(weights, tensors[len(weights) :], (x,), {})
        )
    if trace.unseen or _find_chain(trace, layout, weights, ((x,), {})) != plan.chain:
        return None
    return replace(plan, output=trace.output.detach(), values=sum(trace.sizes()))


class Planner:
    """Makes plans for one module, and remembers what it has confirmed by running it."""

    def __init__(self, originals: Iterable[Tensor] = ()) -> None:
        # The user's own parameters, which a copy of the module must never reach.
        self._originals = [weakref.ref(tensor) for tensor in originals]
        self._chains: dict[tuple[Any, ...], bool] = {}
        self._vmap_obstacles: dict[tuple[Any, ...], str | None] = {}

    def plan(
        self,
        layout: Layout,
        flat: Tensor,
        state: Sequence[Tensor],
        inputs: Inputs,
        *,
        particles: int,
        loop_reason: str | None,
    ) -> Plan:
        """The plan for this many particles, of which `flat` (d,) and `state` are one."""
        plan_for = partial(self._plan, layout, flat, state, particles, loop_reason)
        args, kwargs = inputs
        x = args[0] if len(args) == 1 and not kwargs else None
        if (
            isinstance(x, Tensor)
            and x.layout == torch.strided
            and x.ndim > 1
            and len(x) > 64 * _FEW_ROWS
        ):
            # A real trace would take far more time and memory than the fused call itself.
            with suppress(RuntimeError, ValueError, AssertionError):  # It needs all the rows.
                if plan := _for_more_rows(plan_for(((x[:_FEW_ROWS],), {})), layout, flat, state, x):
                    return plan
        try:
            return plan_for(inputs)
        except (tracing.OperationError, IndexError) as error:
            given = ", ".join(f"{tuple(t.shape)} in {t.dtype}" for t in tensors_in(inputs))
            raise InputError(f"x must be an input of the model, got {given}: {error}") from error

    def _plan(
        self,
        layout: Layout,
        flat: Tensor,
        state: Sequence[Tensor],
        particles: int,
        loop_reason: str | None,
        inputs: Inputs,
    ) -> Plan:
        with seeded(0, flat.device), torch.inference_mode(False), torch.enable_grad():
            flat = flat.detach().clone()
            probe = Probe(layout, flat, state, inputs)
            weights = [weight.clone().requires_grad_() for weight in layout.split(flat)]
            own_state, args, kwargs = probe.fresh()
            before = probe.snapshot()
            trace = tracing.record(lambda: probe.layout.run(weights, own_state, args, kwargs))
            if any(weight._version for weight in weights):
                trace.unseen, trace.assigns = "it writes to its weights", True
            plan = self._loop_plan(trace, layout, probe.snapshot() != before)
            plan = replace(plan, writes_inputs=any(t._version for t in tensors_in((args, kwargs))))
            if reason := plan.route.reason or loop_reason:
                return replace(plan, route=Route("loop", reason))
            found = _find_chain(trace, layout, weights, (args, kwargs))
            if isinstance(found, Chain):
                key = (found, *(part.training for part in layout.module.modules()))
                if key not in self._chains:
                    self._chains[key] = probe.confirms(found, args[0])
                if self._chains[key]:
                    route = Route("fused", f"a chain of {len(found.layers)} Linear layers")
                    per_row = args[0].numel() == len(args[0]) * found.inputs
                    per_row &= not found.shares_weights
                    return replace(plan, route=route, chain=found, linear_per_row=per_row)
                found = "its gradient is not that of its chain of Linear layers"
            chunk = vmap_chunk(trace, particles, flat)
            if obstacle := self._vmap_obstacle(probe, trace) if chunk > 1 else "a loop is faster":
                return replace(plan, route=Route("loop", f"{found}, and {obstacle}"))
            return replace(plan, route=Route("vmap", found), chunk=chunk)

    def _loop_plan(self, trace: Trace, layout: Layout, has_memory: bool) -> Plan:
        """The plan for a loop. Its route has a reason if no other route would be right."""
        recomputes = "CheckpointFunction" in tracing.custom_functions(trace.output)
        rebuilds = recomputes or trace.packs_saved_tensors or _uses(trace, layout.tensors)
        originals = [tensor for held in self._originals if (tensor := held()) is not None]
        if _uses(trace, originals) or (rebuilds and has_memory):
            raise ValueError(
                "the model must reach its parameters through its own submodules during its call, "
                "but it gets one through an outside reference or reruns in the backward pass"
            )
        if has_memory:
            reason = "a call changes the module's attributes"
        elif rebuilds:
            reason = "it holds a weight outside its submodules, or checkpoints its activations"
        elif _hooks(layout)[1]:
            reason = "it has backward hooks"
        else:
            reason = _loop_reason(trace) or ""
        output = tree_map_only(Tensor, lambda tensor: tensor.detach().to("meta"), trace.output)
        route, values = Route("loop", reason), sum(trace.sizes())
        names = [op.name.rstrip("_") for op in trace.operations if not op.op.is_view]
        return Plan(
            route,
            output,
            values=values,
            has_memory=has_memory,
            rebuilds=rebuilds,
            assigns=trace.assigns,
            last_operation=names[-1] if names else "",
        )

    def _vmap_obstacle(self, probe: Probe, trace: Trace) -> str | None:
        ops = tuple(operation.op for operation in trace.operations)
        if ops not in self._vmap_obstacles:
            is_random = any(torch.Tag.nondeterministic_seeded in op.tags for op in ops)
            self._vmap_obstacles[ops] = probe.vmap_obstacle(is_random)
        return self._vmap_obstacles[ops]
