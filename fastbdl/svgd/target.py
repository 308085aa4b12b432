"""The posterior that `train_svgd` targets, as a score on one batch.

    log p = -N * mean loss / temperature + log prior

A particle's row holds its d weights, then the log of each precision that it learns.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastbdl.backends import updates
from fastbdl.models.losses import LossFn, stock_kind
from fastbdl.models.particles import Particles
from fastbdl.models.seeds import seeded
from fastbdl.models.storage import digest
from fastbdl.ops.checks import working
from fastbdl.svgd.likelihoods import GaussianLikelihood
from fastbdl.svgd.priors import GaussianPrior, HierarchicalPrior, Prior, custom_score


class Target:
    def __init__(
        self, particles: Particles, loss_fn: LossFn, prior: Prior, rows: int, temperature: float
    ) -> None:
        self._particles, self._prior, self._weight = particles, prior, rows / temperature
        self._likelihood = loss_fn if isinstance(loss_fn, GaussianLikelihood) else None
        self._loss_fn: LossFn = loss_fn if self._likelihood is None else F.mse_loss
        self._dtype = particles.flat.dtype
        self._has_custom_prior = not isinstance(prior, GaussianPrior | HierarchicalPrior | None)
        self._is_stock = stock_kind(self._loss_fn) is not None and not self._has_custom_prior
        self.size = particles.model.size
        self._noise_column = None if self._likelihood is None else self.size
        self._prior_column = None
        if isinstance(prior, HierarchicalPrior):
            self._prior_column = self.size + (self._likelihood is not None)

    def start(self) -> Tensor:
        """The particles' rows before the first step."""
        learnt = (self._noise_column is not None) + (self._prior_column is not None)
        flat = working(self._particles.flat.detach())
        return torch.cat([flat, flat.new_zeros(len(flat), learnt)], 1)

    def precisions(self, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Each particle's precision of the noise and of the weights, where it learns them."""
        noise, weights = self._noise_column, self._prior_column
        return (
            None if noise is None else x[:, noise].exp(),
            None if weights is None else x[:, weights].exp(),
        )

    def may_be_random(self, x: Tensor, inputs: Any) -> bool:
        """Whether the score on these inputs runs any code of the user's."""
        plain = self._is_stock and x.dtype == self._dtype
        return not plain or self._particles.model.plan(x, inputs).chain is None

    def settings(self, inputs: Any, y: Any) -> dict[str, Any]:
        """What tells this target from another. Gradients at fixed weights stand for code."""
        flat, model = self._particles.flat, self._particles.model.record()
        plain = {k: v for k, v in model["attributes"][0].items() if not isinstance(v, Tensor)}
        weights = torch.arange(self.size, device=flat.device).remainder(97).sin().mul(0.05)[None]
        one = Particles.from_flat(self._particles.module(0), weights.to(flat)).eval()
        # cuDNN's recurrent layers have no backward pass in eval mode.
        with seeded(0, flat.device), torch.backends.cudnn.flags(enabled=False):
            gradient = one.loss_and_grad(self._loss_fn, inputs, y)[1]
            prior = self._prior
            return {
                "num_particles": len(flat),
                "the model": (model["classes"][0], model["shapes"]["weights"], str(flat.dtype)),
                "the hash of the model's attributes": digest(plain),
                "the gradient of the model and loss_fn": gradient,
                "the likelihood": repr(self._likelihood),
                "rows / temperature": self._weight,
                "prior": custom_score(prior, one.flat) if self._has_custom_prior else repr(prior),
            }

    def __call__(self, x: Tensor, inputs: Any, y: Any, is_first: bool) -> tuple[Tensor, Tensor]:
        """Each particle's mean loss on a batch, (n,), and its estimate of the score.

        The first batch also sets the noise precisions in `x`, so that y may have any scale.
        """
        loss, score = self._particles.gradients(x.to(self._dtype), self._loss_fn, inputs, y)
        loss, score = working(loss), working(score)
        prior = self._prior
        precision = prior.std**-2 if isinstance(prior, GaussianPrior) else 0.0
        noise, hierarchy, outputs = None, None, 1
        if self._likelihood is not None:
            outputs = y.numel() // len(y)
            noise = self._likelihood.shape, self._likelihood.rate
            if is_first:
                x[:, self.size] = -loss.clamp_min(1e-12).log().nan_to_num(0.0, 0.0, 0.0)
        if isinstance(prior, HierarchicalPrior):
            hierarchy = prior.shape, prior.rate
        updates.posterior_score(x, score, loss, self._weight, outputs, precision, noise, hierarchy)
        if self._has_custom_prior:
            score[:, : self.size] += custom_score(prior, x[:, : self.size])
        return loss, score
