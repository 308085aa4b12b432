"""SVGD for any differentiable log density."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastbdl.backends.graphs import replaying
from fastbdl.models.data import as_tensor
from fastbdl.models.seeds import seeded
from fastbdl.models.storage import PathLike, digest
from fastbdl.ops.checks import check_count, check_floats, working
from fastbdl.ops.particles import Lengthscale
from fastbdl.svgd.faults import NonFiniteError, check_finite, check_spread
from fastbdl.svgd.kernels import Kernel
from fastbdl.svgd.priors import value_and_score
from fastbdl.svgd.resuming import Resumer, is_close, sketch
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
) -> Tensor:
    """Move the particles `x0`, (n, d), towards p for `steps` steps, and return them.

    `log_prob` maps (n, d) to (n,), up to a constant. Each step gives `ops.svgd_direction` to Adam,
    or to `optimizer`. The default schedule lowers `lr` to zero over the last third, so that the
    particles settle however narrow p is; a torch scheduler is stepped after every step. `seed`
    matters only if `log_prob` is random. The other arguments are those of `train_svgd`.

    >>> x0 = torch.linspace(-1, 1, 50)[:, None]
    >>> x = sample_svgd(lambda x: -((x[:, 0] - 3) ** 2) / 2, x0, 300)
    >>> round(x.mean().item(), 1), round(x.std().item(), 1)
    (3.0, 1.0)
    """
    x0 = as_tensor(x0)
    check_floats("x0", x0, "n", "d")
    if not callable(log_prob):
        raise TypeError(f"log_prob must be a function, got {type(log_prob).__name__}")
    if not x0.numel():
        raise ValueError(f"x0 must have a row and a column at least, got shape {tuple(x0.shape)}")
    steps = check_count("steps", steps, least=0)
    resumer = Resumer(checkpoint, "sample_svgd checkpoint", seed)
    with (
        seeded(resumer.seed, x0.device) as reseed,
        torch.inference_mode(False),
        torch.no_grad(),
        replaying(),
    ):
        x = working(x0.detach()).clone(memory_format=torch.contiguous_format)
        check_finite(0, position=x)
        if kernel is not None:
            check_spread("x0", x)
        stepper = Stepper(x, Kernel(kernel, lengthscale), steps, lr, optimizer, schedule)

        def evaluate() -> tuple[Tensor, Tensor]:
            value, score = value_and_score("log_prob", log_prob, stepper.x.to(x0.dtype))
            # Autograd may give a broadcast or a transposed gradient.
            return value, working(score).contiguous()

        def state() -> dict[str, Any]:
            # Far from the mode, as at x0, one term of log_prob can hide a change in another.
            reseed(stepper.step)
            return stepper.state() | {"score": sketch(evaluate()[1])}

        def take_step() -> None:
            resumer.prepare(state)
            reseed(stepper.step)  # A resumed run must meet the same random numbers.
            value, score = evaluate()
            check_finite(stepper.step, log_density=value, gradient=score)
            resumer.commit()
            stepper.advance(score)
            stepper.end_period(lambda: -value.mean().item())

        if saved := resumer.start(stepper, lambda: {"x0": digest(x0), "log_prob": evaluate()[1]}):
            stepper.load(saved)
            if not is_close(saved["score"], state()["score"]):
                raise ValueError(
                    f"checkpoint {checkpoint} belongs to another run: log_prob has other gradients "
                    "at its particles. It is untouched: give another path"
                )
        try:
            for _ in tqdm(range(stepper.step, steps), "SVGD", disable=not progress, unit="step"):
                take_step()
            check_finite(steps, position=stepper.x)
        except NonFiniteError as error:
            error.last_good = stepper.previous.to(x0.dtype)
            raise
        resumer.finish(state)
        stepper.kernel.summary(stepper.previous)
        return stepper.x.detach().to(x0.dtype)
