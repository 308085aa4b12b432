"""Moves a matrix of particles along the SVGD direction, with an optimizer and a schedule."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from fastbdl.backends import updates
from fastbdl.distributed.shards import Shards
from fastbdl.models.attributes import summarise
from fastbdl.ops.checks import check_positive
from fastbdl.svgd.kernels import Kernel
from fastbdl.svgd.optimizer import check_optimizer, plain_options
from fastbdl.svgd.sharding import check_divisible

MakeOptimizer = Callable[..., Optimizer]
Schedule = str | Callable[[Optimizer], LRScheduler]


# With torch's 0.999, Adam is slow to notice a rising gradient. Deep networks then take steps of
# several times lr at once, which kills their ReLUs, and the prior never lets them recover.
BETAS = (0.9, 0.98)
# The share of a run after which lr falls along a cosine, to reach zero at the end.
_DECAY_STARTS = {"constant": 1.0, "cooldown": 2 / 3, "cosine": 0.0}


def _build_optimizer(make: Any, x: Tensor, lr: float) -> Optimizer:
    if not callable(make):
        raise TypeError(
            "optimizer must be a class such as torch.optim.SGD, or a function from the parameters "
            f"to an optimizer, got {make!r:.60}"
        )
    has_own_lr = isinstance(make, partial) and "lr" in make.keywords
    takes_lr = "lr" in inspect.signature(make).parameters and not has_own_lr
    optimizer = make([x], lr=lr) if takes_lr else make([x])
    check_optimizer(optimizer)
    return optimizer


class Stepper:
    """Owns the (n, d) matrix `x` of a run of `steps` steps, and `previous`, one step older.

    Without an `optimizer` or a torch scheduler it runs Adam in one kernel: `torch.optim` alone
    takes longer than a whole step of a small model.
    """

    def __init__(
        self,
        x: Tensor,
        kernel: Kernel,
        steps: int,
        lr: float,
        optimizer: MakeOptimizer | None,
        schedule: Schedule,
    ) -> None:
        self.x, self.previous, self._has_rows = x, x.clone(), len(x) > 0
        self.kernel, self.step, self.steps, self.decay_start = kernel, 0, steps, steps
        self._lr = check_positive("lr", lr)
        self._optimizer: Optimizer | None = None
        self._scheduler: LRScheduler | None = None
        if not callable(schedule) and schedule not in _DECAY_STARTS:
            raise ValueError(
                f"schedule must be one of {tuple(_DECAY_STARTS)}, or a function from the optimizer "
                f"to a torch scheduler, got {schedule!r}"
            )
        self.settings: dict[str, Any] = {"kernel": kernel.name, "lengthscale": kernel.lengthscale}
        if optimizer is None and not callable(schedule):
            self._moments = torch.zeros(2, *x.shape, dtype=x.dtype, device=x.device).unbind()
            self.settings["lr"] = self._lr
        else:
            make = partial(torch.optim.Adam, betas=BETAS) if optimizer is None else optimizer
            self._optimizer = _build_optimizer(make, x, self._lr)
            group = self._optimizer.param_groups[0]
            self._lr = float(group["lr"])
            self.settings["optimizer"] = type(self._optimizer).__name__, plain_options(group)
        if isinstance(schedule, str):
            self.decay_start = int(_DECAY_STARTS[schedule] * steps)
            self.settings["schedule"] = schedule
        else:
            assert self._optimizer is not None
            self._scheduler = scheduler = schedule(self._optimizer)
            if not isinstance(scheduler, LRScheduler):
                raise TypeError(f"schedule must return a torch scheduler, got {scheduler!r:.60}")
            self.settings["schedule"] = summarise(scheduler, frozenset([id(self._optimizer)]))

    @property
    def is_plain(self) -> bool:
        """Whether a step is `adam_step` and nothing else."""
        return self._optimizer is None

    def check_alike(self, shards: Shards) -> None:
        """Require that every rank takes the same steps, on particles of one kind."""
        check_divisible(self._optimizer, shards)
        kind = self.x.shape[1], self.x.dtype, self.x.device.type
        settings = {
            "the number of steps": self.steps,
            "the particles' size, dtype and device": kind,
        }
        shards.ranks.agree(**self.settings, **settings)

    def _lr_at(self, step: int) -> float:
        if self.decay_start >= min(step, self.steps):
            return self._lr
        fallen = (step - self.decay_start) / (self.steps - self.decay_start)
        return self._lr * ((1 + math.cos(math.pi * min(1.0, fallen))) / 2)

    def factors(self, step: int) -> tuple[float, float]:
        """Adam's rate and correction in a step."""
        first, second = 1 - BETAS[0] ** (step + 1), 1 - BETAS[1] ** (step + 1)
        return self._lr_at(step) / first, second**-0.5

    def adam_step(self, score: Tensor, rate: Any, correction: Any) -> None:
        """The kernels of a step, uncounted. On a GPU its `factors` may be 0-d tensors."""
        direction, (mean, square) = self.kernel.direction(self.x, score), self._moments
        if self._has_rows:
            updates.adam_ascent(
                self.x, direction, mean, square, *BETAS, rate, correction, self.previous
            )
        self.x, self.previous = self.previous, self.x

    def advance(self, score: Tensor) -> None:
        """One step, given the gradient of log p at each particle. `score` may be overwritten."""
        if self._optimizer is None:
            self.adam_step(score, *self.factors(self.step))
        else:
            direction = self.kernel.direction(self.x, score)
            if self._scheduler is None:
                self._optimizer.param_groups[0]["lr"] = self._lr_at(self.step)
            self.previous.copy_(self.x)
            self.x.grad = direction.neg_()
            self._optimizer.step()
        self.step += 1

    def end_period(self, loss: Callable[[], float]) -> None:
        """Step a torch scheduler."""
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(loss())
        elif self._scheduler is not None:
            self._scheduler.step()

    def state(self) -> dict[str, Any]:
        """What `load` needs. Its tensors are live: save it before the next step."""
        return {
            "x": self.x,
            "step": self.step,
            "optimizer": self._moments if self._optimizer is None else self._optimizer.state_dict(),
            "scheduler": None if self._scheduler is None else self._scheduler.state_dict(),
        }

    def load(self, state: dict[str, Any]) -> None:
        self.previous.copy_(self.x.copy_(state["x"]))
        self.step = state["step"]
        if self._optimizer is None:
            for moment, saved in zip(self._moments, state["optimizer"], strict=True):
                moment.copy_(saved)
        else:
            self._optimizer.load_state_dict(state["optimizer"])
        if self._scheduler is not None:
            self._scheduler.load_state_dict(state["scheduler"])
