"""Reads a chain of Linear layers from a trace, following each argument and each edge."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from fastbdl.backends.chain import Activation, Chain, Layer
from fastbdl.models.layout import Entry
from fastbdl.models.tracing import Operation, Trace

# These keep every value, and the row-major order of the values.
_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze", "clone", "alias"}
_ACTIVATIONS = {
    "relu": Activation.RELU,
    "leaky_relu": Activation.LEAKY_RELU,
    "tanh": Activation.TANH,
    "sigmoid": Activation.SIGMOID,
    "gelu": Activation.GELU,
    "silu": Activation.SILU,
}


class _Reader:
    """Accepts an operation only if it extends the chain from its newest value."""

    def __init__(self, x: Tensor, entries: dict[int, Entry]) -> None:
        self.layers: list[Layer] = []
        self.log_softmax = False
        self.newest = {id(x)}
        self._entries = entries
        self._transposed: dict[int, Entry] = {}

    def accept(self, operation: Operation) -> bool:
        name, args, result = operation.name.removesuffix("_"), operation.args, operation.result
        if name == "detach":
            return True  # Autograd's own bookkeeping. Any use of the result is refused.
        if not args or not isinstance(result, Tensor):
            return False
        if name in ("t", "permute", "transpose") and id(args[0]) in self._entries:
            self._transposed[id(result)] = self._entries[id(args[0])]
            return result.ndim == 2 and (name == "t" or result.stride() == args[0].stride()[::-1])
        if name in _RESHAPES and id(args[0]) in self.newest:
            self.newest.add(id(result))
            return result.dtype == args[0].dtype
        accepted = not self.log_softmax and self._extend(name, args, operation.kwargs)
        self.newest = {id(result)}
        return accepted

    def _extend(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if name in ("mm", "addmm") and not kwargs:
            return self._linear(*args[-2:]) and (name == "mm" or self._bias(args[0]))
        if not self.layers or id(args[0]) not in self.newest:
            return False
        last = self.layers[-1]
        ends_in_outputs = args[0].shape[-1:] == (last.outputs,)
        if name == "_log_softmax":
            self.log_softmax = ends_in_outputs and args[1] in (-1, args[0].ndim - 1)
            return self.log_softmax
        if last.activation != Activation.IDENTITY:
            return False
        if name == "add":
            return not kwargs and ends_in_outputs and last.bias is None and self._bias(args[1])
        if name not in _ACTIVATIONS:
            return False
        activation, argument = _ACTIVATIONS[name], 0.0
        if name == "leaky_relu":
            argument = float(args[1]) if len(args) > 1 else 0.01
        elif kwargs.get("approximate") == "tanh":
            activation = Activation.GELU_TANH
        self.layers[-1] = replace(last, activation=activation, argument=argument)
        return True

    def _linear(self, h: Tensor, transposed: Tensor) -> bool:
        entry = self._transposed.get(id(transposed))
        if entry is None or id(h) not in self.newest or entry.size == 0:
            return False
        outputs, inputs = entry.shape
        self.layers.append(Layer(inputs, outputs, entry.offset, None))
        # Another width means that a reshape moved values between rows.
        return len(self.layers) == 1 or self.layers[-2].outputs == inputs

    def _bias(self, bias: Any) -> bool:
        entry = self._entries.get(id(bias))
        if entry is None or entry.shape != (self.layers[-1].outputs,):
            return False
        self.layers[-1] = replace(self.layers[-1], bias=entry.offset)
        return True


def read_chain(
    trace: Trace, x: Tensor, weights: Sequence[Tensor], entries: Sequence[Entry]
) -> Chain | str:
    """The chain that the trace computes from `x` and `weights`, or why it is not one."""
    reader = _Reader(x, dict(zip(map(id, weights), entries, strict=True)))
    for operation in trace.operations:
        if not reader.accept(operation):
            return f"its {operation.name} does not extend a chain of trainable Linear layers"
    if not reader.layers or id(trace.output) not in reader.newest:
        return "its output is not that of a chain of Linear layers"
    return Chain(tuple(reader.layers), reader.log_softmax)
