"""Runs particles over data in bounded memory, and reduces their outputs as Push's modes do."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastbdl.models.data import Rows, as_rows, split_batch
from fastbdl.models.layout import required_inputs
from fastbdl.models.particles import Particles
from fastbdl.models.routes import InputError
from fastbdl.models.tracing import tensors_in
from fastbdl.ops.checks import working
from fastbdl.svgd.likelihoods import NORMALISED, PROBABILITY, SIGMOID

# The values that one particle's forward pass may write for a block of rows, and all their outputs.
_BLOCK_VALUES = 2**22


def read(data: Any) -> Rows:
    return as_rows(data, distinct=False)


def predict(
    particles: Particles, rows: Rows, flat: Tensor | None = None
) -> Iterator[tuple[Any, Any, Any]]:
    """For each block of rows: the inputs, the outputs (n, rows, ...) in eval mode, the targets.

    `flat` takes the place of the particles' weights.
    """
    model, flat = particles.model, particles.flat.detach() if flat is None else flat

    def take(index: Tensor | slice) -> tuple[Any, Any]:
        columns = rows.columns(index)
        is_row_of_inputs = isinstance(columns, list | tuple) and len(columns) > 1
        if is_row_of_inputs and len(columns) == len(required_inputs(model.layout.module)):
            return (
                (columns[0], columns[1])
                if isinstance(columns[0], list | tuple | dict)
                else (columns, None)
            )
        return split_batch(columns)

    def run(call: Callable[[Tensor, Any], Any], x: Any, start: int, count: int) -> tuple[Any, bool]:
        """The call's result on a block, and whether its one row had to be given twice."""
        try:
            return call(flat, x), False
        except InputError:
            if count > 1:
                raise
        # A squeeze() in the model has taken the rows' dimension.
        return call(flat, take(torch.tensor([start, start], device="cpu"))[0]), True

    few = min(len(rows), rows.block or 8)
    with model.evaluating():
        plan = run(model.plan, take(slice(few))[0], 0, few)[0]
        values = max(plan.values, len(flat) * sum(t.numel() for t in tensors_in(plan.output)), 1)
        size = rows.block or max(few, _BLOCK_VALUES * few // values)
        for start in range(0, len(rows), size):
            x, y = take(slice(start, start + size))
            count = min(size, len(rows) - start)
            with torch.no_grad():
                outputs, is_doubled = run(model.forward, x, start, count)
            if is_doubled:
                outputs = tree_map_only(Tensor, lambda tensor: tensor[:, :1], outputs)
            elif count == 1 and isinstance(outputs, Tensor) and outputs.shape[1:2] != (1,):
                outputs = outputs[:, None]  # A final squeeze() has taken the rows' dimension.
            yield x, outputs, y


def class_log_probs(outputs: Tensor, link: str | None) -> Tensor:
    """(B, n, ..., C) from outputs (B, n, C, ...). A binary output becomes two classes."""
    if outputs.ndim == 3 and outputs.shape[2] == 1:
        outputs = outputs[..., 0]
    if link == PROBABILITY:
        return torch.stack([torch.log1p(-outputs), outputs.log()], -1)
    if link == SIGMOID or outputs.ndim == 2:
        return torch.stack([F.logsigmoid(-outputs), F.logsigmoid(outputs)], -1)
    return (outputs.log() if link == NORMALISED else outputs).movedim(2, -1).log_softmax(-1)


def _std(values: Tensor) -> Tensor:
    """In two passes: torch's one-pass `std` can take as long as a small network's forward pass."""
    wide = working(values)
    squares = (wide - wide.mean(1, keepdim=True)).square_().sum(1)
    return squares.div_(values.shape[1] - 1).sqrt_().to(values.dtype)


def _prob(outputs: Tensor, link: str | None) -> Tensor:
    return class_log_probs(outputs, link).exp()


# Each maps outputs (B, n, ...), and what the loss says about them, to a result.
Mode = Callable[[Tensor, str | None], Tensor]
_REGRESSION: dict[str, Mode] = {
    "mean": lambda outputs, _: outputs.mean(1),
    "median": lambda outputs, _: outputs.median(1).values,
    "min": lambda outputs, _: outputs.amin(1),
    "max": lambda outputs, _: outputs.amax(1),
    "std": lambda outputs, _: _std(outputs),
    "pred": lambda outputs, _: outputs,
}
_CLASSIFICATION: dict[str, Mode] = {
    "mean_prob": lambda outputs, link: _prob(outputs, link).mean(1),
    "logits": lambda outputs, _: outputs,
    "prob": _prob,
    "std": lambda outputs, link: _std(_prob(outputs, link)),
    "mode": lambda outputs, link: class_log_probs(outputs, link).argmax(-1).mode(1).values,
}


def select_modes(mode: str | Sequence[str] | None, f_reg: bool, particles: int) -> dict[str, Mode]:
    table = _REGRESSION if f_reg else _CLASSIFICATION
    names = list(table)[:1] if mode is None else [mode] if isinstance(mode, str) else list(mode)
    if not names or not all(name in table for name in names):
        raise ValueError(f"mode must be among {tuple(table)} for f_reg={f_reg}, got {mode!r}")
    if "std" in names and particles == 1:
        raise ValueError('mode "std" needs at least two particles, got one')
    return {name: table[name] for name in names}
