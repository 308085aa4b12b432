"""What `train_svgd` returns: the particles, their history, their predictions and their file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fastbdl.distributed.shards import Shards
from fastbdl.models import storage
from fastbdl.models.data import Rows, fit_shape, move
from fastbdl.models.flat import join
from fastbdl.models.particles import Particles
from fastbdl.models.routes import Route
from fastbdl.models.tracing import tensors_in
from fastbdl.ops.checks import check_positive, working
from fastbdl.svgd.gathering import predict_all, whole_record
from fastbdl.svgd.likelihoods import NORMALISED, PROBABILITY, REGRESSION
from fastbdl.svgd.prediction import Mode, class_log_probs, predict, read, select_modes
from fastbdl.svgd.predictive import CategoricalMixture, GaussianMixture

_SAVED = ("history", "link", "noise_std", "weight_precision")


def residual_std(particles: Particles, rows: Rows) -> Tensor:
    """The root mean square of each particle's residuals, (n, outputs) or, if padded, (n, 1)."""
    total: Any = 0
    count = 0
    for _, outputs, y in predict(particles, rows):
        errors = working(outputs) - fit_shape(move(y, outputs), outputs.shape[1:])
        width = errors.shape[-1] if errors.ndim > 2 and rows.block is None else 1
        errors = errors.reshape(len(errors), -1, width)
        total, count = total + errors.square().sum(1), count + errors.shape[1]
    return (total / count).sqrt()


@dataclass
class Fit:
    """Trained particles, in eval mode.

    Attributes:
        history: for each epoch, the mean "loss" over batches and particles, and at its last step
            the "lengthscale" and the mean off-diagonal "kernel" value.
        link: what the loss says the outputs are, or None for a loss of one's own.
        noise_std: (n,) as `GaussianLikelihood` learnt it. Under another of torch's regression
            losses, (n, outputs): the root mean square of the training residuals.
        weight_precision: (n,) as `HierarchicalPrior` learnt it.
        shards: after training with a `group`, which particles each rank has. `particles` are then
            this rank's, or one of NaN if it has none. The rest covers them all, and every rank
            must call each method, with the same arguments.
    """

    particles: Particles
    history: dict[str, list[float]] = field(default_factory=dict, repr=False)
    link: str | None = None
    noise_std: Tensor | None = field(default=None, repr=False)
    weight_precision: Tensor | None = field(default=None, repr=False)
    shards: Shards | None = field(default=None, repr=False)
    # What a rank without particles runs to learn the outputs' shapes: a model may refuse NaN.
    _stand_in: Tensor | None = field(default=None, repr=False, init=False)

    def _count(self) -> int:
        return len(self.particles) if self.shards is None else self.shards.total

    def _together(self) -> AbstractContextManager[None]:
        return nullcontext() if self.shards is None else self.shards.ranks.together()

    def _outputs(self, data: Any) -> Iterator[tuple[Any, Any, Any]]:
        if self.shards is None:
            return predict(self.particles, read(data))
        return predict_all(self.particles, read(data), self.shards, self._stand_in)

    @property
    def route(self) -> Route:
        return self.particles.route

    def _class_link(self) -> str | None:
        """What class scores are: the loss tells, or else the model's last operation."""
        plan = self.particles.model.last_plan
        if self.link not in (None, REGRESSION) or plan is None:
            return self.link
        return {"sigmoid": PROBABILITY, "_softmax": NORMALISED}.get(plan.last_operation)

    def posterior_pred(
        self, data: Any, f_reg: bool = True, mode: str | Sequence[str] | None = None
    ) -> dict[str, Tensor]:
        """One tensor for each mode, over the B rows of `data` in their unshuffled order.

        `data` is as for training, or the inputs alone. Results are on the inputs' device.

        | f_reg | mode | shape |
        | --- | --- | --- |
        | True | "mean" (the default), "median" (the lower), "min", "max", "std" | (B, out) |
        | True | "pred" | (B, n, out) |
        | False | "mean_prob" (the default), "std" of the probabilities | (B, C) |
        | False | "logits", "prob" | (B, n, C) |
        | False | "mode", the class with most votes | (B,) |

        "std" is unbiased and leaves out the noise; `predictive` includes it.

        >>> fit = Fit(Particles(lambda: torch.nn.Linear(3, 2), 5, seed=0))
        >>> [t.shape for t in fit.posterior_pred(torch.ones(4, 3), mode=["std", "pred"]).values()]
        [torch.Size([4, 2]), torch.Size([4, 5, 2])]
        """

        def reduce(mode: Mode, device: torch.device, outputs: Tensor) -> Tensor:
            return mode(outputs.transpose(0, 1), self._class_link()).to(device)

        blocks = []
        with self._together():
            modes = select_modes(mode, f_reg, self._count())
            for x, outputs, _ in self._outputs(data):
                device = tensors_in(x)[0].device
                reducers = {name: partial(reduce, mode, device) for name, mode in modes.items()}
                blocks.append({k: tree_map_only(Tensor, f, outputs) for k, f in reducers.items()})
        return join(torch.cat, blocks)

    def predictive(
        self, data: Any, *, f_reg: bool | None = None, noise_std: float | None = None
    ) -> GaussianMixture | CategoricalMixture:
        """The distribution of new targets for the rows of `data`.

        After training with a loss of one's own, give `f_reg=False` for class logits, or the
        `noise_std` of a regression.
        """
        with self._together():
            return self._predict(data, f_reg, noise_std)[0]

    def evaluate(
        self, data: Any, *, f_reg: bool | None = None, noise_std: float | None = None
    ) -> dict[str, float]:
        """The `metrics` of `predictive(data)` on the data's targets."""
        with self._together():
            mixture, targets = self._predict(data, f_reg, noise_std)
            if targets is None:
                raise TypeError("data must hold (input, target) pairs, got inputs alone")
            return mixture.metrics(targets)

    def _predict(
        self, data: Any, f_reg: bool | None, noise_std: float | None
    ) -> tuple[GaussianMixture | CategoricalMixture, Tensor | None]:
        if f_reg is None:
            f_reg = self.link in (REGRESSION, None) or noise_std is not None
        noise = self.noise_std
        if noise_std is not None:
            noise = torch.full((self._count(),), check_positive("noise_std", noise_std))
        if f_reg and noise is None:
            raise ValueError(
                "this fit has no noise level: give noise_std for a regression, or f_reg=False "
                "for class logits"
            )
        outputs, targets = join(
            torch.cat, [(_by_row(output), y) for _, output, y in self._outputs(data)]
        )
        if noise is None or not f_reg:
            return CategoricalMixture(class_log_probs(outputs, self._class_link())), targets
        # To (n, 1, ..., outputs), against one row of the means.
        noise = noise.reshape(len(noise), *[1] * (outputs.ndim - 3), *[-1] * (outputs.ndim > 2))
        return GaussianMixture(outputs, noise.to(outputs)), targets

    def save(self, path: storage.PathLike) -> None:
        """Write atomically to a file that `torch.load(path, weights_only=True)` opens.

        In a group, rank 0 collects all the particles and writes them.
        """
        particles, shards = self.particles, self.shards
        with self._together():
            record = particles.record() if shards is None else whole_record(particles, shards)
            if record is not None:
                saved = {name: getattr(self, name) for name in _SAVED}
                storage.save(path, "fit", saved | {"particles": record})

    @classmethod
    def load(
        cls,
        path: storage.PathLike,
        nn: Callable[..., nn.Module],
        *args: Any,
        device: torch.device | str | None = None,
    ) -> Self:
        """Read what `save` wrote. A file holds no code, so `nn(*args)` gives the layers."""
        saved = storage.load(path, "fit")
        particles = Particles.restore(factory(nn, args), saved["particles"]).to(device)
        return cls(particles, *(saved[name] for name in _SAVED))


def factory(nn: Any, args: tuple[Any, ...]) -> Callable[[], Any]:
    """`nn(*args)` as a function. What is no factory passes through, for `Particles` to refuse."""
    return nn if isinstance(nn, torch.nn.Module) or not callable(nn) else partial(nn, *args)


def _by_row(outputs: Any) -> Tensor:
    if not isinstance(outputs, Tensor):
        raise TypeError(f"the model must return one tensor here, got a {type(outputs).__name__}")
    return working(outputs).transpose(0, 1)
