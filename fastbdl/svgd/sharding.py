"""How a run's particles are divided among the ranks of a group, and their kernel."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from fastbdl.distributed.shards import Shards
from fastbdl.distributed.stein import method_for
from fastbdl.models.particles import Particles, build_models
from fastbdl.ops.particles import Lengthscale, as_lengthscale
from fastbdl.svgd.kernels import Kernel

# These move a row of a matrix by what the other rows hold.
_COUPLED_OPTIMIZERS = ("Adafactor", "Muon")


class ShardedKernel(Kernel):
    """Takes and gives this rank's rows. Every rank must make the same calls."""

    def __init__(self, name: str | None, lengthscale: Lengthscale, shards: Shards) -> None:
        super().__init__(name, lengthscale)
        self.shards = shards

    def direction(self, x: Tensor, score: Tensor) -> Tensor:
        if self.name is None:
            return score
        out, lengthscale = self._output(x), as_lengthscale(self.lengthscale, x)
        self._last = method_for(self.shards, x)(self.shards, x, score, lengthscale, self.name, out)
        return out

    def _count(self, x: Tensor) -> int:
        return self.shards.total

    def _every(self, step: int, x: Tensor) -> Tensor:
        return self.shards.gather_every(step, x)

    def _median_lengthscale(self, x: Tensor) -> Tensor:
        return method_for(self.shards, x)(self.shards, x, x, None, "rbf", torch.empty_like(x))[0]


def kernel_for(name: str | None, lengthscale: Lengthscale, shards: Shards) -> Kernel:
    if shards.ranks.group is None:
        return Kernel(name, lengthscale)
    return ShardedKernel(name, lengthscale, shards)


def check_divisible(optimizer: Optimizer | None, shards: Shards) -> None:
    """Require an optimizer whose result does not depend on the shards."""
    names = {kind.__name__ for kind in type(optimizer).__mro__}
    if shards.ranks.group is not None and names.intersection(_COUPLED_OPTIMIZERS):
        raise ValueError(
            "with a group, optimizer must move each particle by its own direction alone, as Adam "
            f"does, got {type(optimizer).__name__}"
        )


def own_particles(
    make_model: Callable[[], Module], shards: Shards, seed: int, device: Any, inputs: Any
) -> Particles:
    """This rank's particles, of those that one process would make. `inputs` size lazy layers.

    One process draws them in turn from one stream, so a rank makes and drops those before its own.
    A rank that has none gets the first as a stand-in, which shows it the model.
    """
    own = shards.own or range(1)
    models = islice(build_models(make_model), own.start, None)
    particles = Particles(models.__next__ if own.start else make_model, len(own), seed, device)
    if own.start and torch.nn.parameter.is_lazy(particles.flat):
        # Lazy layers draw from a second stream, and only those that are held can take a turn.
        particles = Particles(make_model, own.stop, seed, device)
        particles.materialize(inputs)
        particles = Particles.from_modules(map(particles.module, own))
    particles.materialize(inputs)
    return particles
