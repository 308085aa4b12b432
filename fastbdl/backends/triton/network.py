"""Runs the kernels of `layers.py` on one block of particles and rows, and owns their buffers."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from fastbdl.backends.chain import Chain
from fastbdl.backends.triton import layers
from fastbdl.backends.triton.launching import (
    PROGRAMS,
    WORKSPACE,
    ceil_div,
    launch,
    pick,
    split_span,
)

VECTOR = layers.VECTOR.value
_FUSED_WEIGHTS = 2**17  # one program gets through this many in about the time of a few launches
_LEAST_SPAN, _MOST_SPAN = 512, 4096  # rows in one sum of a gradient


@dataclass(frozen=True)
class Plan:
    """A chain as the kernels take it."""

    chain: Chain
    table: Tensor
    width: int  # of a row of the buffers
    place: int  # of the last layer's outputs in it
    units: int  # the outputs of all the layers
    widest: int
    used: int  # entries of the flat vector, counted once for each layer that uses them
    aligned: bool

    def blocks(self, n: int, rows: int) -> Iterator[tuple[slice, slice]]:
        """Ranges of particles and rows whose buffers each fit the workspace."""
        height = min(rows, max(1, WORKSPACE // self.width))
        count = max(1, WORKSPACE // (self.width * height))
        for i in range(0, n, count):
            for row in range(0, rows, height):
                yield slice(i, i + count), slice(row, row + height)


@cache  # Never evicted, because a CUDA graph may hold the table's address.
def plan(chain: Chain, device: torch.device) -> Plan:
    rows, source, place, unit, used = [], 0, 0, 0, 0
    for layer in chain.layers:
        fields = vars(layer) | {
            "bias": -1 if layer.bias is None else layer.bias,
            "source": source,
            "place": place,
            "unit": unit,
            "kind": int(layer.activation),
            "argument": struct.unpack("i", struct.pack("f", layer.argument))[0],
        }
        rows.append([fields[name] for name in layers.FIELDS])
        source, place = place, place + VECTOR * ceil_div(layer.outputs, VECTOR)
        unit += layer.outputs
        used += layer.outputs * (layer.inputs + (layer.bias is not None))
    return Plan(
        chain,
        torch.tensor(rows, dtype=torch.int64, device=device),
        width=place,
        place=source,
        units=unit,
        widest=max(layer.outputs for layer in chain.layers),
        used=used,
        aligned=not any(layer.inputs % VECTOR or layer.weight % VECTOR for layer in chain.layers),
    )


class Sweep:
    """A forward pass of (n, d) weights over (rows, inputs) or (n, rows, inputs), and its backward.

    With a (d,) `variance` and (n, units, rows) `noise`, the layers' sums are drawn.
    """

    def __init__(
        self,
        plan: Plan,
        weights: Tensor,
        x: Tensor,
        variance: Tensor | None = None,
        noise: Tensor | None = None,
        *,
        training: bool = False,
    ) -> None:
        self.plan, self.weights, self.x, self.variance = plan, weights, x, variance
        self.n, self.rows = len(weights), x.shape[-2]
        values = x.new_empty(self.n, self.rows, plan.width)
        deltas = torch.empty_like(values) if training else None
        ratios = torch.empty_like(values) if training and variance is not None else None
        self.buffers = values, deltas, ratios
        self.outputs = values.narrow(2, plan.place, plan.chain.outputs)
        job = "layers" if variance is None else "drawn_layers"
        self.setting = pick(job, plan.widest)

        x_step, step = x.stride(0) if x.ndim == 3 else 0, weights.stride(0)
        units = 0 if noise is None else noise.stride(0) // self.rows
        align = VECTOR if plan.aligned and step % VECTOR == 0 else 1
        for grid, first, last in self._launches(0):
            launch(
                layers.forward, grid, *self.buffers, x, weights, variance, noise, plan.table,
                first, last, self.rows, plan.width, x_step, step, units,
                ALIGN=align, **self.setting,
            )  # fmt: skip

    def _launches(self, lag: int) -> list[tuple[tuple[int, int], int, int]]:
        """Grids and ranges of layers, where layer i fills the units of layer i - lag."""
        chain = self.plan.chain.layers
        programs = self.n * ceil_div(self.rows, self.setting["ROWS"])
        if len(chain) > lag and (programs >= PROGRAMS or self.plan.used <= _FUSED_WEIGHTS):
            return [((programs, 1), lag, len(chain) - 1)]
        tiles = [ceil_div(layer.outputs, self.setting["UNITS"]) for layer in chain]
        return [((programs, min(tiles[i - lag], PROGRAMS)), i, i) for i in range(lag, len(chain))]

    def backward(self, upstream: Tensor) -> None:
        """Take the gradient in `outputs` back to every layer's sums."""
        deltas = self.buffers[1]
        assert deltas is not None
        deltas.narrow(2, self.plan.place, self.plan.chain.outputs).mul_(upstream)
        for grid, first, last in reversed(self._launches(1)):
            launch(
                layers.backward, grid, *self.buffers, self.weights, self.variance, self.plan.table,
                first, last, self.rows, self.plan.width, self.weights.stride(0), **self.setting,
            )  # fmt: skip

    def write_gradient(self, grad: Tensor, *, add: bool = False, of_variance: bool = False) -> None:
        """After `backward`: set the (n, d) `grad` to the weights' gradient, or add that to it."""
        chain, d, setting = self.plan.chain, grad.shape[1], pick("weight_gradients")
        tile = setting["TILE"]
        tiles = [ceil_div(x.inputs, tile) * ceil_div(x.outputs, tile) for x in chain.layers]
        span = split_span(self.rows, self.n * sum(tiles), _LEAST_SPAN, _MOST_SPAN)
        splits = ceil_div(self.rows, span)
        parts = grad if splits == 1 else grad.new_empty(splits, self.n, d)
        adding = add and splits == 1
        if not adding and (chain.shares_weights or self.plan.used < d):
            parts.zero_()
        if chain.shares_weights:
            grids = [(self.n * count, 1, splits) for count in tiles]
        else:
            grids = [(self.n * max(tiles), len(tiles), splits)]
        values, deltas, ratios = self.buffers
        for first, grid in enumerate(grids):
            launch(
                layers.weight_gradients, grid, values, deltas, ratios if of_variance else None,
                self.x, self.plan.table, parts, first, self.rows, self.plan.width, self.n, d, span,
                int(adding or chain.shares_weights), **setting,
            )  # fmt: skip
        if splits > 1 and add:
            grad += parts.sum(0)
        elif splits > 1:
            torch.sum(parts, 0, out=grad)
