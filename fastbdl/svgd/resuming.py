"""Keeps a run's checkpoint up to date, and decides whether a file belongs to the run."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastbdl.distributed.ranks import Ranks
from fastbdl.distributed.shards import Shards
from fastbdl.models.seeds import resolve_seed
from fastbdl.models.storage import Checkpoint, PathLike
from fastbdl.svgd.batches import LONGER_HASH
from fastbdl.svgd.pieces import State
from fastbdl.svgd.shard_files import ShardFiles
from fastbdl.svgd.stepper import Stepper

_SKETCHED_VALUES = 2**20  # at once


class OwnRows(NamedTuple):
    """A setting of which each rank has the rows of its own particles."""

    rows: Tensor


def sketch(values: Tensor, shards: Shards | None = None) -> list[float]:
    """The length of a tensor, and its parts along two fixed directions.

    With `shards`, that of the whole matrix of which these are this rank's rows.
    """
    position = 0 if shards is None else shards.own.start * values.shape[1]
    sums = torch.zeros(3, dtype=torch.float64, device="cpu")
    for part in values.detach().flatten().split(_SKETCHED_VALUES):
        flat = part.cpu().double().nan_to_num(0.0, 0.0, 0.0)
        phases = torch.arange(position, position + len(flat), dtype=flat.dtype, device="cpu") ** 2
        sums += torch.stack([flat @ flat, flat @ phases.cos(), flat @ phases.sin()])
        position += len(flat)
    square, *parts = (sums if shards is None else shards.ranks.sum(sums)).tolist()
    return [math.sqrt(square), *parts]


def is_close(old: Any, new: list[float], tolerance: float = 1e-3) -> bool:
    """Whether two sketches differ by no more than rounding could explain."""
    return isinstance(old, list) and math.dist(old, new) <= tolerance * new[0]


class Resumer:
    """The checkpoint of one run, or with no path nothing but its seed.

    The file also keeps the state from before the learning rate began to fall. A longer run goes on
    from there, and so gives what it would have given unbroken. In a group, every rank reads the
    file, and rank 0 decides when to save and writes it.
    """

    _SPACING = 20  # times as long as a save took, from its start to the next

    def __init__(self, path: PathLike | None, kind: str, seed: int | None, ranks: Ranks) -> None:
        self._file = file = None if path is None else Checkpoint(path, kind)
        found = "none" if file is None else "new"
        if file is not None and file.state is not None:
            found = f"at step {file.state['latest']['step']}"
            seed = file.settings["seed"] if seed is None else seed
        ranks.agree(checkpoint=found)
        self.path, self.seed, self._ranks = path, ranks.seed(seed, resolve_seed), ranks
        self._before_decay: State | None = None
        self._pending: State | None = None
        # What the file holds for `_before_decay`, whose pieces are written only once.
        self._saved_before_decay: State | None = None
        self._earliest_save = 0.0

    def _require(self, file: Checkpoint, settings: dict[str, Any], shards: Shards) -> None:
        for name, values in settings.items():
            if isinstance(values, Tensor | OwnRows):
                new = sketch(values) if isinstance(values, Tensor) else sketch(values.rows, shards)
                old = file.settings.get(name)
                settings[name] = old if is_close(old, new) else new
        if file.state is not None and LONGER_HASH not in file.settings:
            settings.pop(LONGER_HASH, None)  # Not every file of this format has it.
        file.require(self._ranks.gather_objects(settings)[0])

    def start(
        self, stepper: Stepper, shards: Shards, describe: Callable[[], dict[str, Any]]
    ) -> State | None:
        """This rank's state to resume from, if any. Raises if the file is another run's.

        `describe` gives the settings that define the run. Code cannot be stored, so a function is
        given as a tensor: its values at a fixed point. These need agree only up to rounding, which
        lets a run move to another machine.
        """
        self._stepper, file = stepper, self._file
        if file is None:
            return None
        self._require(file, {"seed": self.seed, **stepper.settings, **describe()}, shards)
        saved, file.state = file.state, None
        self._shard_files = ShardFiles(file.path, shards, saved["latest"] if saved else None)
        if saved is None:
            return None
        if saved["steps"] == stepper.steps:
            if saved["before decay"]:
                self._before_decay = self._shard_files.read(saved["before decay"])
            return self._shard_files.read(saved["latest"])
        state = saved["before decay"] or saved["latest"]
        reached = saved["latest"] if stepper.steps < saved["steps"] else state
        if reached["step"] > stepper.decay_start:
            raise ValueError(
                f"checkpoint {file.path} belongs to a run of {saved['steps']} steps, and is too "
                f"far along for one of {stepper.steps}. It is untouched: ask for a longer run, or "
                "give another path"
            )
        return self._shard_files.read(state)

    def prepare(self, state: Callable[[], State]) -> None:
        """Call before a step's forward pass, which may change the model's buffers."""
        if self._file is None:
            return
        if self._stepper.step == self._stepper.decay_start:
            self._before_decay = tree_map_only(Tensor, lambda t: t.to("cpu", copy=True), state())
            self._saved_before_decay = None
        is_due: Any = self._file.due()
        if self._ranks.group is not None:
            is_due = is_due and time.monotonic() >= self._earliest_save
            is_due = self._ranks.gather_numbers(is_due)[0][0]
        self._pending = state() if is_due else None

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
        before_decay, start = self._before_decay, time.monotonic()
        if self._ranks.group is not None:
            state = self._shard_files.write(state)
            if before_decay and not self._saved_before_decay:
                self._saved_before_decay = self._shard_files.write(before_decay)
            before_decay = self._saved_before_decay
        if self._ranks.rank == 0:
            steps = self._stepper.steps
            self._file.save({"latest": state, "before decay": before_decay, "steps": steps})
            self._shard_files.keep_only(state, before_decay)
        # The file spaces its saves by its own time alone, which leaves out the shards'.
        self._earliest_save = start + self._SPACING * (time.monotonic() - start)
