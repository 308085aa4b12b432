"""The pairwise primitives in C++. `reference/pairwise.py` defines them."""

import torch
from torch import Tensor

from fastbdl.backends.native import run
from fastbdl.backends.reference.pairwise import usable_lengthscale as usable_lengthscale


def _number(lengthscale: Tensor | None) -> float | None:
    return None if lengthscale is None else lengthscale.item()


def pair_matrix(x: Tensor, y: Tensor | None, lengthscale: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape[0], (x if y is None else y).shape[0])
    run("pair_matrix", x, y, _number(lengthscale), out)
    return out


def pair_gradient(
    x: Tensor, y: Tensor | None, lengthscale: Tensor | None, matrix: Tensor, grad: Tensor
) -> Tensor:
    out = torch.empty_like(x)
    run("pair_gradient", x, y, _number(lengthscale), matrix, grad, out)
    return out


def median_distance(x: Tensor, distances: Tensor | None) -> Tensor:
    return torch.scalar_tensor(run("median_distance", x, distances), dtype=x.dtype, device=x.device)


def direction(
    x: Tensor,
    score: Tensor,
    lengthscale: Tensor,
    kernel: str,
    distances: Tensor | None,
    out: Tensor,
) -> None:
    run("direction", x, score, lengthscale.item(), kernel == "imq", distances, out)


def stein_sum(
    x: Tensor, score: Tensor, lengthscale: Tensor, kernel: str, distances: Tensor | None
) -> Tensor:
    total = run("stein_sum", x, score, lengthscale.item(), kernel == "imq", distances)
    return torch.scalar_tensor(total, dtype=torch.float64, device=x.device)
