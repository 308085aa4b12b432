"""Keeps a run's checkpoint up to date, and decides whether a file belongs to the run."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastbdl.models.seeds import resolve_seed
from fastbdl.models.storage import Checkpoint, PathLike
from fastbdl.svgd.stepper import Stepper

State = dict[str, Any]


def sketch(values: Tensor) -> list[float]:
    """The length of a tensor, and its parts along two fixed directions."""
    flat = values.detach().flatten().cpu().double().nan_to_num(0.0, 0.0, 0.0)
    phases = torch.arange(len(flat), dtype=flat.dtype, device="cpu").square()
    return [flat.norm().item(), (flat @ phases.cos()).item(), (flat @ phases.sin()).item()]


def is_close(old: Any, new: list[float]) -> bool:
    """Whether two sketches differ by no more than rounding could explain."""
    return isinstance(old, list) and math.dist(old, new) <= 1e-3 * new[0]


class Resumer:
    """The checkpoint of one run, or with no path nothing but its seed.

    The file also keeps the state from before the learning rate began to fall. A longer run goes on
    from there, and so gives what it would have given unbroken.
    """

    def __init__(self, path: PathLike | None, kind: str, seed: int | None) -> None:
        self._file = None if path is None else Checkpoint(path, kind)
        if seed is None and self._file is not None and self._file.state is not None:
            seed = self._file.settings["seed"]
        self.seed = resolve_seed(seed)
        self._before_decay: State | None = None
        self._pending: State | None = None

    def start(self, stepper: Stepper, describe: Callable[[], dict[str, Any]]) -> State | None:
        """The state to resume from, if any. Raises if the file is another run's.

        `describe` gives the settings that define the run. Code cannot be stored, so a function is
        given as a tensor: its values at a fixed point. These need agree only up to rounding, which
        lets a run move to another machine.
        """
        self._stepper, file = stepper, self._file
        if file is None:
            return None
        settings = {"seed": self.seed, **stepper.settings, **describe()}
        for name, values in settings.items():
            if isinstance(values, Tensor):
                new = sketch(values)
                old = file.settings.get(name)
                settings[name] = old if is_close(old, new) else new
        file.require(settings)
        saved, file.state = file.state, None
        if saved is None:
            return None
        if saved["steps"] == stepper.steps:
            self._before_decay = saved["before decay"]
            return saved["latest"]
        state = saved["before decay"] or saved["latest"]
        reached = saved["latest"] if stepper.steps < saved["steps"] else state
        if reached["step"] > stepper.decay_start:
            raise ValueError(
                f"checkpoint {file.path} belongs to a run of {saved['steps']} steps, and is too "
                f"far along for one of {stepper.steps}. It is untouched: ask for a longer run, or "
                "give another path"
            )
        return state

    def prepare(self, state: Callable[[], State]) -> None:
        """Call before a step's forward pass, which may change the model's buffers."""
        if self._file is None:
            return
        if self._stepper.step == self._stepper.decay_start:
            self._before_decay = tree_map_only(Tensor, lambda t: t.to("cpu", copy=True), state())
        self._pending = state() if self._file.due() else None

    def unseen_steps(self) -> float:
        """How many steps may pass from now without a call of `prepare`."""
        if self._file is None:
            return math.inf
        ahead = self._stepper.decay_start - self._stepper.step
        return 0 if self._file.due() else math.inf if ahead < 0 else ahead

    def commit(self) -> None:
        """Call before the update, once a finite loss has shown the prepared state to be good."""
        if self._pending is not None:
            self._save(self._pending)
            self._pending = None

    def finish(self, state: Callable[[], State]) -> None:
        if self._file is not None:
            self._save(state())

    def _save(self, state: State) -> None:
        assert self._file is not None
        steps = self._stepper.steps
        self._file.save({"latest": state, "before decay": self._before_decay, "steps": steps})
