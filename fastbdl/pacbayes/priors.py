"""The three ways to get a prior that owes nothing to the rows of a certificate."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastbdl.models import storage
from fastbdl.models.attributes import fingerprint, summarise
from fastbdl.models.classifier import Classifier, classifying
from fastbdl.models.data import Rows, labelled_rows
from fastbdl.models.flat import FlatModel
from fastbdl.models.layout import flatten, has_lazy_tensors, materialize
from fastbdl.models.particles import MakeModel, build_models
from fastbdl.models.posterior import GaussianPosterior, record_model, restore_module, widened
from fastbdl.models.seeds import derive_seed, resolve_seed, seeded
from fastbdl.ops.checks import check_count, check_positive
from fastbdl.pacbayes.audit import check_finite, check_repeatable, check_untrained
from fastbdl.pacbayes.bounds import check_probability
from fastbdl.pacbayes.learning import Learner, Recipe, best_recipe, default_recipes, learning_units
from fastbdl.pacbayes.runs import Batches, Run
from fastbdl.pacbayes.scales import group_sizes, own_std
from fastbdl.pacbayes.seen import hash_rows, unseen_rows

_DECLARED = ", its fixed parts declared independent of the data"


def sized_by(make_model: MakeModel, rows: Rows) -> MakeModel:
    """The factory, with any lazy layers given their weights from the shape of these rows."""

    def make() -> nn.Module:
        model = next(build_models(make_model))
        return (
            materialize(model, (rows.take(slice(2))[0],), {}) if has_lazy_tensors(model) else model
        )

    return make


class Prior:
    """Gaussians around `mean`, (d,), with the model that the weights belong to.

    Make one with `at_init`, `learn` or `from_weights`. Its standard deviations are left open:
    `certify` takes the best from a fixed list, and pays for the choice.

    >>> prior = Prior.at_init(lambda: torch.nn.Linear(3, 2), seed=0)
    >>> prior
    Prior(8 weights, a random initialisation with seed 0)
    """

    _model: FlatModel
    _mean: Tensor
    _seen: Tensor
    origin: str

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("make a prior with Prior.at_init, Prior.learn or Prior.from_weights")

    @classmethod
    def _make(cls, model: nn.Module, origin: str, seen: Tensor | None = None) -> Self:
        self, model = cls.__new__(cls), widened(model)
        check_finite("the prior", model)
        self._model, self._mean, self.origin = FlatModel(model), flatten(model), origin
        self._seen = torch.empty(0, dtype=torch.int64, device="cpu") if seen is None else seen
        return self

    @classmethod
    def at_init(
        cls, make_model: MakeModel, seed: int | None = None, *, independent_of_data: bool = False
    ) -> Self:
        """A data-free prior around a random initialisation.

        A factory that gives the same matrix under two seeds raises, unless you declare such parts
        (a pretrained backbone, a positional encoding) `independent_of_data`.
        """
        seed, models = resolve_seed(seed), build_models(make_model)
        with seeded(seed) as reseed:
            # Copied at once: a factory may reinitialise one instance.
            self = cls._make(next(models), f"a random initialisation with seed {seed}")
            if independent_of_data is True:
                self.origin += _DECLARED
            else:
                reseed("check")
                check_untrained(self.module(), widened(next(models)))
        return self

    @classmethod
    def from_weights(cls, model: nn.Module, independent_of_data: bool) -> Self:
        """A prior around these weights, on the caller's word that no certified row shaped them.

        That covers training, early stopping, model selection and normalisation statistics.
        """
        if independent_of_data is not True:
            raise ValueError(
                f"independent_of_data must be True, got {independent_of_data!r}: a prior that has "
                "seen the certificate's rows makes it invalid. Prior.learn sets rows aside for you"
            )
        return cls._make(model, "weights declared independent of the data")

    @classmethod
    def learn(
        cls,
        make_model: MakeModel,
        data: Any,
        fraction: float = 0.5,
        seed: int | None = None,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        augment: Callable[[Any], Any] | None = None,
        independent_of_data: bool = False,
        checkpoint: storage.PathLike | None = None,
        progress: bool = True,
    ) -> Self:
        """A prior around a model trained on a random `fraction` of the rows, which it remembers.

        Give later calls the same `data`, in any order: they leave those rows out. `augment` maps
        each batch of inputs to the one that is trained on. A run resumes from its `checkpoint`.
        Without `epochs`, on a few thousand rows or fewer, a quarter of the prior's own rows first
        chooses how much to regularise.
        """
        fraction, rows = check_probability("fraction", fraction), labelled_rows(data)
        count = round(fraction * len(rows))
        if not 0 < count < len(rows):
            raise ValueError(
                f"fraction must leave rows on both sides, got {fraction} of {len(rows)} rows"
            )
        size = check_count("batch_size", 128 if batch_size is None else batch_size)
        epochs = None if epochs is None else check_count("epochs", epochs)
        lr = None if lr is None else check_positive("lr", lr)
        check_repeatable(rows)
        run = Run("prior", seed, checkpoint)
        start = cls.at_init(
            sized_by(make_model, rows), run.seed, independent_of_data=independent_of_data
        )
        generator = torch.Generator().manual_seed(derive_seed(run.seed, "split"))
        rows = rows.subset(torch.randperm(len(rows), generator=generator, device="cpu")[:count])
        with classifying(start._model, start._mean, rows, run.seed) as classifier:
            seen = hash_rows(classifier, rows)
            batches = Batches(classifier, rows, size, derive_seed(run.seed, "prior"))
            units = run.units(classifier, partial(learning_units, batches))
            seed = derive_seed(run.seed, "steps")
            make = partial(Learner, lr=lr, augment=augment, seed=seed, units=units)
            recipes = [Recipe(epochs)] if epochs else default_recipes(batches.per_epoch)
            if run.is_resumed:
                recipes = [r for r in recipes if r.decay == run.saved.get("decay", 1)] or recipes
            recipe = best_recipe(recipes, batches, make, progress)
            learner = make(batches, recipe)
            settings: Any = {
                "epochs": recipe.epochs,
                "batch_size": size,
                "lr": lr,
                "augment": summarise(augment, depth=1),
            }
            settings |= {"data": storage.digest(seen), "model": start.digest()}
            settings |= {} if recipe.decay == 1 else {"decay": recipe.decay}
            run.complete(learner, settings, progress)
            model = classifier.whole_module(learner.module())
        model.train(start._model.training)
        origin = f"learnt on {count} other rows with seed {run.seed}"
        return cls._make(model, origin + _DECLARED * (independent_of_data is True), seen)

    def __repr__(self) -> str:
        return f"Prior({len(self._mean)} weights, {self.origin})"

    @property
    def mean(self) -> Tensor:
        """A copy of the (d,) mean."""
        return self._mean.clone()

    def module(self) -> nn.Module:
        """The mean as an ordinary module: train it to get a `start` for `optimize_bound`."""
        return self._model.module(self._mean)

    def layer_sizes(self) -> dict[str, int]:
        """The number of weights in each layer, in the flat vector's order."""
        return group_sizes(self._model.layout.entries, "by layer")

    def layer_magnitudes(self) -> list[float]:
        """The root mean square of each layer's weights; 1 / sqrt(size) if they are all zero."""
        parts = self._mean.cpu().double().split(list(self.layer_sizes().values()))
        return [float(part.square().mean().sqrt()) or len(part) ** -0.5 for part in parts]

    def as_posterior(self) -> GaussianPosterior:
        """The posterior that equals the prior at its own tiny scale: the mean network, at KL 0."""
        return GaussianPosterior(self.module(), own_std(self._mean)).eval()

    def digest(self) -> str:
        """A hash of the mean and of the rest of the model."""
        return storage.digest(self._mean, self._model.state, fingerprint(self.module().eval()))

    @contextmanager
    def held_out(self, data: Any, seed: int, fresh: bool) -> Iterator[tuple[Classifier, Rows]]:
        """The prior's model as a classifier, and the rows of `data` that the prior has not seen."""
        with classifying(self._model, self._mean, data, seed) as classifier:
            check_repeatable(classifier.rows)
            yield classifier, unseen_rows(classifier, self._seen, fresh)

    def save(self, path: storage.PathLike) -> None:
        """Write atomically to a file that `torch.load(path, weights_only=True)` opens."""
        content = {"mean": self._mean, "origin": self.origin, "seen": self._seen}
        storage.save(path, "prior", content | record_model(self._model))

    @classmethod
    def load(
        cls, path: storage.PathLike, make_model: MakeModel, device: torch.device | str | None = None
    ) -> Self:
        """Read what `save` wrote. A file holds no code, so `make_model` gives the layers."""
        content = storage.load(path, "prior")
        model = restore_module(make_model, content).to(device)
        return cls._make(model, content["origin"], content["seen"])


def check_prior(prior: Any) -> None:
    if not isinstance(prior, Prior):
        raise TypeError(
            "prior must come from Prior.at_init, Prior.learn or Prior.from_weights, "
            f"got a {type(prior).__name__}"
        )
