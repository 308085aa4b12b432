"""Describes a chain of Linear layers over a flat weight vector; `csrc/chain.h` mirrors it."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor


class Activation(IntEnum):
    """An elementwise function. Each gives NaN for NaN."""

    IDENTITY = 0
    RELU = 1
    LEAKY_RELU = 2
    TANH = 3
    SIGMOID = 4
    GELU = 5
    GELU_TANH = 6
    SILU = 7


_FUNCTIONS = {
    Activation.IDENTITY: lambda z, _: z,
    Activation.RELU: lambda z, _: torch.relu(z),
    Activation.LEAKY_RELU: F.leaky_relu,
    Activation.TANH: lambda z, _: torch.tanh(z),
    Activation.SIGMOID: lambda z, _: torch.sigmoid(z),
    Activation.GELU: lambda z, _: F.gelu(z),
    Activation.GELU_TANH: lambda z, _: F.gelu(z, approximate="tanh"),
    Activation.SILU: lambda z, _: F.silu(z),
}


@dataclass(frozen=True)
class Layer:
    """h -> activation(h W^T + b).

    W is (outputs, inputs), row by row from index `weight` of the flat vector; b starts at index
    `bias`. `argument` is LeakyReLU's slope, of either sign, and 0 for the other activations.
    """

    inputs: int
    outputs: int
    weight: int
    bias: int | None
    activation: Activation = Activation.IDENTITY
    argument: float = 0.0

    def split(self, flat: Tensor) -> tuple[Tensor, Tensor | None]:
        """Views of W (..., outputs, inputs) and b (..., outputs) in flat vectors (..., d)."""
        weight = flat.narrow(-1, self.weight, self.outputs * self.inputs)
        bias = None if self.bias is None else flat.narrow(-1, self.bias, self.outputs)
        return weight.unflatten(-1, (self.outputs, self.inputs)), bias

    def activate(self, z: Tensor) -> Tensor:
        return _FUNCTIONS[self.activation](z, self.argument)


@dataclass(frozen=True)
class Chain:
    """Layers applied in turn to each row, then a log-softmax over the outputs if `log_softmax`.

    The layers may lie in any order in the flat vector, leave parts of it unused, and share a weight
    or a bias. Two of these blocks are either the same or disjoint.
    """

    layers: tuple[Layer, ...]
    log_softmax: bool = False

    @cached_property
    def inputs(self) -> int:
        return self.layers[0].inputs

    @cached_property
    def outputs(self) -> int:
        return self.layers[-1].outputs

    @cached_property
    def shares_weights(self) -> bool:
        """Whether a weight or a bias serves more than one layer."""
        starts = [layer.weight for layer in self.layers]
        starts += [layer.bias for layer in self.layers if layer.bias is not None]
        return len(set(starts)) < len(starts)

    @cached_property
    def table(self) -> Tensor:
        """The layers as C++ takes them: one CPU float64 row each, with -1 for no bias."""
        rows = [
            [
                x.inputs,
                x.outputs,
                x.weight,
                -1 if x.bias is None else x.bias,
                x.activation,
                x.argument,
            ]
            for x in self.layers
        ]
        return torch.tensor(rows, dtype=torch.float64, device="cpu")
