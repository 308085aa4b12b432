"""Checks that a group's ranks will together do what one process would."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastbdl.distributed.ranks import Ranks
from fastbdl.models.particles import Particles
from fastbdl.models.storage import digest
from fastbdl.svgd.faults import check_spread
from fastbdl.svgd.kernels import Kernel
from fastbdl.svgd.resuming import is_close, sketch
from fastbdl.svgd.run import Run
from fastbdl.svgd.sharding import check_own_rows
from fastbdl.svgd.stepper import MakeOptimizer, Stepper

# Ranks may have different devices, and a model may run in half precision.
_TOLERANCE = 1e-2


def check_alike(run: Run, first: Module | None, sample: tuple[Any, Any]) -> None:
    """Require different particles and one posterior. `first` is as `own_particles` gave it."""
    ranks, particles = run.shards.ranks, run.particles
    generators = digest([generator.get_state() for generator in run.batches.generators])
    settings = {"the state of the loader's generator": generators}
    settings |= run.batches.settings | run.target.plain_settings()
    ranks.agree(**settings, nn=particles.model.layout.shapes())
    run.stepper.check_alike(run.shards)
    check_spread("the models of nn", run.stepper.x, run.shards)
    check_own_rows("the models of nn", run.stepper.x, run.shards)
    one = Particles.from_modules([particles.module(0) if first is None else first])
    gradients = run.target.code_settings(one.to(particles.flat.device), *sample)
    for name, gradient in gradients.items():
        sketches = ranks.gather_objects(sketch(gradient))
        for rank, theirs in enumerate(sketches):
            if not is_close(theirs, sketches[0], _TOLERANCE):
                raise ValueError(
                    f"{name} must be the same on every rank, but at the first particle, rank "
                    f"{rank} differs from rank 0: if you draw random numbers to set it up, give "
                    "every rank the same seed for them"
                )


def check_row_by_row(optimizer: MakeOptimizer | None, lr: float, x: Tensor, ranks: Ranks) -> None:
    """Try an optimizer on a small matrix, whole and in halves, and require the same result."""
    if optimizer is None or ranks.group is None:
        return
    values = torch.arange(4 * 4 * 6).to(x).square().sin().view(4, 4, 6)
    values = values * values.new_tensor([1, 2, 4, 8])[:, None]

    @torch.no_grad()
    def movement(start: Tensor, *scores: Tensor) -> Tensor:
        stepper = Stepper(start.clone(), Kernel(None, 1.0), len(scores), lr, optimizer, "constant")
        for score in scores:
            stepper.advance(score.clone())
        return stepper.x - start

    values[0] /= 1000  # so that rounding does not hide small steps
    whole, halves = movement(*values), torch.cat([movement(*part) for part in values.chunk(2, 1)])
    if (whole - halves).norm() > _TOLERANCE * whole.norm():
        raise ValueError(
            "with a group, optimizer must move each particle by its own direction alone, as Adam "
            "does, got one whose step depends on the other particles of the rank"
        )
