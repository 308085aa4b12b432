"""SVGD for any differentiable log density."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastbdl.backends.graphs import replaying
from fastbdl.distributed.ranks import Group, Ranks
from fastbdl.distributed.shards import Shards
from fastbdl.models.data import as_tensor
from fastbdl.models.seeds import seeded
from fastbdl.models.storage import PathLike, digest
from fastbdl.ops.checks import check_count, check_floats, working
from fastbdl.ops.particles import Lengthscale
from fastbdl.svgd.agreement import check_row_by_row
from fastbdl.svgd.faults import NonFiniteError, check_finite, check_spread
from fastbdl.svgd.priors import value_and_score
from fastbdl.svgd.resuming import OwnRows, Resumer, is_close, sketch
from fastbdl.svgd.sharding import check_own_rows, kernel_for
from fastbdl.svgd.stepper import MakeOptimizer, Schedule, Stepper


def sample_svgd(
    log_prob: Callable[[Tensor], Tensor],
    x0: Tensor,
    steps: int,
    *,
    lr: float = 0.1,
    lengthscale: Lengthscale = "median",
    kernel: str | None = "rbf",
    optimizer: MakeOptimizer | None = None,
    schedule: Schedule = "cooldown",
    seed: int | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = False,
    group: Group = None,
) -> Tensor:
    """Move the particles `x0`, (n, d), towards p for `steps` steps, and return them.

    `log_prob` maps (n, d) to (n,), up to a constant. Each step gives `ops.svgd_direction` to Adam,
    or to `optimizer`. The default schedule lowers `lr` to zero over the last third, so that the
    particles settle however narrow p is; a torch scheduler is stepped after every step. `seed`
    matters only if `log_prob` is random. The other arguments are those of `train_svgd`.

    With a process `group`, `x0` and the result are this rank's particles, of which it may have
    none, and `log_prob` is called on those alone.

    >>> x0 = torch.linspace(-1, 1, 50)[:, None]
    >>> x = sample_svgd(lambda x: -((x[:, 0] - 3) ** 2) / 2, x0, 300)
    >>> round(x.mean().item(), 1), round(x.std().item(), 1)
    (3.0, 1.0)
    """
    ranks = Ranks(group)
    with ranks.together():
        x0 = as_tensor(x0)
        check_floats("x0", x0, "n", "d")
        if not callable(log_prob):
            raise TypeError(f"log_prob must be a function, got {type(log_prob).__name__}")
        shards = Shards.holding(ranks, len(x0))
        if not shards.total * x0.shape[1]:
            shape = shards.total, x0.shape[1]
            raise ValueError(f"x0 must have a row and a column at least, got shape {shape}")
        steps = check_count("steps", steps, least=0)
        resumer = Resumer(checkpoint, "sample_svgd checkpoint", seed, ranks)
        with (
            seeded(resumer.seed, x0.device) as reseed,
            torch.inference_mode(False),
            torch.no_grad(),
            replaying(),
        ):
            x = working(x0.detach()).clone(memory_format=torch.contiguous_format)
            rule = kernel_for(kernel, lengthscale, shards)
            check_row_by_row(optimizer, lr, x, ranks)
            stepper = Stepper(x, rule, steps, lr, optimizer, schedule)
            stepper.check_alike(shards)
            check_finite(0, shards, position=x)
            if kernel is not None:
                check_spread("x0", x, shards)
                check_own_rows("x0", x, shards)
            _move(log_prob, x0, stepper, shards, resumer, reseed, progress and ranks.rank == 0)
            return stepper.x.detach().to(x0.dtype)


def _move(
    log_prob: Callable[[Tensor], Tensor],
    x0: Tensor,
    stepper: Stepper,
    shards: Shards,
    resumer: Resumer,
    reseed: Callable[..., None],
    progress: bool,
) -> None:
    def evaluate() -> tuple[Tensor, Tensor]:
        if not len(x0):
            return stepper.x.new_empty(0), stepper.x.clone()
        value, score = value_and_score("log_prob", log_prob, stepper.x.to(x0.dtype))
        # Autograd may give a broadcast or a transposed gradient.
        return value, working(score).contiguous()

    def state() -> dict[str, Any]:
        # Far from the mode, as at x0, one term of log_prob can hide a change in another.
        reseed(stepper.step)
        return stepper.state() | {"score": sketch(evaluate()[1], shards)}

    def settings() -> dict[str, Any]:
        starts = shards.ranks.collect(x0.detach().to("cpu", copy=True))
        return {"x0": starts and digest(torch.cat(starts)), "log_prob": OwnRows(evaluate()[1])}

    def take_step() -> None:
        resumer.prepare(state)
        reseed(stepper.step)  # A resumed run must meet the same random numbers.
        value, score = evaluate()
        total = check_finite(stepper.step, shards, log_density=value, gradient=score)
        resumer.commit()
        stepper.advance(score)
        stepper.end_period(lambda: -total / shards.total)

    if saved := resumer.start(stepper, shards, settings):
        stepper.load(saved)
        if not is_close(saved["score"], state()["score"]):
            raise ValueError(
                f"checkpoint {resumer.path} belongs to another run: log_prob has other gradients "
                "at its particles. It is untouched: give another path"
            )
    try:
        steps = range(stepper.step, stepper.steps)
        for _ in tqdm(steps, "SVGD", disable=not progress, unit="step"):
            take_step()
        check_finite(stepper.steps, shards, position=stepper.x)
    except NonFiniteError as error:
        error.last_good = stepper.previous.to(x0.dtype)
        raise
    resumer.finish(state)
    stepper.kernel.summary(stepper.previous)
