"""The primitives over two blocks of particles in C++. `reference/blocks.py` defines them."""

from itertools import product

import torch
from torch import Tensor

from fastbdl.backends.native import run

_RUN = 2**14  # rows whose tiles are added one after another in float32


def cross_forces(
    x: Tensor,
    x_score: Tensor,
    y: Tensor,
    y_score: Tensor,
    lengthscale: Tensor,
    kernel: str,
    scale: float,
    x_out: Tensor,
    y_out: Tensor,
) -> None:
    law = lengthscale.item(), kernel == "imq", scale
    if max(len(x), len(y)) <= _RUN:
        run("cross_forces", x, x_score, y, y_score, *law, x_out, y_out)
        return
    sides = (x, x_score, x_out), (y, y_score, y_out)
    runs = (zip(*(tensor.split(_RUN) for tensor in side), strict=True) for side in sides)
    for (*left, left_out), (*right, right_out) in product(*runs):
        on_left, on_right = torch.zeros_like(left_out), torch.zeros_like(right_out)
        run("cross_forces", *left, *right, *law, on_left, on_right)
        left_out += on_left
        right_out += on_right


def bracket_distances(x: Tensor, y: Tensor | None, low: float, high: float) -> tuple[int, Tensor]:
    room = x.new_empty(len(x) * len(x if y is None else y))  # Pages that stay unwritten are free.
    below, inside = run("bracket_distances", x, y, low, high, room)
    return below, room[:inside].clone()
