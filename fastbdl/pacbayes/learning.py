"""Ordinary training of a prior's mean on the rows that are set aside for it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastbdl.models.classifier import Classifier
from fastbdl.models.data import move
from fastbdl.models.particles import Particles
from fastbdl.models.seeds import seeded
from fastbdl.pacbayes.runs import Batches, check_progress

# Over the whole run, weight decay alone would shrink the weights by e^-3.
_TOTAL_DECAY = 6.0
_WARM_UP = 0.05


def default_epochs(per_epoch: int) -> int:
    """Twenty, or more on little data: a hard boundary takes a number of steps, not of epochs."""
    return max(20, math.ceil(1000 / per_epoch))


def _column_scales(batches: Batches) -> tuple[Tensor, Tensor]:
    """The middle and the width of each feature. One that is rarely nonzero is not blown up."""
    n, total, low, high = len(batches.rows), 0, [], []
    for x, _ in batches.pieces():
        total += x.sum(0) / n
        low.append(x.amin(0))
        high.append(x.amax(0))
    middle = torch.as_tensor(total)
    parts = (part for x, _ in batches.pieces() for part in x.split(4096))
    std = torch.as_tensor(sum((part - middle).square().sum(0) / n for part in parts)).sqrt()
    extent = torch.stack(high).amax(0) - torch.stack(low).amin(0)
    # A constant feature teaches nothing; an infinite width gives it no weight.
    return middle, torch.maximum(std, extent / 8).where(extent > 0, math.inf)


class Learner:
    """AdamW on the cross-entropy, with a warm-up and a linear decay of the learning rate.

    A chain is trained on standardised features, which its first layer then absorbs, so that the
    units of the features do not matter.
    """

    def __init__(
        self,
        batches: Batches,
        epochs: int,
        lr: float | None,
        augment: Callable[[Any], Any] | None,
        seed: int,
    ) -> None:
        self._batches, self._augment, self._seed = batches, augment, seed
        self._classifier: Classifier = batches.classifier
        self.steps = epochs * batches.per_epoch
        self.particles = Particles.from_flat(
            self._classifier.model, self._classifier.like.clone()[None]
        ).train()
        flat = self.particles.flat
        self._lr = lr or 0.01 * min(1, (2e4 / flat.numel()) ** (1 / 3))
        decay = _TOTAL_DECAY / (self._lr * max(self.steps, 600))
        self._optimizer = torch.optim.AdamW([flat], self._lr, weight_decay=decay, fused=True)
        self._loss = flat.new_zeros(())
        self._loss_fn: Any = self._cross_entropy
        self._scales: tuple[Tensor, Tensor] | None = None
        chain = self._classifier.chain
        if chain is not None and not chain.shares_weights:
            middle, width = _column_scales(batches)
            if chain.layers[0].bias is None:
                middle, width = (
                    0 * middle,
                    middle.hypot(width.nan_to_num(posinf=0)).clamp_min(1e-20),
                )
            self._scales = middle, width

    def _cross_entropy(self, output: Any, labels: Tensor) -> Tensor:
        logits = self._classifier.logits(output, len(labels))
        if logits.shape[1] == 1:
            return F.binary_cross_entropy_with_logits(logits[:, 0], labels.to(logits))
        return F.cross_entropy(logits, labels)

    def _batch(self, number: int) -> tuple[Any, Tensor]:
        classifier = self._classifier
        if self._augment is None:
            x, labels = self._batches[number]
        else:
            x, y = self._batches.rows.take(self._batches.index(number).cpu())
            x = classifier.inputs(self._augment(move(x, classifier.like)))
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
        if self._scales is not None and self._classifier.chain is not None:
            weight, bias = self._classifier.chain.layers[0].split(flat)
            weight /= self._scales[1]
            if bias is not None:
                bias -= weight @ self._scales[0]
        return self.particles.model.module(flat)
