"""How a run's particles are divided among the ranks of a group, and their kernel."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from fastbdl.distributed.shards import Shards
from fastbdl.distributed.stein import method_for
from fastbdl.models.copying import copy_module
from fastbdl.models.particles import Particles, build_models
from fastbdl.models.storage import digest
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


def check_own_rows(name: str, x: Tensor, shards: Shards) -> None:
    """Refuse ranks that drew their rows from one seed, which gives uneven shards equal starts."""
    if shards.ranks.size == 1:
        return
    rows = (min(filter(None, shards.counts)) + 1) // 2  # The end of a draw depends on its length.
    hashes = shards.ranks.gather_objects(digest(x[:rows]))
    for rank, hashed in enumerate(hashes):
        if shards.counts[rank] and (first := hashes.index(hashed)) < rank:
            raise ValueError(
                f"{name} must hold each rank's own particles, got the same ones on ranks {first} "
                f"and {rank}, which would never separate: split the rows, or draw them with "
                "different seeds"
            )


def own_particles(
    make_model: Callable[[], Module], shards: Shards, seed: int, device: Any, inputs: Any
) -> tuple[Particles, Module | None]:
    """This rank's particles, of those that one process would make. `inputs` size lazy layers.

    One process draws them in turn from one stream, so a rank makes and drops those before its own.
    It also returns the very first model, unless that is its own first particle. A rank that has
    none gets that one as a stand-in, which shows it the model.
    """
    own, first = shards.own or range(1), None

    def later_models() -> Iterator[Module]:
        nonlocal first
        models = build_models(make_model)
        first = copy_module(next(models))
        yield from islice(models, own.start - 1, None)

    make = later_models().__next__ if own.start else make_model
    particles = Particles(make, len(own), seed, device)
    if own.start and torch.nn.parameter.is_lazy(particles.flat):
        # Lazy layers draw from a second stream, and only those that are held can take a turn.
        particles = Particles(make_model, own.stop, seed, device)
        particles.materialize(inputs)
        first, particles = particles.module(0), Particles.from_modules(map(particles.module, own))
    particles.materialize(inputs)
    return particles, first
