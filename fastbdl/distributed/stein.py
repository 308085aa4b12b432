"""The SVGD direction of particles that are spread over the ranks."""

import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from fastbdl import ops
from fastbdl.backends import pairwise
from fastbdl.distributed import columns, rows
from fastbdl.distributed.ranks import Group, Ranks
from fastbdl.distributed.shards import Shards
from fastbdl.ops.checks import check_floats, in_dtype_of, working
from fastbdl.ops.particles import (
    Lengthscale,
    as_lengthscale,
    check_kernel,
    check_like_particles,
    median_rule,
    stored_distances,
)

# The multiply-adds and the values up to which the whole direction takes no longer than the
# messages that would divide it.
_GATHERED_ON_CPU, _GATHERED_ON_GPU = (2**28, 2**17), (2**34, 2**22)

Method = Callable[
    [Shards, Tensor, Tensor, Tensor | None, str, Tensor], tuple[Tensor, Tensor | None]
]


def _gathered(
    shards: Shards, x: Tensor, score: Tensor, lengthscale: Tensor | None, kernel: str, out: Tensor
) -> tuple[Tensor, Tensor | None]:
    both = shards.gather(torch.stack([x, score], 1))
    x, score = (part.contiguous() for part in both.unbind(1))
    distances, whole = stored_distances(x), torch.empty_like(x)
    if lengthscale is None:
        lengthscale = median_rule(x, distances)
    pairwise.direction(x, score, lengthscale, kernel, distances, whole)
    out.copy_(whole[shards.own.start : shards.own.stop])
    return lengthscale, distances


def method_for(shards: Shards, x: Tensor) -> Method:
    """What writes this rank's rows of the direction, given contiguous working tensors.

    It returns the lengthscale, and all the squared distances if it stored them.
    """
    n, d = shards.total, x.shape[1]
    work, values = _GATHERED_ON_CPU if x.is_cpu else _GATHERED_ON_GPU
    if n * n * (d + 16) <= work and n * d <= values:
        return _gathered
    return columns.direction if columns.suits(shards, d) else rows.direction


def _default_group() -> Group:
    if dist.is_available() and dist.is_initialized():
        return dist.group.WORLD
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError(
            f"this is one of {os.environ['WORLD_SIZE']} processes, but there is no process group: "
            "call torch.distributed.init_process_group() first"
        )
    return None


class _Direction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shards: Shards, x: Tensor, score: Tensor, lengthscale: Tensor | None, kernel: str
    ) -> Tensor:
        x, score = x.detach().contiguous(), score.detach().contiguous()
        out = torch.empty_like(x)
        with torch.autocast(x.device.type, enabled=False):
            method_for(shards, x)(shards, x, score, lengthscale, kernel, out)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError("distributed.svgd_direction has no derivative: detach its inputs")


def svgd_direction(
    x: Tensor,
    score: Tensor,
    *,
    group: Group = None,
    lengthscale: Lengthscale = "median",
    kernel: str = "rbf",
) -> Tensor:
    """This rank's rows of `ops.svgd_direction` over the particles of all the ranks in `group`.

    `x` and `score` are this rank's rows, (any number, d); a rank may have none. The median is that
    of all the particles, and the accuracy is that of one process. None stands for the default
    group, or for this process alone if there is none. With a group, there is no derivative.

    >>> x = torch.tensor([[0.0], [1.0]])
    >>> svgd_direction(x, torch.zeros_like(x), lengthscale=1.0)
    tensor([[-0.3033],
            [ 0.3033]])
    """
    ranks = Ranks(_default_group() if group is None else group)
    if ranks.group is None:
        return ops.svgd_direction(x, score, lengthscale=lengthscale, kernel=kernel)
    with ranks.together():
        check_floats("x", x, "n", "d")
        check_like_particles("score", score, x)
        check_kernel(kernel)
        particles = working(x)
        fixed = as_lengthscale(lengthscale, particles)
        if fixed is not None:
            as_lengthscale(fixed.item(), particles)  # A tensor's value is checked too.
        settings = {"x's number of columns": x.shape[1], "x's dtype": x.dtype, "kernel": kernel}
        settings["x's kind of device"] = x.device.type
        ranks.agree(**settings, lengthscale="median" if fixed is None else fixed.item())
        shards = Shards.holding(ranks, len(x))
        if not shards.total * x.shape[1]:
            raise ValueError(
                "x must have a row on some rank and a column at least, "
                f"got shape {(shards.total, x.shape[1])} in all"
            )
        out = _Direction.apply(shards, particles, working(score), fixed, kernel)
        return in_dtype_of(out, x, score)
