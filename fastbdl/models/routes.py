"""Chooses how to run a module on many weight vectors: fused, by vmap or in a loop.

The choice follows from a trace and never from a timing, so that a seed fixes the result.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_map_only

from fastbdl.backends.chain import Chain
from fastbdl.backends.reference.mlp import evaluate
from fastbdl.models import tracing
from fastbdl.models.attributes import fingerprint
from fastbdl.models.costs import vmap_chunk
from fastbdl.models.layout import Layout
from fastbdl.models.recognition import read_chain
from fastbdl.models.seeds import seeded
from fastbdl.models.tracing import Trace, tensors_in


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


def _with_gradient(output: Any, flat: Tensor) -> list[Tensor]:
    """An output's tensors, and the gradient of a fixed random sum of them."""
    tensors = tensors_in(output)
    generator = torch.Generator().manual_seed(0)
    total = sum(
        (tensor * torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)).sum()
        for tensor in tensors
        if tensor.requires_grad
    )
    if isinstance(total, Tensor):
        tensors += torch.autograd.grad(total, flat, materialize_grads=True)
    return [tensor.detach() for tensor in tensors]


def _agree(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    def close(a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape or not a.is_floating_point():
            return torch.equal(a, b)
        # Loose enough for a ReLU that rounding puts on the other side of its kink.
        tolerance = max(1e-2, 8 * torch.finfo(a.dtype).eps)
        a, b = (each.float().nan_to_num(0.0, 0.0, 0.0) for each in (a, b))
        return bool((a - b).norm() <= tolerance * b.norm())

    return len(first) == len(second) and all(map(close, first, second))


class _Probe:
    """Runs a module on copies of everything that a call could change."""

    def __init__(
        self,
        layout: Layout,
        flat: Tensor,
        state: Sequence[Tensor],
        inputs: tuple[Sequence[Any], Mapping[str, Any]],
    ) -> None:
        self.layout, self._flat, self._state, self._inputs = layout.fork(), flat, state, inputs

    def fresh(self) -> tuple[list[Tensor], Any, Any]:
        state, (args, kwargs) = tree_map_only(
            Tensor, lambda tensor: tensor.detach().clone(), (list(self._state), self._inputs)
        )
        return state, args, kwargs

    def run(self, flat: Tensor) -> Any:
        return self.layout.run(self.layout.split(flat), *self.fresh())

    def perturbed(self, count: int) -> Tensor:
        """Weights without the zeros of an initialisation, which could hide a difference."""
        flat = self._flat.nan_to_num(0.0, 0.0, 0.0).expand(count, -1)
        return (flat + 0.02 * torch.randn_like(flat)).requires_grad_()

    def confirms(self, chain: Chain, x: Tensor) -> bool:
        flat = self.perturbed(1)
        expected = self.run(flat[0])
        fused = evaluate(flat, x.detach().clone().reshape(-1, chain.inputs), chain)
        if not isinstance(expected, Tensor) or fused.numel() != expected.numel():
            return False
        fused = fused.reshape(expected.shape)
        with torch.no_grad():
            predicted = self.run(flat[0])
        return _agree(
            [*_with_gradient(fused, flat), fused.detach()],
            [*_with_gradient(expected, flat), *tensors_in(predicted)],
        )

    def vmap_obstacle(self) -> str | None:
        """Compares vmap with a loop on two particles that see the same random numbers."""
        flat = self.perturbed(2)
        outputs, states = [], []
        for row in flat:
            state, args, kwargs = self.fresh()
            with seeded(0, flat.device):
                outputs.append(
                    tensors_in(self.layout.run(self.layout.split(row), state, args, kwargs))
                )
            states.append(state)
        expected = _with_gradient([torch.stack(pair) for pair in zip(*outputs, strict=True)], flat)
        expected += [torch.stack(pair) for pair in zip(*states, strict=True)]

        def batched(randomness: str) -> list[Tensor]:
            state, args, kwargs = self.fresh()
            state = [torch.stack([tensor, tensor]) for tensor in state]
            run = torch.vmap(
                lambda weights, state: self.layout.run(weights, state, args, kwargs),
                randomness=randomness,
            )
            with seeded(0, flat.device):
                return _with_gradient(run(self.layout.split(flat), state), flat) + state

        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", message=".*performance drop")
                batched("different")
                agrees = _agree(batched("same"), expected)
        except Exception as error:  # The user's code may fail in any way on batched tensors.
            return f"vmap fails ({str(error).partition('. ')[0][:120]})"
        return None if agrees else "vmap gives another result"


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


def _check_own_tensors(trace: Trace, originals: Mapping[int, Tensor]) -> None:
    for operation in trace.operations:
        if any(originals.get(id(tensor)) is tensor for tensor in tensors_in(operation.args)):
            raise ValueError(
                "the model must reach its parameters through its own submodules, but "
                f"{operation.name} got one through a list, a global or another outside reference"
            )


class Planner:
    """Makes plans for one module, and remembers what it has confirmed by running it."""

    def __init__(self) -> None:
        self._verdicts: dict[Any, str | None] = {}

    def _once(self, key: Any, check: Callable[[], str | None]) -> str | None:
        if key not in self._verdicts:
            self._verdicts[key] = check()
        return self._verdicts[key]

    def plan(
        self,
        layout: Layout,
        flat: Tensor,
        state: Sequence[Tensor],
        inputs: tuple[Sequence[Any], Mapping[str, Any]],
        *,
        particles: int,
        originals: Mapping[int, Tensor],
        loop_reason: str | None,
    ) -> Plan:
        """The plan for this many particles, of which `flat` (d,) and `state` are one."""
        with seeded(0, flat.device), torch.inference_mode(False), torch.enable_grad():
            flat = flat.detach().clone()
            probe = _Probe(layout, flat, state, inputs)
            weights = [weight.clone().requires_grad_() for weight in layout.split(flat)]
            own_state, args, kwargs = probe.fresh()
            before = fingerprint(probe.layout.module)
            trace = tracing.record(lambda: probe.layout.run(weights, own_state, args, kwargs))
            _check_own_tensors(trace, {**originals, **{id(t): t for t in layout.tensors}})
            given = tensors_in((args, kwargs))
            facts: dict[str, Any] = {
                "output": tree_map_only(Tensor, lambda t: t.detach().to("meta"), trace.output),
                "values": sum(trace.sizes()),
                "writes_inputs": any(tensor._version for tensor in given),
                "has_memory": fingerprint(probe.layout.module) != before,
            }
            forward_hooks, backward_hooks = _hooks(layout)
            if facts["has_memory"]:
                loop_reason = "a call changes the module's attributes"
            elif backward_hooks:
                loop_reason = "it has backward hooks"
            if loop_reason := loop_reason or _loop_reason(trace):
                return Plan(Route("loop", loop_reason), **facts)

            chain: Chain | str
            if forward_hooks:
                chain = "it has hooks"
            elif tracing.has_custom_backward(trace.output):
                chain = "it uses an autograd.Function"
            elif (
                len(args) != 1 or len(given) != 1 or given[0] is not args[0] or not args[0].numel()
            ):
                chain = "its input is not one tensor with rows"
            else:
                chain = read_chain(trace, args[0], weights, layout.entries)
            if isinstance(chain, Chain):
                found, x = chain, args[0]
                doubt = "its gradient is not that of its chain of Linear layers"
                if not self._once(found, lambda: None if probe.confirms(found, x) else doubt):
                    route = Route("fused", f"a chain of {len(found.layers)} Linear layers")
                    per_row = x.numel() == len(x) * found.inputs and not found.shares_weights
                    return Plan(route, chain=found, linear_per_row=per_row, **facts)
                chain = doubt

            chunk = vmap_chunk(trace, particles, flat)
            if chunk < 2:
                return Plan(Route("loop", f"{chain}, and a loop is faster than vmap here"), **facts)
            obstacle = self._once(
                tuple(operation.op for operation in trace.operations),
                lambda: _leaks(probe) or probe.vmap_obstacle(),
            )
            if obstacle:
                return Plan(Route("loop", f"{chain}, and {obstacle}"), **facts)
            return Plan(Route("vmap", chain), chunk=chunk, **facts)


def _leaks(probe: _Probe) -> str | None:
    flat = probe.perturbed(1)[0].detach()
    return (
        "it keeps tensors after a call" if tracing.keeps_tensors(lambda: probe.run(flat)) else None
    )
