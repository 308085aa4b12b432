"""SVGD for a network and its data."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastbdl.backends.graphs import replaying
from fastbdl.models.data import Rows
from fastbdl.models.losses import LossFn, check_loss
from fastbdl.models.particles import Particles
from fastbdl.models.seeds import seeded
from fastbdl.models.storage import PathLike
from fastbdl.models.tracing import tensors_in
from fastbdl.ops.checks import check_count, check_positive
from fastbdl.ops.particles import Lengthscale
from fastbdl.svgd.batches import Batches, keeping_generators
from fastbdl.svgd.faults import NonFiniteError
from fastbdl.svgd.fit import Fit, factory, residual_std
from fastbdl.svgd.kernels import Kernel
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
        num_devices, cache_size, view_size: Push's placement options, which change nothing here.

    Raises:
        NonFiniteError: with the particle, the step and the last good `Fit`.

    >>> x = torch.linspace(-1, 1, 200)[:, None]
    >>> fit = train_svgd((x, 2 * x), torch.nn.MSELoss(), 300, 8, torch.nn.Linear, 1, 1,
    ...                  lr=0.05, seed=0, progress=False)
    >>> round(fit.posterior_pred(torch.ones(1, 1))["mean"].item(), 1)
    2.0
    """
    check_loss(loss_fn)
    if isinstance(loss_fn, Module) and any(p.requires_grad for p in loss_fn.parameters()):
        raise ValueError(
            "loss_fn must have no trainable parameters, which would never move: freeze them, put "
            "them in the model, or use GaussianLikelihood() to learn the noise"
        )
    check_prior(prior)
    epochs = check_count("epochs", epochs, least=0)
    num_particles = check_count("num_particles", num_particles)
    temperature = check_positive("temperature", temperature)
    rule = Kernel(kernel, lengthscale)
    if check_count("num_devices", num_devices) > 1:
        warnings.warn(f"num_devices={num_devices}: this trains on one device", stacklevel=2)
    make_model = factory(nn, args)
    resumer = Resumer(checkpoint, "train_svgd checkpoint", seed)
    seed = resumer.seed

    with seeded(seed), keeping_generators(dataloader), torch.inference_mode(False):
        batches = Batches(dataloader, batch_size)
        sample = batches.sample()
        device = device or next((t.device for t in tensors_in(sample) if not t.is_cpu), None)
        particles = Particles(make_model, num_particles, seed, device)
        particles.materialize(sample[0])
        target = Target(particles, loss_fn, prior, len(batches.rows), temperature)
        steps = epochs * len(batches)
        stepper = Stepper(target.start(), rule, steps, lr, optimizer, schedule)
        with seeded(seed, stepper.x.device) as reseed, torch.no_grad(), replaying():
            run = Run(particles, batches, target, stepper, reseed, resumer)
            if state := resumer.start(
                stepper, lambda: batches.settings() | target.settings(*sample)
            ):
                run.load(state)
            try:
                run.train(epochs, progress)
            except NonFiniteError as error:
                for buffer, saved in zip(
                    particles.model.changing_state(), run.previous_buffers, strict=True
                ):
                    buffer.copy_(saved)
                error.last_good = _fit(run, stepper.previous, loss_fn, None)
                raise
            if isinstance(prior, HierarchicalPrior):
                warn_of_collapse(prior, target.precisions(stepper.x)[1], target.size)
            reseed("residuals")
            return _fit(run, stepper.x, loss_fn, batches.rows)


def _fit(run: Run, x: Tensor, loss_fn: LossFn, rows: Rows | None) -> Fit:
    particles, link = run.particles.eval(), link_of(loss_fn)
    particles.flat.copy_(x[:, : run.target.size])
    noise_precision, weight_precision = run.target.precisions(x)
    noise_std = None if noise_precision is None else noise_precision.rsqrt()
    if noise_std is None and link == REGRESSION and rows is not None:
        try:
            noise_std = residual_std(particles, rows)
        except (RuntimeError, ValueError) as error:  # No reason to lose a finished run.
            warnings.warn(
                f"the fit has no noise level, as prediction failed: {error}", stacklevel=3
            )
    return Fit(particles, run.history, link, noise_std, weight_precision)
