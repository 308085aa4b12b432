"""The pairwise primitives in Triton. `reference/pairwise.py` defines them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbdl.backends.triton.distances import fill_matrix
from fastbdl.backends.triton.forces import CHUNKS, direct_forces, few_forces, product_forces
from fastbdl.backends.triton.launching import (
    SETTINGS,
    WORKSPACE,
    Setting,
    beside,
    ceil_div,
    launch,
    pick,
    split_span,
)
from fastbdl.backends.triton.median import median_distance, usable_lengthscale
from fastbdl.backends.triton.tiles import DIRECT_COLUMNS

__all__ = [
    "direction",
    "median_distance",
    "pair_gradient",
    "pair_matrix",
    "stein_sum",
    "usable_lengthscale",
]

_LEAST_SPAN = 256
_LEAST_COLUMNS = 128
_LEAST_DRAFT = 2**29  # multiply-adds that take longer than a second launch
_PANEL_STEP = max(SETTINGS["gram"])


class Pairs(NamedTuple):
    """The kernels' first arguments; `forces.py` says what each law reads."""

    x: Tensor
    y: Tensor
    score: Tensor | None
    lengthscale: Tensor | None
    matrix: Tensor | None
    grad: Tensor | None = None


class _Launch(NamedTuple):
    kernel: Any
    programs: int  # for each split
    setting: Setting
    arguments: tuple[Any, ...] = ()  # after those that the kernels share


def _plan(pairs: Pairs, first: int | None, law: str, stein: bool) -> tuple[list[_Launch], int]:
    """The launches that suit these sizes, and the number of splits of the sum over y."""
    x = pairs.x
    (n, d), m = x.shape, pairs.y.shape[0]
    if d <= DIRECT_COLUMNS:
        setting = pick("direct_forces", x, d)
        return [_Launch(direct_forces, ceil_div(n, setting["ROWS"]), setting)], 1
    setting = pick("few_forces", x, max(n, m))
    is_apart = first is None and pairs.score is not None
    if max(n, m) <= setting["TILE"] and not is_apart:
        span = split_span(d, 1, _LEAST_COLUMNS, CHUNKS.value * setting["COLUMNS"])
        return [_Launch(few_forces, ceil_div(d, span), setting, (span,))], 1
    setting = pick("product_forces", x)
    drafting = law == "rbf" and not stein and d > setting["COLUMNS"] and n * m * d >= _LEAST_DRAFT
    settings = [pick("draft_forces", x), setting] if drafting else [setting]
    down = ceil_div(n, setting["ROWS"])
    programs = [down * ceil_div(d, each["COLUMNS"]) for each in settings]
    span = split_span(m, programs[0], _LEAST_SPAN, CHUNKS.value * setting["DEPTH"])
    splits = ceil_div(m, span)
    rest = span, m if is_apart else first or 0, x.new_empty(splits, down) if drafting else None
    launches = zip(programs, settings, strict=True)
    return [_Launch(product_forces, count, each, rest) for count, each in launches], splits


def sum_forces(
    pairs: Pairs, law: str, first: int | None, out: Tensor | None, scale: float = 1.0
) -> Tensor:
    """The forces into `out` or, with none, the Stein sum. x is y from row `first`, if given."""
    x = pairs.x
    (n, d), m = x.shape, len(pairs.y)
    matrix_strides = (0, 0) if pairs.matrix is None else pairs.matrix.stride()
    strides = (*matrix_strides, *((0, 0) if pairs.grad is None else pairs.grad.stride()))
    sizes = (n, m, d, *strides, int(first is not None), scale)

    launches, splits = _plan(pairs, first, law, out is None)
    if out is None:
        parts = x.new_empty(splits * launches[0].programs, dtype=torch.float64)
    else:
        parts = out if splits == 1 else x.new_empty(splits, n, d)
    for kernel, programs, setting, rest in launches:
        arguments = (*pairs, parts, *sizes, *rest)
        launch(kernel, (programs, splits), *arguments, LAW=law, STEIN=out is None, **setting)
    if out is None:
        return parts.sum()
    return out if splits == 1 else torch.sum(parts, 0, out=out)


def _panels(
    x: Tensor, score: Tensor, lengthscale: Tensor, distances: Tensor | None
) -> Iterator[tuple[int, Pairs]]:
    """Ranges of rows against all the particles. Each overwrites the distances of the last."""
    n, d = x.shape
    height = max(1, WORKSPACE // (n * _PANEL_STEP)) * _PANEL_STEP
    lengthscale = beside(lengthscale, x)
    if d <= DIRECT_COLUMNS:
        yield 0, Pairs(x, x, score, lengthscale, None)
    elif distances is not None or n <= height:
        matrix = pair_matrix(x, None, None) if distances is None else distances
        yield 0, Pairs(x, x, score, lengthscale, matrix)
    else:
        panel = x.new_empty(height, n)
        for first in range(0, n, height):
            rows = x[first : first + height]
            matrix = fill_matrix(rows, x, None, panel[: len(rows)], first)
            yield first, Pairs(rows, x, score, lengthscale, matrix)


def pair_matrix(x: Tensor, y: Tensor | None, lengthscale: Tensor | None) -> Tensor:
    out = x.new_empty(len(x), len(x if y is None else y))
    return fill_matrix(x, y, beside(lengthscale, x), out)


def pair_gradient(
    x: Tensor, y: Tensor | None, lengthscale: Tensor | None, matrix: Tensor, grad: Tensor
) -> Tensor:
    pairs = Pairs(x, x if y is None else y, None, beside(lengthscale, x), matrix, grad)
    law = "distances" if lengthscale is None else "kernel"
    return sum_forces(pairs, law, 0 if y is None else None, torch.empty_like(x))


def direction(
    x: Tensor,
    score: Tensor,
    lengthscale: Tensor,
    kernel: str,
    distances: Tensor | None,
    out: Tensor,
) -> None:
    for first, pairs in _panels(x, score, lengthscale, distances):
        sum_forces(pairs, kernel, first, out[first : first + len(pairs.x)], 1 / len(x))


def stein_sum(
    x: Tensor, score: Tensor, lengthscale: Tensor, kernel: str, distances: Tensor | None
) -> Tensor:
    panels = _panels(x, score, lengthscale, distances)
    return torch.stack([sum_forces(pairs, kernel, first, None) for first, pairs in panels]).sum()
