"""A model whose weights are independent Gaussians."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

from fastbdl.backends.noise import Noise, Stream
from fastbdl.distributed.ranks import Group, Ranks
from fastbdl.models import storage
from fastbdl.models.attributes import attributes, fingerprint, summarise
from fastbdl.models.classifier import classifying
from fastbdl.models.copying import copy_module
from fastbdl.models.data import Rows, as_tensor
from fastbdl.models.estimators import ErrorEstimate, Estimators
from fastbdl.models.flat import FlatModel
from fastbdl.models.layout import flatten
from fastbdl.models.particles import MakeModel, Particles, build_models
from fastbdl.models.routes import Route
from fastbdl.models.seeds import resolve_seed, seeded
from fastbdl.models.tally import Tally
from fastbdl.ops.checks import check_count, check_positive
from fastbdl.ops.sampling import check_noise, draw_vectors

# The drawn weights that a forward pass holds at a time.
_DRAWN_VALUES = 2**22


def _join(*leaves: Any) -> Any:
    return torch.cat(leaves) if isinstance(leaves[0], Tensor) else leaves[0]


def widened(model: nn.Module) -> nn.Module:
    """The model, or a float32 copy of one in half precision, whose rounding would swallow noise."""
    return copy_module(model).float() if flatten(model).element_size() < 4 else model


class GaussianPosterior(nn.Module):
    """A copy of `model` with weights w ~ N(mean, std^2), where `mean` starts at the model's own.

    `mean` and `std` are (d,), over the trainable parameters in `parameters()` order. Give `std` as
    one number or d of them. The trained parameter is `log_std`, so `std` stays positive.

    >>> q = GaussianPosterior(torch.nn.Linear(3, 2), std=0.1)
    >>> x, y = torch.randn(50, 3), torch.zeros(50)
    >>> q(x, draws=4).shape, q.count_errors((x, y), draws=4).shape
    (torch.Size([4, 50, 2]), torch.Size([4]))
    >>> q.estimate_error((x, y), passes=10).samples
    500
    """

    def __init__(self, model: nn.Module, std: Any) -> None:
        super().__init__()
        model = widened(model)
        self.model, self.training = FlatModel(model), model.training
        self.mean = nn.Parameter(flatten(model))
        self.log_std = nn.Parameter(torch.empty_like(self.mean))
        self.std = std
        # Filled in by optimize_bound: the course of its run, by column; the prior that it was
        # given; and the indices of the units in which certify should also try that prior.
        self.history: dict[str, list[float]] = {}
        self.prior: Any = None
        self.prior_units: tuple[int, ...] = ()
        self._route: Route | None = None

    @property
    def std(self) -> Tensor:
        return self.log_std.exp()

    @std.setter
    def std(self, value: Any) -> None:
        value = as_tensor(value)
        if not isinstance(value, Tensor):
            value = torch.tensor(check_positive("std", value), dtype=torch.float64, device="cpu")
        if value.shape not in ((), self.mean.shape):
            raise ValueError(
                f"std must be a number or have shape {tuple(self.mean.shape)}, "
                f"got {tuple(value.shape)}"
            )
        log_std = value.detach().cpu().double().log().to(self.mean.dtype)
        if not (valid := log_std.exp().log().isfinite()).all():
            raise ValueError(f"std must be positive and finite, got {value[~valid][0].item()}")
        self.log_std.detach().copy_(log_std)

    @property
    def route(self) -> Route:
        """How the last call ran, and why. Before any call, how rows of features would run."""
        return self._route or self.model.route(self.mean.detach()[None])

    def extra_repr(self) -> str:
        return f"d={len(self.mean)}"

    def module(self) -> nn.Module:
        """The mean network as an ordinary module. A certificate does not cover it."""
        return self.model.module(self.mean)

    def _noise(self, draws: int, seed: int | None, first_draw: int) -> Noise:
        return check_noise(resolve_seed(seed), first_draw, draws, len(self.mean))

    def sample(self, draws: int, seed: int | None = None, first_draw: int = 0) -> Particles:
        """The networks `sample_gaussian(mean, std, draws, seed=seed, first_draw=first_draw)`."""
        draws = check_count("draws", draws)
        with torch.no_grad():
            flat = draw_vectors(self.mean, self.std, draws, self._noise(draws, seed, first_draw))
        return Particles.from_flat(self.model, flat)

    def forward(self, x: Any, draws: int = 1, seed: int | None = None) -> Any:
        """`self.sample(draws, seed)(x)`, differentiable in `mean` and `log_std`.

        Only a few networks exist at a time: a backward pass draws the others again.
        """
        draws = check_count("draws", draws)
        noise, std = self._noise(draws, seed, 0), self.std
        step, self._route = max(1, _DRAWN_VALUES // len(std)), None
        # Planning runs the model once more, which a recomputation would not repeat.
        counts = {min(step, draws), (draws - 1) % step + 1}
        plans = [self.model.plan(self.mean.detach().expand(count, -1), x) for count in counts]

        def run(mean: Tensor, std: Tensor, first: int) -> Any:
            flat = draw_vectors(mean, std, min(step, draws - first), noise.shift(first))
            return self.model(flat, x)

        if draws > step and torch.is_grad_enabled():
            run = partial(checkpoint, run, use_reentrant=False)
        # The seed also fixes whatever the model draws for itself, such as dropout's masks.
        is_seeded = seed is not None and plans[0].chain is None
        with seeded(noise.seed, std.device) if is_seeded else nullcontext():
            parts = [run(self.mean, std, first) for first in range(0, draws, step)]
        return tree_map(_join, *parts) if draws > step else parts[0]

    def digest(self) -> str:
        """A hash of the means, the stds and the rest of the model, the same in every process."""
        rest = self.model.state, fingerprint(self.module().eval())
        return storage.digest(self.mean, self.log_std, *rest)

    @contextmanager
    def _estimating(self, data: Any, seed: int, ranks: Ranks) -> Iterator[tuple[Estimators, Rows]]:
        with classifying(self.model, self.mean, data, seed) as classifier:
            if ranks.size > 1:
                ranks.agree(posterior=self.digest(), data=classifier.rows.digest())
            self._route = classifier.route
            yield Estimators(classifier, self.mean, self.std), classifier.rows

    def count_errors(
        self,
        data: Any,
        draws: int,
        seed: int | None = None,
        first_draw: int = 0,
        *,
        group: Group = None,
    ) -> Tensor:
        """(draws,) int64: the rows that each network of `sample` gets wrong, in eval mode.

        Tied top logits and NaN are errors. A single logit is read by its sign. The ranks of a
        process `group` share the work: each gives all the data, and gets one process's result.
        """
        ranks = Ranks(group)
        with ranks.together():
            draws = check_count("draws", draws, least=0)
            noise = self._noise(draws, ranks.seed(seed, resolve_seed), first_draw)
            ranks.agree(call="count_errors", draws=draws, first_draw=noise.first_draw)
            with self._estimating(data, noise.seed, ranks) as (estimators, rows):
                return estimators.count(rows, draws, noise, Tally(ranks))

    def estimate_error(
        self,
        data: Any,
        passes: int = 1,
        seed: int | None = None,
        *,
        block_rows: int = 1,
        group: Group = None,
    ) -> ErrorEstimate:
        """The error of a drawn network on n rows, with a fresh network for each row in each pass.

        The result has `mean` and `samples` = n passes. With `block_rows` = B, each network scores B
        rows: that is faster for a model that is not fused, and `samples` falls to n passes / B.
        `group` is as in `count_errors`.
        """
        ranks = Ranks(group)
        with ranks.together():
            passes, block_rows = (
                check_count("passes", passes),
                check_count("block_rows", block_rows),
            )
            noise = Noise(ranks.seed(seed, resolve_seed), Stream.ESTIMATE)
            ranks.agree(call="estimate_error", passes=passes, block_rows=block_rows)
            with self._estimating(data, noise.seed, ranks) as (estimators, rows):
                return estimators.estimate(rows, passes, noise, block_rows, Tally(ranks))

    def save(self, path: storage.PathLike) -> None:
        """Write atomically to a file that `torch.load(path, weights_only=True)` opens."""
        content: dict[str, Any] = {
            "mean": self.mean,
            "log_std": self.log_std,
            "history": self.history,
        }
        content["prior_units"] = self.prior_units
        storage.save(path, "posterior", content | record_model(self.model))

    @classmethod
    def load(
        cls, path: storage.PathLike, make_model: MakeModel, device: torch.device | str | None = None
    ) -> Self:
        """Read what `save` wrote. A file holds no code, so `make_model` gives the layers."""
        content = storage.load(path, "posterior")
        self = cls(restore_module(make_model, content), 1.0)
        self.log_std.detach().copy_(content["log_std"])
        self.history, self.prior_units = content["history"], content.get("prior_units", ())
        return self.to(device)


def _summaries(module: nn.Module) -> dict[str, Any]:
    parts = frozenset(map(id, [*module.modules(), *module.parameters(), *module.buffers()]))
    return {name: summarise(value, parts) for name, value in attributes(module)}


def record_model(model: FlatModel) -> dict[str, Any]:
    """What `restore_module` needs besides the mean. A factory may draw any attribute at random."""
    module, arrays, lists = model.layout.module, {}, {}
    for name, value in attributes(module):
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            arrays[name] = as_tensor(value)
        elif type(value) is list and all(type(v) in (int, float) for v in tree_leaves(value)):
            lists[name] = value
    return {"model": model.record(), "arrays": arrays, "lists": lists, "rest": _summaries(module)}


def restore_module(make_model: MakeModel, content: Mapping[str, Any]) -> nn.Module:
    """The mean network of a saved prior or posterior."""
    with seeded(0):
        model = FlatModel.restore(build_models(make_model), content["model"])
    arrays = {name: tensor.numpy() for name, tensor in content["arrays"].items()}
    for name, value in (arrays | content["lists"]).items():
        path, _, key = name.rpartition(".")
        setattr(model.layout.module.get_submodule(path), key, value)
    found = _summaries(model.layout.module)
    for name, summary in content["rest"].items():
        if found.get(name, summary) != summary:
            raise ValueError(f"make_model must give the saved model's {name}, but it differs")
    return model.module(content["mean"])
