"""The pairwise primitives in Triton. `reference/pairwise.py` defines them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastbdl.backends.triton.distances import fill_matrix
from fastbdl.backends.triton.forces import CHUNKS, direct_forces, few_forces, product_forces
from fastbdl.backends.triton.launching import (
    SETTINGS,
    WORKSPACE,
    ceil_div,
    launch,
    pick,
    split_span,
)
from fastbdl.backends.triton.median import median_distance
from fastbdl.backends.triton.tiles import DIRECT_COLUMNS

__all__ = ["direction", "median_distance", "pair_gradient", "pair_matrix", "stein_sum"]

_LEAST_SPAN = 256
_LEAST_COLUMNS = 128
_FEW = max(SETTINGS["few_forces"])
_PANEL_STEP = max(SETTINGS["gram"])


class _Pairs(NamedTuple):
    """The kernels' first arguments; `forces.py` says what each law reads."""

    x: Tensor
    y: Tensor
    score: Tensor | None
    lengthscale: Tensor | None
    matrix: Tensor | None
    grad: Tensor | None = None


def _forces(
    pairs: _Pairs, law: str, first: int | None, out: Tensor | None, scale: float = 1.0
) -> Tensor:
    """The forces into `out` or, with none, the Stein sum. x is y from row `first`, if given."""
    x = pairs.x
    (n, d), m = x.shape, len(pairs.y)
    matrix_strides = (0, 0) if pairs.matrix is None else pairs.matrix.stride()
    strides = (*matrix_strides, *((0, 0) if pairs.grad is None else pairs.grad.stride()))
    sizes: tuple[object, ...] = (n, m, d, *strides, int(first is not None), scale)
    if d <= DIRECT_COLUMNS:
        kernel, setting = direct_forces, pick("direct_forces", d)
        programs, splits = ceil_div(n, setting["ROWS"]), 1
    elif max(n, m) <= _FEW:
        kernel, setting = few_forces, pick("few_forces", max(n, m))
        span = split_span(d, 1, _LEAST_COLUMNS, CHUNKS.value * setting["COLUMNS"])
        programs, splits, sizes = ceil_div(d, span), 1, (*sizes, span)
    else:
        kernel, setting = product_forces, pick("product_forces", d)
        programs = ceil_div(n, setting["ROWS"]) * ceil_div(d, setting["COLUMNS"])
        span = split_span(m, programs, _LEAST_SPAN, CHUNKS.value * setting["DEPTH"])
        splits, sizes = ceil_div(m, span), (*sizes, span, first or 0)
    if out is None:
        parts = x.new_empty(splits * programs, dtype=torch.float64)
    else:
        parts = out if splits == 1 else x.new_empty(splits, n, d)
    launch(kernel, (programs, splits), *pairs, parts, *sizes, LAW=law, STEIN=out is None, **setting)
    if out is None:
        return parts.sum()
    return out if splits == 1 else torch.sum(parts, 0, out=out)


def _panels(
    x: Tensor, score: Tensor, lengthscale: Tensor, distances: Tensor | None
) -> Iterator[tuple[int, _Pairs]]:
    """Ranges of rows against all the particles. Each overwrites the distances of the last."""
    n, d = x.shape
    height = max(1, WORKSPACE // (n * _PANEL_STEP)) * _PANEL_STEP
    if d <= DIRECT_COLUMNS:
        yield 0, _Pairs(x, x, score, lengthscale, None)
    elif distances is not None or n <= height:
        matrix = pair_matrix(x, None, None) if distances is None else distances
        yield 0, _Pairs(x, x, score, lengthscale, matrix)
    else:
        panel = x.new_empty(height, n)
        for first in range(0, n, height):
            rows = x[first : first + height]
            matrix = fill_matrix(rows, x, None, panel[: len(rows)], first)
            yield first, _Pairs(rows, x, score, lengthscale, matrix)


def pair_matrix(x: Tensor, y: Tensor | None, lengthscale: Tensor | None) -> Tensor:
    return fill_matrix(x, y, lengthscale, x.new_empty(len(x), len(x if y is None else y)))


def pair_gradient(
    x: Tensor, y: Tensor | None, lengthscale: Tensor | None, matrix: Tensor, grad: Tensor
) -> Tensor:
    pairs = _Pairs(x, x if y is None else y, None, lengthscale, matrix, grad)
    law = "distances" if lengthscale is None else "kernel"
    return _forces(pairs, law, 0 if y is None else None, torch.empty_like(x))


def direction(
    x: Tensor,
    score: Tensor,
    lengthscale: Tensor,
    kernel: str,
    distances: Tensor | None,
    out: Tensor,
) -> None:
    for first, pairs in _panels(x, score, lengthscale, distances):
        _forces(pairs, kernel, first, out[first : first + len(pairs.x)], 1 / len(x))


def stein_sum(
    x: Tensor, score: Tensor, lengthscale: Tensor, kernel: str, distances: Tensor | None
) -> Tensor:
    panels = _panels(x, score, lengthscale, distances)
    return torch.stack([_forces(pairs, kernel, first, None) for first, pairs in panels]).sum()
