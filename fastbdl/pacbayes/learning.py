"""Ordinary training of a prior's mean on the rows that are set aside for it."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastbdl.models.classifier import Classifier, join_rows, two_or_more
from fastbdl.models.data import Rows
from fastbdl.models.head import call_module
from fastbdl.models.particles import Particles
from fastbdl.models.seeds import seeded
from fastbdl.pacbayes.features import column_scales, likely_units
from fastbdl.pacbayes.runs import Batches, Run, check_progress
from fastbdl.pacbayes.units import Units

# Over the whole run, weight decay alone would shrink the weights by e^-3.
_TOTAL_DECAY = 6.0
_WARM_UP = 0.05
_EPOCHS, _STEPS = 20, 1000


class Recipe(NamedTuple):
    """How long to train, and how many times the usual weight decay to apply."""

    epochs: int
    decay: float = 1.0


def default_recipes(per_epoch: int) -> list[Recipe]:
    """Twenty epochs. On little data, more for a hard boundary, or more decay for noisy labels."""
    epochs = math.ceil(_STEPS / per_epoch)
    if epochs <= _EPOCHS:
        return [Recipe(_EPOCHS)]
    return [Recipe(epochs), *(Recipe(math.ceil(epochs / 4), decay) for decay in (4.0, 10.0))]


def best_recipe(
    recipes: list[Recipe],
    batches: Batches,
    make: Callable[[Batches, Recipe], "Learner"],
    progress: bool,
) -> Recipe:
    """The recipe that, trained on three quarters of the rows, best predicts the others.

    The first stays unless another beats it by more than a standard error.
    """
    count = len(batches.rows) // 4
    if len(recipes) == 1 or count < 8:
        return recipes[0]
    held, rest = torch.arange(len(batches.rows), device="cpu").tensor_split([count])
    training = batches.subset(rest)

    def trial(recipe: Recipe) -> Tensor:
        learner = make(training, recipe)
        Run("regularisation", 0, None).complete(learner, {}, progress)
        return learner.calibrated_losses(batches.rows.subset(held))

    losses = torch.stack([trial(recipe) for recipe in recipes])
    excess = losses - losses[0]
    return recipes[int((excess.mean(1) + excess.std(1) / math.sqrt(count)).nan_to_num(0).argmin())]


def _is_standardised(classifier: Classifier) -> bool:
    return classifier.chain is not None and not classifier.chain.shares_weights


def learning_units(batches: Batches) -> Units | None:
    """The units in which a `Learner` should see these rows."""
    likely = [] if _is_standardised(batches.classifier) else likely_units(batches, training=True)
    return likely[-1] if likely else None


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    if logits.shape[1] == 1:
        return F.binary_cross_entropy_with_logits(logits[:, 0], labels.to(logits), reduction="none")
    return F.cross_entropy(logits, labels, reduction="none")


class Learner:
    """AdamW on the cross-entropy, with a warm-up and a linear decay of the learning rate.

    A chain is trained on standardised features, which its first layer then absorbs, so that the
    units of the features do not matter. Another model's first layer absorbs `units`.
    """

    def __init__(
        self,
        batches: Batches,
        recipe: Recipe,
        lr: float | None,
        augment: Callable[[Any], Any] | None,
        seed: int,
        units: Units | None,
    ) -> None:
        self._batches, self._augment, self._seed = batches, augment, seed
        self._classifier: Classifier = batches.classifier
        self.steps = recipe.epochs * batches.per_epoch
        self.particles = Particles.from_flat(
            self._classifier.model, self._classifier.like.clone()[None]
        ).train()
        flat = self.particles.flat
        self._lr = lr or 0.01 * min(1, (2e4 / flat.numel()) ** (1 / 3))
        decay = recipe.decay * _TOTAL_DECAY / (self._lr * max(self.steps, 600))
        self._optimizer = torch.optim.AdamW([flat], self._lr, weight_decay=decay, fused=True)
        self._loss = flat.new_zeros(())
        self._loss_fn: Any = self._cross_entropy
        self._scales: tuple[Tensor, Tensor] | None = None
        self._units, chain = units, self._classifier.chain
        if units is not None:
            factors = units.factors(self._classifier.model.layout.entries, flat)
            self._scales = torch.zeros_like(factors), 1 / factors
        elif chain is not None and _is_standardised(self._classifier):
            middle, width = column_scales(batches)
            if chain.layers[0].bias is None:
                middle, width = (
                    0 * middle,
                    middle.hypot(width.nan_to_num(posinf=0)).clamp_min(1e-20),
                )
            self._scales = middle, width

    def _cross_entropy(self, output: Any, labels: Tensor) -> Tensor:
        return _cross_entropy(self._classifier.logits(output, len(labels)), labels).mean()

    @torch.no_grad()
    def calibrated_losses(self, rows: Rows) -> Tensor:
        """Each row's cross-entropy at the best temperature: the error ignores confidence."""
        classifier, module, parts = self._classifier, self.module().eval(), []
        for x, y in rows.batches(classifier.call_rows):
            x, labels = classifier.as_given(classifier.inputs(x)), classifier.labels(y)
            output = call_module(module, classifier.like, two_or_more(x))
            parts.append((classifier.logits(output, -1)[: len(labels)], labels))
        logits, labels = join_rows(parts)
        losses = torch.stack([_cross_entropy(2 ** (k / 2) * logits, labels) for k in range(-12, 9)])
        return losses[losses.mean(1).argmin()]

    def _batch(self, number: int) -> tuple[Any, Tensor]:
        classifier = self._classifier
        if self._augment is None:
            x, labels = self._batches[number]
        else:
            x, y = self._batches.rows.take(self._batches.index(number).cpu())
            x = classifier.inputs(self._augment(classifier.cast(x)))
            labels = classifier.labels(y)
        if self._scales is not None:
            x = (x - self._scales[0]).div_(self._scales[1])
        return classifier.as_given(x), labels

    def step(self, number: int) -> None:
        flat = self.particles.flat
        with seeded(self._seed + number, flat.device):
            x, labels = self._batch(number)
            plain = self._classifier.gives_plain_logits
            loss_fn = nn.CrossEntropyLoss() if plain else self._loss_fn
            loss, flat.grad = self.particles.loss_and_grad(loss_fn, x, labels)
        self._loss = self._loss.lerp(loss[0], max(0.02, 1 / (number + 1)))
        done = number / self.steps
        rise, fall = (number + 1) / (_WARM_UP * self.steps), (1 - done) / (1 - _WARM_UP)
        self._optimizer.param_groups[0]["lr"] = self._lr * min(1, rise, fall)
        self._optimizer.step()
        if number % 50 == 0 or number + 1 == self.steps:
            check_progress(self._loss, "the prior's loss", number)

    def status(self) -> str:
        return f"loss {float(self._loss):.3f}"

    def state_dict(self) -> dict[str, Any]:
        if not self.particles.flat.isfinite().all():
            raise FloatingPointError("the prior's weights became NaN or inf: lower lr")
        optimizer = self._optimizer.state_dict()
        return {"model": self.particles.state_dict(), "optimizer": optimizer, "loss": self._loss}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.particles.load_state_dict(state["model"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._loss = state["loss"].to(self._loss)

    def module(self) -> nn.Module:
        """The trained model, or its head, for features in their own units."""
        flat = self.particles.flat.detach().clone()[0]
        if self._units is not None:
            flat *= self._units.gains(self._classifier.model.layout.entries, flat)
        elif self._scales is not None and self._classifier.chain is not None:
            weight, bias = self._classifier.chain.layers[0].split(flat)
            weight /= self._scales[1]
            if bias is not None:
                bias -= weight @ self._scales[0]
        return self.particles.model.module(flat)
