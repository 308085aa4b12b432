"""Many copies of one model, held as the rows of one matrix."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, count, islice
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastbdl.models import storage
from fastbdl.models.copying import copy_module
from fastbdl.models.data import as_column
from fastbdl.models.flat import FlatModel
from fastbdl.models.gradients import Gradients
from fastbdl.models.layout import has_lazy_tensors, materialize, named_tensors
from fastbdl.models.losses import LossFn
from fastbdl.models.routes import Route, global_hooks
from fastbdl.models.seeds import derive_seed, resolve_seed, seeded
from fastbdl.ops.checks import check_count, check_floats

MakeModel = Callable[[], nn.Module]


def build_models(make_model: MakeModel) -> Iterator[nn.Module]:
    """One new module after another from a factory."""
    if isinstance(make_model, nn.Module) or not callable(make_model):
        raise TypeError(
            "make_model must be a function or a class that returns a new module, "
            f"got an instance of {type(make_model).__name__}"
        )
    for _ in count():
        model = make_model()
        if not isinstance(model, nn.Module):
            raise TypeError(f"make_model must return an nn.Module, got {type(model).__name__}")
        yield model


def _check_distinct(flat: Tensor) -> None:
    if flat.shape[1] < 4 and not torch.equal(flat[1:], flat[:-1]):
        return  # Among many particles of so few weights, two can be equal by chance.
    rows_by_sum: dict[float, list[int]] = {}
    for i, total in enumerate(flat.sum(1, dtype=torch.float32).tolist()):
        for j in rows_by_sum.setdefault(total, []):
            if torch.equal(flat[i], flat[j]):
                raise ValueError(
                    f"make_model must return a new random model each time, but particles {j} and "
                    f"{i} are identical and would never separate. Does it seed itself, return one "
                    "instance or load fixed weights? Add a little noise to those"
                )
        rows_by_sum[total].append(i)


class Particles(nn.Module):
    """n models of one architecture. Row i of `flat`, (n, d), is model i's trainable parameters.

    Calling it gives what a loop over the models would, stacked: each tensor of the output leads
    with n. `seed` fixes the initial weights. Lazy layers get theirs in the first call.

    >>> p = Particles(lambda: torch.nn.Linear(3, 2), 5, seed=0)
    >>> x, y = torch.ones(4, 3), torch.zeros(4, 2)
    >>> p(x).shape, p.route.name
    (torch.Size([5, 4, 2]), 'fused')
    >>> [tuple(t.shape) for t in p.loss_and_grad(torch.nn.MSELoss(), x, y)]
    [(5,), (5, 8)]
    """

    flat: nn.Parameter
    model: FlatModel

    def __init__(
        self,
        make_model: MakeModel,
        n: int,
        seed: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        n = check_count("n", n)
        device = None if device is None else torch.device(device)
        seed = resolve_seed(seed)
        with seeded(seed, device):
            self._gather(islice(build_models(make_model), n), n, seed, device)
        if not self._lazy:
            _check_distinct(self.flat.detach())

    @classmethod
    def from_modules(cls, models: Iterable[nn.Module]) -> Self:
        """Particles that start as copies of these modules."""
        models = list(models)
        if not models:
            raise ValueError("models must hold at least one module, got none")
        for model in models:
            named_tensors(model)
        if len(set(map(id, models))) < len(models):
            raise ValueError(
                "models must be different modules, got one of them twice: "
                "identical particles never separate"
            )
        self = cls.__new__(cls)
        self._gather(iter(models), len(models), None, None)
        return self

    @classmethod
    def from_flat(cls, model: nn.Module, flat: Tensor) -> Self:
        """Particles whose weights are `flat`, (n, d), itself, with the rest copied from `model`."""
        check_floats("flat", flat, "n", "d")
        shared = model if isinstance(model, FlatModel) else FlatModel(model)
        if flat.shape[1] != shared.size or not len(flat):
            raise ValueError(f"flat must have shape (n, {shared.size}), got {tuple(flat.shape)}")
        return cls._assemble(shared.repeat(len(flat)).to(flat), flat, None)

    @classmethod
    def _assemble(cls, model: FlatModel, flat: Tensor, seed: int | None) -> Self:
        self = cls.__new__(cls)
        self._start(seed, nn.Parameter(flat.detach()))
        self._adopt(model)
        return self

    def _start(self, seed: int | None, flat: nn.Parameter) -> None:
        super().__init__()
        self.seed, self.flat = seed, flat
        self._lazy: list[nn.Module] = []

    def _adopt(self, model: FlatModel) -> None:
        self.model, self.gradients, self.training = model, Gradients(model), model.training

    def _gather(
        self, models: Iterator[nn.Module], n: int, seed: int | None, device: torch.device | None
    ) -> None:
        first = next(models)
        models = chain([first], models)
        if device is not None:
            models = (copy_module(model).to(device) for model in models)
        if has_lazy_tensors(first):
            lazy = [copy_module(model) for model in models]
            like = next(lazy[0].parameters())
            empty: Any = nn.UninitializedParameter()
            empty.data = like.data.new_empty(0)
            self._start(seed, empty)
            self._lazy, self.training = lazy, first.training
        else:
            model, flat = FlatModel.stack(models, n)
            self._start(seed, nn.Parameter(flat))
            self._adopt(model)

    def train(self, mode: bool = True) -> Self:
        for model in self._lazy:
            model.train(mode)
        return super().train(mode)

    def materialize(self, *args: Any, **kwargs: Any) -> None:
        """Give lazy layers their weights, from a batch of inputs. The first call does this."""
        if not self._lazy:
            return
        like = torch.empty(0, device=self.flat.device, dtype=self.flat.dtype)
        with seeded(derive_seed(resolve_seed(self.seed), "lazy"), like.device):
            models = (materialize(model.to(like), args, kwargs) for model in self._lazy)
            with torch.inference_mode(False):
                model, flat = FlatModel.stack(models, len(self._lazy))
                self.flat.materialize(flat.shape)  # type: ignore[attr-defined]
                self.flat.detach().copy_(flat)
        self._lazy = []
        self._adopt(model)

    def _require_weights(self) -> None:
        if self._lazy:
            raise ValueError("the model has lazy layers with no weights yet: call it on a batch")

    def __len__(self) -> int:
        return len(self._lazy or self.flat)

    def extra_repr(self) -> str:
        return f"n={len(self)}" + ("" if self._lazy else f", d={self.model.size}")

    @property
    def route(self) -> Route:
        """How the last call ran, and why. Before any call, how rows of features would run."""
        return Route("loop", "it has lazy layers") if self._lazy else self.model.route(self.flat)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A global hook belongs on the models. Here it would be applied to their outputs again.
        if global_hooks()[0] and not (self._forward_hooks or self._forward_pre_hooks):
            return self.forward(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.materialize(*args, **kwargs)
        return self.model.forward(self.flat, *args, **kwargs)

    def loss_and_grad(self, loss_fn: LossFn, x: Any, y: Any) -> tuple[Tensor, Tensor]:
        """loss_fn(model_i(x), y) for each particle, (n,), and its gradient in row i, (n, d).

        `loss_fn` is any function that gives a mean over rows. For a model with several inputs, `x`
        is a tuple or a dict. Neither result has a graph, and `flat.grad` is left alone.
        """
        if self._lazy:
            self.materialize(x)
        flat = self.flat
        task, inputs, y = self.gradients.prepare(flat, loss_fn, x, as_column(y))
        return task(flat, inputs, y)

    def module(self, i: int) -> nn.Module:
        """Particle i as an ordinary module, which shares nothing with these particles."""
        self._require_weights()
        if not -len(self) <= i < len(self):
            raise IndexError(f"i must be in 0..{len(self) - 1}, got {i}")
        return self.model.module(self.flat[i], i % len(self))

    def record(self) -> dict[str, Any]:
        """These particles as tensors and plain values, for `restore`."""
        self._require_weights()
        return {"flat": self.flat.detach(), "seed": self.seed, "model": self.model.record()}

    @classmethod
    def restore(cls, make_model: MakeModel, record: Mapping[str, Any]) -> Self:
        """The particles of a `record`, on the CPU."""
        with seeded(record["seed"] or 0):
            model = FlatModel.restore(build_models(make_model), record["model"])
        return cls._assemble(model, record["flat"], record["seed"])

    def save(self, path: storage.PathLike) -> None:
        """Write atomically to a file that `torch.load(path, weights_only=True)` opens."""
        storage.save(path, "particles", self.record())

    @classmethod
    def load(
        cls,
        path: storage.PathLike,
        make_model: MakeModel,
        device: torch.device | str | None = None,
    ) -> Self:
        """Read what `save` wrote. A file holds no code, so `make_model` gives the layers."""
        return cls.restore(make_model, storage.load(path, "particles")).to(device)
