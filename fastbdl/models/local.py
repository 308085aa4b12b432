"""Draws the outputs of a model's Linear layers in place of their weights, where that is exact.

A Linear layer that is applied once to one vector x, and whose weights serve nothing else, has
independent outputs N(mean x, std^2 x^2) under a fresh draw of those weights.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastbdl.models.layout import Layout
from fastbdl.models.tracing import tensors_in

# A narrower layer's weights cost less to draw than its second product.
_LEAST_INPUTS = 32


def _linear_arguments(func: Any, args: Any, kwargs: Any) -> tuple[Tensor, Tensor, Any] | None:
    """(x, weight, bias) of a call that applies a Linear layer to one vector."""
    if func is not F.linear or kwargs or args[0].numel() != args[1].shape[-1]:
        return None
    return args[0], args[1], args[2] if len(args) > 2 else None


class _Uses(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts, self.linears = Counter[int](), list[tuple[Tensor, Any]]()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts.update(map(id, tensors_in((args, kwargs))))
        if found := _linear_arguments(func, args, kwargs):
            self.linears.append(found[1:])
        return func(*args, **(kwargs or {}))


def find_layers(
    call: Callable[[list[Tensor]], Any], weights: list[Tensor]
) -> dict[int, int | None]:
    """For each such layer in call(weights), the positions of its weight and its bias."""
    with _Uses() as uses:
        call(weights)
    once = {id(w): i for i, w in enumerate(weights) if uses.counts[id(w)] == 1}
    return {
        once[id(weight)]: once.get(id(bias))
        for weight, bias in uses.linears
        if id(weight) in once and weight.ndim == 2 and weight.shape[1] >= _LEAST_INPUTS
        if bias is None or (id(bias) in once and bias.shape == weight.shape[:1])
    }


class _Drawing(TorchFunctionMode):
    def __init__(self, layers: dict[int, tuple[Any, ...]]) -> None:
        super().__init__()
        self._layers = layers

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) > 1 and id(args[1]) in self._layers:
            if _linear_arguments(func, args, kwargs):
                x, (mean, variance, normals) = args[0], self._layers.pop(id(args[1]))
                return F.linear(x, *mean) + F.linear(x * x, *variance).sqrt() * normals
        elif not any(tensor.is_meta for tensor in tensors_in((args, kwargs))):
            return func(*args, **(kwargs or {}))
        raise ValueError("the model must use its Linear layers in the same way for every row")


class LocalDraws:
    """A Gaussian over shorter vectors: each of `layers` has a normal an output, and no weights."""

    def __init__(
        self, layout: Layout, layers: dict[int, int | None], mean: Tensor, std: Tensor
    ) -> None:
        means, stds = layout.split(mean), layout.split(std)
        self._moments = {}
        # They hold no values, so nothing can read such a weight unnoticed.
        self._blanks: dict[int, Tensor] = {}
        for weight, bias in layers.items():
            own = [weight] if bias is None else [weight, bias]
            self._moments[weight] = [means[i] for i in own], [stds[i].square() for i in own]
            self._blanks |= {i: torch.empty_like(means[i], device="meta") for i in own}
            outputs = len(means[weight])
            for i in own:
                size = outputs if i == weight else 0
                means[i], stds[i] = mean.new_zeros(size), mean.new_ones(size)
        self._shapes = [part.shape for part in means]
        self.mean, self.std = (torch.cat([t.flatten() for t in parts]) for parts in (means, stds))

    def split(self, flat: Tensor) -> list[Tensor]:
        """The parts of (k, size) draws."""
        parts = flat.split([shape.numel() for shape in self._shapes], 1)
        return [p.view(len(flat), *shape) for p, shape in zip(parts, self._shapes, strict=True)]

    def run(self, call: Callable[[list[Tensor]], Tensor], parts: list[Tensor]) -> Tensor:
        """call(weights) for the network that one draw's parts stand for."""
        layers = {id(self._blanks[i]): (*both, parts[i]) for i, both in self._moments.items()}
        with _Drawing(layers):
            return call([self._blanks.get(i, part) for i, part in enumerate(parts)])
