"""SVGD for a network and its data."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastbdl.backends.graphs import replaying
from fastbdl.distributed.ranks import Group, Ranks
from fastbdl.distributed.shards import Shards
from fastbdl.models.data import Rows
from fastbdl.models.losses import LossFn, check_loss
from fastbdl.models.seeds import seeded
from fastbdl.models.storage import PathLike
from fastbdl.models.tracing import tensors_in
from fastbdl.ops.checks import check_count, check_positive, working
from fastbdl.ops.particles import Lengthscale
from fastbdl.svgd.agreement import check_alike, check_row_by_row
from fastbdl.svgd.batches import Batches, keeping_generators
from fastbdl.svgd.faults import NonFiniteError
from fastbdl.svgd.fit import Fit, factory, residual_std
from fastbdl.svgd.likelihoods import REGRESSION, link_of
from fastbdl.svgd.priors import (
    GaussianPrior,
    HierarchicalPrior,
    Prior,
    check_prior,
    warn_of_collapse,
)
from fastbdl.svgd.resuming import Resumer
from fastbdl.svgd.run import Run
from fastbdl.svgd.sharding import kernel_for, own_particles
from fastbdl.svgd.stepper import MakeOptimizer, Schedule, Stepper
from fastbdl.svgd.target import Target

_STANDARD_NORMAL = GaussianPrior(1.0)


def train_svgd(
    dataloader: Any,
    loss_fn: LossFn,
    epochs: int,
    num_particles: int,
    nn: Callable[..., Module],
    *args: Any,
    lengthscale: Lengthscale = "median",
    lr: float = 1e-3,
    prior: Prior = _STANDARD_NORMAL,
    kernel: str | None = "rbf",
    temperature: float = 1.0,
    optimizer: MakeOptimizer | None = None,
    schedule: Schedule = "cooldown",
    batch_size: int | None = None,
    seed: int | None = None,
    checkpoint: PathLike | None = None,
    device: torch.device | str | None = None,
    progress: bool = True,
    group: Group = None,
    num_devices: int = 1,
    cache_size: int = 4,
    view_size: int = 4,
) -> Fit:
    """Train `num_particles` networks `nn(*args)` by SVGD (Liu & Wang 2016), towards

        log p(w) = -N * mean loss / temperature + log prior(w),    for N training rows.

    Args:
        dataloader: a DataLoader; or a Dataset or a pair of tensors or arrays, which is shuffled
            into batches of at most `batch_size` rows (256).
        loss_fn: any function (output, target) that is a mean over rows, or `GaussianLikelihood()`.
        lengthscale, kernel: as in `ops.svgd_direction`. `kernel=None` trains a deep ensemble.
        prior: `GaussianPrior(std)`, `HierarchicalPrior()`, a torch distribution, a function from
            weights (n, d) to log densities (n,), or None for a flat prior.
        optimizer: a class such as `torch.optim.RMSprop`, or a function from the parameters to an
            optimizer. The default is Adam with betas (0.9, 0.98).
        schedule: "cooldown", which lowers lr to zero over the last third; "cosine"; "constant";
            or a function from the optimizer to a torch scheduler, stepped after each epoch.
        seed: fixes the result, and leaves the global generators as they were.
        checkpoint: a file that the run keeps up to date. The same call resumes from it, and
            one with more epochs extends the run.
        device: where to train. The default is the data's accelerator, or the model's own device.
        group: a `torch.distributed` process group, whose ranks all make this call with the same
            data and share out the particles. None trains them all in this process.
        num_devices, cache_size, view_size: Push's placement options, which change nothing here.

    Raises:
        NonFiniteError: with the particle, the step and the last good `Fit`.

    >>> x = torch.linspace(-1, 1, 200)[:, None]
    >>> fit = train_svgd((x, 2 * x), torch.nn.MSELoss(), 300, 8, torch.nn.Linear, 1, 1,
    ...                  lr=0.05, seed=0, progress=False)
    >>> round(fit.posterior_pred(torch.ones(1, 1))["mean"].item(), 1)
    2.0
    """
    ranks = Ranks(group)
    with ranks.together():
        _check_loss(loss_fn)
        check_prior(prior)
        epochs = check_count("epochs", epochs, least=0)
        shards = Shards.even(ranks, check_count("num_particles", num_particles))
        temperature = check_positive("temperature", temperature)
        rule = kernel_for(kernel, lengthscale, shards)
        if check_count("num_devices", num_devices) > 1 and group is None:
            warnings.warn(
                f"num_devices={num_devices}: this trains on one device. For several, start it with "
                "torchrun and give group=torch.distributed.group.WORLD",
                stacklevel=2,
            )
        ranks.agree(num_particles=shards.total, epochs=epochs)
        resumer = Resumer(checkpoint, "train_svgd checkpoint", seed, ranks)
        seed = resumer.seed

        with seeded(seed), keeping_generators(dataloader), torch.inference_mode(False):
            batches = Batches(dataloader, batch_size)
            sample = batches.sample()
            device = device or next((t.device for t in tensors_in(sample) if not t.is_cpu), None)
            particles, first = own_particles(factory(nn, args), shards, seed, device, sample[0])
            target = Target(particles, loss_fn, prior, len(batches.rows), temperature, shards.own)
            check_row_by_row(optimizer, lr, working(particles.flat[:0]), ranks)
            stepper = Stepper(target.start(), rule, epochs * len(batches), lr, optimizer, schedule)
            with seeded(seed, stepper.x.device) as reseed, torch.no_grad(), replaying():
                run = Run(particles, batches, target, stepper, reseed, resumer, shards)
                if group is not None:
                    check_alike(run, first, sample)
                del first
                count = {"num_particles": shards.total}
                if state := resumer.start(
                    stepper, shards, lambda: batches.settings | target.settings(*sample) | count
                ):
                    run.load(state)
                del state  # It is as large as the particles and their optimizer together.
                _train(run, epochs, progress and ranks.rank == 0, loss_fn)
                reseed("residuals")
                fit = _fit(run, stepper.x, loss_fn, batches.rows)
                if isinstance(prior, HierarchicalPrior):
                    warn_of_collapse(prior, fit.weight_precision, target.size)
                return fit


def _check_loss(loss_fn: LossFn) -> None:
    check_loss(loss_fn)
    if isinstance(loss_fn, Module) and any(p.requires_grad for p in loss_fn.parameters()):
        raise ValueError(
            "loss_fn must have no trainable parameters, which would never move: freeze them, put "
            "them in the model, or use GaussianLikelihood() to learn the noise"
        )


def _train(run: Run, epochs: int, progress: bool, loss_fn: LossFn) -> None:
    try:
        run.train(epochs, progress)
    except NonFiniteError as error:
        buffers = run.particles.model.changing_state()
        for buffer, saved in zip(buffers, run.previous_buffers, strict=True):
            buffer.copy_(saved)
        error.last_good = _fit(run, run.stepper.previous, loss_fn, None)
        raise


def _residual_std(run: Run, rows: Rows) -> Tensor | None:
    try:
        noise_std = residual_std(run.particles, rows)
    except (RuntimeError, ValueError) as error:  # No reason to lose a finished run.
        warnings.warn(f"the fit has no noise level, as prediction failed: {error}", stacklevel=4)
        noise_std = None
    if any(failed for (failed,) in run.shards.ranks.gather_numbers(noise_std is None)):
        return None
    return noise_std


def _fit(run: Run, x: Tensor, loss_fn: LossFn, rows: Rows | None) -> Fit:
    particles, link, shards = run.particles.eval(), link_of(loss_fn), run.shards
    if shards.own:
        particles.flat.copy_(x[:, : run.target.size])
    noise_precision, weight_precision = run.target.precisions(x)
    noise_std = None if noise_precision is None else noise_precision.rsqrt()
    if noise_std is None and link == REGRESSION and rows is not None:
        noise_std = _residual_std(run, rows)
    noise_std, weight_precision = (
        None if own is None else shards.gather(own) for own in (noise_std, weight_precision)
    )
    spread = None if shards.ranks.group is None else shards
    fit = Fit(particles, run.history, link, noise_std, weight_precision, spread)
    if not shards.own:
        fit._stand_in = particles.flat.clone()
        particles.flat.fill_(math.nan)  # so that nobody takes it for a result
    return fit
