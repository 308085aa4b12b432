"""Records what a call really executes. Unlike a symbolic trace, it sees through any Python."""

import random
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Ways to read a tensor's values or change its gradient that run no ATen operation.
_UNSEEN = {
    "__array__",
    "__dlpack__",
    "data_ptr",
    "numpy",
    "register_hook",
    "tolist",
    "untyped_storage",
}


class OperationError(RuntimeError):
    """An ATen operation refused its arguments."""


@dataclass(frozen=True)
class Operation:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__


@dataclass
class Trace:
    """The ATen operations of one call, its output, and what it did that they do not show."""

    operations: list[Operation] = field(default_factory=list)
    output: Any = None
    unseen: str | None = None
    # Whether saved tensors went through hooks, as they do under activation checkpointing.
    packs_saved_tensors: bool = False
    assigns: bool = False

    def sizes(self) -> list[int]:
        """How many values each operation wrote."""
        return [
            sum(tensor.numel() for tensor in tensors_in(operation.result))
            for operation in self.operations
            if not operation.op.is_view
        ]


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class _Operations(TorchDispatchMode):
    def __init__(self, note: Callable[[Operation], None]) -> None:
        super().__init__()
        self._note = note

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation imports torch._dynamo, which takes a second.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = op(*args, **(kwargs or {}))
        except RuntimeError as error:
            if type(error) is not RuntimeError:
                raise
            raise OperationError(*error.args) from None
        self._note(Operation(op, args, kwargs or {}, result))
        return result


class _Functions(TorchFunctionMode):
    def __init__(self, note: Callable[[str, Any], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._note(getattr(func, "__name__", ""), result)
        return result


def _other_generators() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


def _saved_tensor_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def record(call: Callable[[], Any]) -> Trace:
    """Run `call` and return its trace."""
    trace = Trace()

    def note(name: str, _: Any) -> None:
        if name in _UNSEEN:
            trace.unseen = f"it calls Tensor.{name}"
        elif name == "__set__":
            trace.unseen, trace.assigns = "it assigns to a field of a tensor", True
        trace.packs_saved_tensors |= _saved_tensor_hooks() != outer_hooks

    generators, outer_hooks = _other_generators(), _saved_tensor_hooks()
    with _Functions(note), _Operations(trace.operations.append):
        trace.output = call()
    if _other_generators() != generators:
        trace.unseen = "it draws from Python's or NumPy's generator"
    return trace


def keeps_tensors(call: Callable[[], Any]) -> bool:
    """Whether a tensor made during `call` outlives it, as when a hook collects activations."""
    made: list[weakref.ref[Tensor]] = []
    with torch.no_grad(), _Functions(lambda _, new: made.extend(map(weakref.ref, tensors_in(new)))):
        call()
    return any(reference() is not None for reference in made)


def custom_functions(output: Any) -> set[str]:
    """The name of each `autograd.Function` in the graph under `output`."""
    pending = [tensor.grad_fn for tensor in tensors_in(output)]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return {
        type(node).__name__.removesuffix("Backward")
        for node in seen
        if isinstance(node, torch.autograd.function.BackwardCFunction)
    }
