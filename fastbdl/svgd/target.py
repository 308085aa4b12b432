"""The posterior that `train_svgd` targets, as a score on one batch.

    log p = -N * mean loss / temperature + log prior

A particle's row holds its d weights, then the log of each precision that it learns.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastbdl.backends import updates
from fastbdl.models.attributes import summarise
from fastbdl.models.data import move
from fastbdl.models.gradients import Task
from fastbdl.models.losses import SQUARED_ERROR, LossFn, stock_kind
from fastbdl.models.outside import SCALARS
from fastbdl.models.particles import Particles
from fastbdl.models.seeds import seeded
from fastbdl.models.storage import digest
from fastbdl.ops.checks import working
from fastbdl.svgd.likelihoods import GaussianLikelihood
from fastbdl.svgd.priors import GaussianPrior, HierarchicalPrior, Prior, custom_score
from fastbdl.svgd.resuming import OwnRows


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN rounds to TF32 on some GPUs and not on others."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


class Target:
    """`own` says which of the run's particles these are. If it is empty, they are a stand-in."""

    def __init__(
        self,
        particles: Particles,
        loss_fn: LossFn,
        prior: Prior,
        rows: int,
        temperature: float,
        own: range | None = None,
    ) -> None:
        self._own = range(len(particles)) if own is None else own
        self._particles, self._prior, self._weight = particles, prior, rows / temperature
        self._noise, self._loss_fn = None, loss_fn
        if isinstance(loss_fn, GaussianLikelihood):
            self._noise, self._loss_fn = (loss_fn.shape, loss_fn.rate), F.mse_loss
        self._precision = prior.std**-2 if isinstance(prior, GaussianPrior) else 0.0
        self._hierarchy = (
            (prior.shape, prior.rate) if isinstance(prior, HierarchicalPrior) else None
        )
        self._has_custom_prior = not isinstance(prior, GaussianPrior | HierarchicalPrior | None)
        self._is_stock = stock_kind(self._loss_fn) is not None and not self._has_custom_prior
        self._fused_tasks: dict[Any, Task] = {}
        self.size, self._dtype = particles.model.size, particles.flat.dtype

    def start(self) -> Tensor:
        """The particles' rows before the first step."""
        learnt = (self._noise is not None) + (self._hierarchy is not None)
        flat = working(self._particles.flat.detach()[: len(self._own)])
        return torch.cat([flat, flat.new_zeros(len(flat), learnt)], 1)

    def precisions(self, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Each particle's precision of the noise and of the weights, where it learns them."""
        return (
            None if self._noise is None else x[:, self.size].exp(),
            None if self._hierarchy is None else x[:, -1].exp(),
        )

    def plain_settings(self) -> dict[str, Any]:
        """The settings that are the same whichever particles a rank holds."""
        is_stock, prior = stock_kind(self._loss_fn), self._prior
        return {
            "the options of loss_fn": summarise(self._loss_fn) if is_stock else None,
            "the prior of the noise": self._noise,
            "rows / temperature": self._weight,
            "prior": type(prior).__name__ if self._has_custom_prior else repr(prior),
        }

    def settings(self, inputs: Any, y: Any) -> dict[str, Any]:
        """What tells this target from another. Gradients at fixed weights stand for code."""
        flat, model = self._particles.flat, self._particles.model.record()
        plain = {k: v for k, v in model["attributes"][0].items() if isinstance(v, SCALARS)}
        weights = torch.arange(self.size, device=flat.device).remainder(97).sin().mul(0.05)[None]
        one = Particles.from_flat(self._particles.module(0), weights.to(flat))
        return {
            **self.plain_settings(),
            "the model": (model["classes"][0], model["shapes"]["weights"], str(flat.dtype)),
            "the hash of the model's attributes": digest(plain),
            "the initial weights": OwnRows(flat[: len(self._own)]),
            **self.code_settings(one, inputs, y),
        }

    def code_settings(self, one: Particles, inputs: Any, y: Any) -> dict[str, Tensor]:
        """The gradients that the user's functions give at one particle."""
        with seeded(0, one.flat.device), _without_cudnn():
            gradient = one.loss_and_grad(self._loss_fn, inputs, y)[1]
            settings = {"the gradient of the model and loss_fn": gradient}
            if self._has_custom_prior:
                settings["prior"] = custom_score(self._prior, one.flat)
            return settings

    def _gradients(
        self, x: Tensor, inputs: Any, y: Any, step: int, reseed: Callable[..., None]
    ) -> tuple[Tensor, Tensor]:
        is_plain = self._is_stock and isinstance(inputs, Tensor) and isinstance(y, Tensor)
        key = (inputs.shape, inputs.dtype, y.shape, y.dtype) if is_plain else None
        if task := self._fused_tasks.get(key):
            return task(x, ((move(inputs, x),), {}), move(y, x))
        # Each rank has a stream of its own, or their particles would share Dropout's masks.
        reseed("step", step, *([self._own.start] if self._own.start else []))
        flat = x.to(self._dtype)
        task, inputs, y = self._particles.gradients.prepare(flat, self._loss_fn, inputs, y)
        if is_plain and task.plan.chain is not None and flat is x:
            # It runs none of the user's code, so it draws nothing and nothing changes its plan.
            self._fused_tasks[key] = task
        loss, grad = task(flat, inputs, y)
        return working(loss), working(grad)

    def __call__(
        self, x: Tensor, inputs: Any, y: Any, step: int, reseed: Callable[..., None]
    ) -> tuple[Tensor, Tensor]:
        """Each particle's mean loss on a batch, (n,), and its estimate of the score.

        Step 0 also sets the noise precisions in `x`, so that y may have any scale.
        """
        if not self._own:
            return x.new_empty(0), x.clone()
        loss, score = self._gradients(x, inputs, y, step, reseed)
        if self._noise is not None and step == 0:
            x[:, self.size] = -loss.clamp_min(1e-12).log().nan_to_num(0.0, 0.0, 0.0)
        return self._add_priors(x, loss, score, y)

    def kernel_task(self, inputs: Tensor, y: Tensor, rows: int) -> Task | None:
        """The task for batches of this many such rows, if kernels alone have served one before."""
        key = ((rows, *inputs.shape[1:]), inputs.dtype, (rows, *y.shape[1:]), y.dtype)
        task = self._fused_tasks.get(key)
        if task is None or not task.has_kernel:
            return None
        # A label held as a float may be no whole number, which only a check would see.
        return None if y.is_floating_point() and task.loss.kernel != SQUARED_ERROR else task

    def unchecked(self, task: Task, x: Tensor, inputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """As a call after step 0, for a `kernel_task`. It never waits for the device."""
        return self._add_priors(x, *task.on_kernel(x, inputs, y), y)

    def _add_priors(self, x: Tensor, loss: Tensor, score: Tensor, y: Any) -> tuple[Tensor, Tensor]:
        outputs = 1 if self._noise is None else y.numel() // y.shape[0]
        updates.posterior_score(
            x, score, loss, self._weight, outputs, self._precision, self._noise, self._hierarchy
        )
        if self._has_custom_prior:
            score[:, : self.size] += custom_score(self._prior, x[:, : self.size])
        return loss, score
