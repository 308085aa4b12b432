"""Runs the kernels of `layers.py` on one block of particles and rows, and owns their buffers."""

import struct
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from fastbdl.backends.chain import Chain
from fastbdl.backends.triton import launching, layers
from fastbdl.backends.triton.launching import (
    PROGRAMS,
    SETTINGS,
    WORKSPACE,
    ceil_div,
    launch,
    pick,
    split_span,
)

VECTOR = layers.VECTOR.value
_FUSED_WEIGHTS = 2**17  # one program gets through this many in about the time of a few launches
_NARROW_OUTPUTS = min(each["LAST_UNITS"] for each in SETTINGS["narrow_layers"].values())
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

    def is_narrow(self, like: Tensor, drawn: bool, training: bool) -> bool:
        """Whether a tile of rows can go from layer to layer in registers."""
        return (
            len(self.chain.layers) > 1
            and self.widest <= max(SETTINGS["narrow_layers"])
            and self.chain.outputs <= _NARROW_OUTPUTS
            and not (drawn and training)
            and launching.is_hopper(like.device)
        )

    def blocks(self, weights: Tensor, rows: int, training: bool) -> list[tuple[slice, slice]]:
        """Ranges of particles and rows whose buffers each fit the workspace."""
        is_brief = not training and self.is_narrow(weights, False, False)
        width = self.width - self.place * is_brief
        height = min(rows, max(1, WORKSPACE // width))
        count = max(1, WORKSPACE // (width * height))
        return [
            (slice(i, i + count), slice(row, row + height))
            for i in range(0, weights.shape[0], count)
            for row in range(0, rows, height)
        ]


class Head(NamedTuple):
    """What to do with the outputs; `heads.py` lists the kinds. Tensors may lead with particles."""

    kind: str | None = None
    target: Tensor | None = None
    log_softmax: bool = False
    share: float = 1.0
    counts: Tensor | None = None


_NO_HEAD = Head()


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

    With a (d,) `variance` and (n, units, rows) `noise`, the layers' sums are drawn. A head that
    gives a gradient is followed by the backward pass at once, and leaves its loss in `losses`.
    """

    def __init__(
        self,
        plan: Plan,
        weights: Tensor,
        x: Tensor,
        head: Head = _NO_HEAD,
        variance: Tensor | None = None,
        noise: Tensor | None = None,
        *,
        training: bool = False,
    ) -> None:
        self.plan, self.weights, self.x, self.head = plan, weights, x, head
        self.variance, self.noise = variance, noise
        self.n, self.rows = weights.shape[0], x.shape[-2]
        narrow = plan.is_narrow(x, variance is not None, training)
        job = "narrow_layers" if narrow else "layers" if variance is None else "drawn_layers"
        self.setting = pick(job, x, plan.widest)
        self.place = 0 if narrow and not training else plan.place
        self.width = plan.width - plan.place + self.place
        values = x.new_empty((self.n, self.rows, self.width))
        deltas = torch.empty_like(values) if training else None
        ratios = torch.empty_like(values) if training and variance is not None else None
        self.buffers = values, deltas, ratios
        down = ceil_div(self.rows, self.setting["ROWS"])
        self.programs, self.losses = self.n * down, None
        if head.kind in ("squared error", "cross-entropy"):
            self.losses = x.new_empty((self.n, down))

        last = len(plan.chain.layers) - 1
        self.is_fused = narrow or self.programs >= PROGRAMS or plan.used <= _FUSED_WEIGHTS
        top = last if training and head.kind else 0
        if self.is_fused and last:
            self._launch(1, 0, last, 1, top, 1)
            return
        for i in range(last + 1):
            sharers = self._sharers(i)
            self._launch(sharers, i, i, int(i == last and sharers == 1), 0, 1)
        if head.kind and sharers > 1:
            self._launch(1, last + 1, last, 1, 0, 1)
        self._back(top)

    @property
    def outputs(self) -> Tensor:
        return self.buffers[0].narrow(2, self.place, self.plan.chain.outputs)

    def _sharers(self, layer: int) -> int:
        """How many programs share the units that a layer puts out."""
        return min(ceil_div(self.plan.chain.layers[layer].outputs, self.setting["UNITS"]), PROGRAMS)

    def _launch(self, sharers: int, *stages: int) -> None:
        x, head, step = self.x, self.head, self.weights.stride(0)
        x_step, x_row = x.stride(0) if x.ndim == 3 else 0, x.stride(-2)
        units = 0 if self.noise is None else self.noise.stride(0) // self.rows
        target, result = head.target, head.counts if self.losses is None else self.losses
        launch(
            layers.sweep, (self.programs, sharers),
            *self.buffers, x, self.weights, self.variance, self.noise, self.plan.table,
            target, result, *stages, self.rows, self.width, units, head.share, x_step, x_row, step,
            target.stride(0) if target is not None and target.ndim == 3 else 0,
            0 if result is None else result.stride(0),
            HEAD=head.kind, LOG_SOFTMAX=head.log_softmax,
            ALIGN=VECTOR if self.plan.aligned and (step | x_step | x_row) % VECTOR == 0 else 1,
            **self.setting,
        )  # fmt: skip

    def _back(self, top: int) -> None:
        for i in range(top, 0, -1):
            self._launch(self._sharers(i - 1), 1, 0, 0, i, i)

    def backward(self, upstream: Tensor) -> None:
        """With no head: take the gradient in `outputs` back to every layer's sums."""
        deltas, last = self.buffers[1], len(self.plan.chain.layers) - 1
        assert deltas is not None
        deltas.narrow(2, self.place, self.plan.chain.outputs).mul_(upstream)
        if self.is_fused and last:
            self._launch(1, 1, 0, 0, last, 1)
        else:
            self._back(last)

    def write_gradient(self, grad: Tensor, *, add: bool = False, of_variance: bool = False) -> None:
        """After `backward`: set the (n, d) `grad` to the weights' gradient, or add that to it."""
        chain, d, setting = self.plan.chain, grad.shape[1], pick("weight_gradients", grad)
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
