"""Stochastic gradient descent on a PAC-Bayes bound, over the posterior and the prior's scales.

The posterior is held in units of the prior: mean = prior mean + scale a, std = scale exp(r). The KL
then depends on (a, r) alone, so each layer's scale follows the surrogate error, and can be moved
onto its grid late in the run at no cost in KL.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastbdl.backends import errors, sampling, training
from fastbdl.backends.noise import Noise, Stream
from fastbdl.models.seeds import seeded
from fastbdl.pacbayes import scales as grid
from fastbdl.pacbayes.bounds import complexity, kl_inverse
from fastbdl.pacbayes.priors import Prior
from fastbdl.pacbayes.runs import Batches, check_progress
from fastbdl.pacbayes.units import Units

Objective = Callable[[Any, Any], Any]

# The steps between two looks at the error and the KL, each of which makes a GPU wait.
_PERIOD = 16
# When, as fractions of the run, the KL gets its full weight, the surrogate becomes the soft error,
# and the scales are fixed.
_WARM, _SOFT, _FIXED = 0.3, 0.5, 0.7
_FIRST_SHARPNESS, _LAST_SHARPNESS = 2.0, 14.0
_SCALE_RATE = 0.25


@dataclass
class _Course:
    """The plain numbers that the run carries from one look to the next."""

    scales: list[float]
    slope_squares: list[float]
    cost: float
    kl_weight: float = 0.0
    rows: int = 0
    is_fixed: bool = False
    history: dict[str, list[float]] = field(default_factory=dict)


class Descent:
    """One run from given scales and a given mean. `history` holds running estimates, not bounds.

    With `units`, the run sees rescaled features, and `gaussian` is for the features as they are.
    """

    def __init__(
        self,
        prior: Prior,
        batches: Batches,
        *,
        mean: Tensor,
        scales: list[float],
        steps: int,
        lr: float,
        objective: Objective,
        delta: float,
        seed: int,
        units: Units | None,
    ) -> None:
        self.steps, self._done, self._batches, self._seed = steps, 0, batches, seed
        self._objective, self._delta, self._n = objective, delta, len(batches.rows)
        self._center, self._layers = prior.mean, prior.layer_sizes()
        self._sizes, self._magnitudes = list(self._layers.values()), prior.layer_magnitudes()
        self.units, self._entries = units, batches.classifier.model.layout.entries
        self._factors = units and units.factors(self._entries, mean)
        d = len(mean)
        # The KL that a bound can afford grows with n, and is spread over d weights.
        self._lr = lr * min(1, math.sqrt(self._n / d))
        scale = grid.spread(scales, self._layers, mean)
        self._state, self._grad = mean.new_zeros(3, 2, d), mean.new_zeros(2, d)
        self._state[0, 0] = (mean - self._center) / scale
        self._gaussian = torch.stack([mean, scale.square()])
        self._totals = mean.new_zeros(len(scales), 2)
        self._errors = torch.zeros(1, dtype=torch.int64, device=mean.device)
        self._course = _Course(list(scales), [0.0] * len(scales), self._cost([6] * len(scales)))

    def _cost(self, indices: list[int]) -> float:
        scheme = grid.SCHEMES.index("by layer" if len(indices) > 1 else "shared") + 1
        return sum(map(grid.index_cost, [*grid.units_indices(self.units), scheme, *indices]))

    @property
    def history(self) -> dict[str, list[float]]:
        columns = dict(self._course.history)
        bound = kl_inverse(columns["error"], columns.pop("complexity"))
        return columns | {"bound": bound.tolist()}

    def gaussian(self) -> tuple[Tensor, Tensor]:
        """The posterior's mean and standard deviation."""
        mean, variance = self._gaussian
        gains = 1 if self.units is None else self.units.gains(self._entries, mean)
        return gains * mean, gains * variance.sqrt()

    def step(self, number: int) -> None:
        x, labels = self._batches[number]
        if self._factors is not None:
            x = x * self._factors
        done, chain = number / self.steps, self._batches.classifier.chain
        sharpness = _FIRST_SHARPNESS * (_LAST_SHARPNESS / _FIRST_SHARPNESS) ** done
        exponent = min(1, max(0.01, done / _SOFT))
        noise = Noise(self._seed, Stream.TRAIN, number * len(self._center))
        if chain is None or chain.shares_weights:
            self._gradient_by_weights(x, labels, noise, sharpness, exponent)
        else:
            training.surrogate_gradient(
                self._gaussian,
                x,
                labels,
                chain,
                noise,
                sharpness,
                exponent,
                self._grad,
                self._errors,
            )
        course, (fast, slow) = self._course, training.DECAYS
        course.rows += labels.shape[0]
        rate = self._lr * min(1, (number + 1) / 30) * (1 - done)
        rate *= math.sqrt(1 - slow ** (number + 1)) / (1 - fast ** (number + 1))
        training.update(
            self._gaussian,
            self._grad,
            self._state,
            self._center,
            self._sizes,
            course.scales,
            course.kl_weight,
            (rate, rate),
            self._totals,
        )
        self._done = number + 1
        if (self.steps - self._done) % min(_PERIOD, 1 + self.steps // 32) == 0:
            self._look(self._done)

    def _gradient_by_weights(
        self, x: Any, labels: Tensor, noise: Noise, sharpness: float, exponent: float
    ) -> None:
        classifier, mean, std = (
            self._batches.classifier,
            self._gaussian[0],
            self._gaussian[1].sqrt(),
        )
        flat = sampling.sample(mean, std, 1, noise).requires_grad_()
        with seeded(self._seed + noise.first_draw, flat.device), torch.enable_grad():
            output = classifier.model(flat, classifier.as_given(x))
            logits = classifier.logits(output, len(labels))
            loss = training.surrogate(logits, labels, sharpness, exponent)
            grad = torch.autograd.grad(loss, flat)[0].contiguous()
        self._grad[0], self._grad[1] = grad[0], sampling.noise_dot(grad, noise) / (2 * std)
        self._errors += errors.mistakes(logits.detach(), labels).sum()

    def _look(self, number: int) -> None:
        """Reweights the KL by the objective's slopes at the running error, and moves the scales."""
        course, done = self._course, number / self.steps
        check_progress(self._totals, "the bound", number)
        kls, slopes = self._totals.T.tolist()
        error, kl = int(self._errors) / course.rows, max(0.0, sum(kls))
        self._totals.zero_()
        self._errors.zero_()
        course.rows = 0
        c = complexity(kl, course.cost, self._n, self._delta)
        row = {"step": number, "error": error, "kl": kl, "complexity": c}
        for name, value in row.items():
            course.history.setdefault(name, []).append(value)

        # Beyond these limits the kl bound is too flat to steer by.
        recent = course.history["error"][-4:]
        q, c = min(max(sum(recent) / len(recent), 1e-3), 0.9), min(c, 1.0)
        here, by_q, by_c = self._objective(np.array([q, q + 1e-6, q]), np.array([c, c, c + 1e-6]))
        if not (by_q > here and by_c >= here):
            raise ValueError(
                f"objective must rise with the error and the complexity, also at {q, c}"
            )
        course.kl_weight = (
            float((by_c - here) / (by_q - here)) / self._n * min(1, done / _WARM) ** 2
        )

        if done < _FIXED:
            self._move_scales(slopes, _SCALE_RATE * (1 - done))
        elif not course.is_fixed:
            self._fix_scales(kls)

    def _move_scales(self, slopes: list[float], rate: float) -> None:
        course, looks = self._course, len(self._course.history["step"])
        for i, slope in enumerate(slopes):
            course.slope_squares[i] += (slope**2 - course.slope_squares[i]) / min(looks, 10)
            change = rate * slope / (math.sqrt(course.slope_squares[i]) + 1e-30)
            course.scales[i] = min(max(course.scales[i] * math.exp(-change), grid.BOTTOM), grid.TOP)

    def _fix_scales(self, kls: list[float]) -> None:
        def price(j: int, scale: float, kl: float, magnitude: float) -> float:
            # Near the best scale, a layer's KL and its noise trade off. A layer that has not moved
            # has no KL, and minds only noise that is no longer small beside its weights.
            ratio = (grid.grid_scale(j) / scale) ** 2
            noise = 0.1 * self._n * scale**2 / (magnitude**2 + scale**2) / (1 + kl)
            excess = kl / 4 * (ratio + 1 / ratio - 2) + noise * max(0, ratio - 1 - math.log(ratio))
            return grid.index_cost(j) + excess

        course, indices = self._course, []
        for layer in zip(course.scales, kls, self._magnitudes, strict=True):
            prices = {j: price(j, *layer) for j in grid.nearby_indices(layer[0])}
            indices.append(min(prices, key=prices.__getitem__))
        course.scales, course.cost = list(map(grid.grid_scale, indices)), self._cost(indices)
        course.is_fixed = True

    def estimate(self) -> float:
        """The bound at the last KL and the error of the last tenth of the run so far."""
        history = self._course.history
        last = history["error"][-max(1, len(history["error"]) // 10) :]
        return kl_inverse(sum(last) / len(last), history["complexity"][-1])

    def status(self) -> str:
        history = self._course.history
        return f"KL {history['kl'][-1]:.0f}, bound about {self.estimate():.3f}" if history else ""

    def _tensors(self) -> list[Tensor]:
        return [self._gaussian, self._state, self._totals, self._errors]

    def state_dict(self) -> dict[str, Any]:
        check_progress(self._totals, "the bound", self._done)
        return {"tensors": self._tensors(), "course": asdict(self._course)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for tensor, saved in zip(self._tensors(), state["tensors"], strict=True):
            tensor.copy_(saved)
        self._course = _Course(**state["course"])
