"""Runs a small model's epochs on a GPU from CUDA graphs, without waiting for any of their steps.

The losses are read once, at the end. If one is not finite the whole sprint is undone, and the
run repeats it step by step: the kernels repeat their bits, so it meets the same fault and names it.
"""

import math
from collections.abc import Callable
from itertools import islice

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastbdl.backends import graphs
from fastbdl.models.data import move
from fastbdl.models.gradients import Task
from fastbdl.svgd.batches import Batches
from fastbdl.svgd.stepper import Stepper
from fastbdl.svgd.target import Target

_GRAPH_STEPS = 16
_SPRINT_STEPS = 512  # or one epoch, if that is longer
_MOST_BYTES = 2**26  # of particles: past this, a step hides its launches by itself

# An epoch's summed loss, its number of batches, and `Kernel.statistics` at its end.
Epoch = tuple[float, int, list[float]]


def suits(batches: Batches, stepper: Stepper) -> bool:
    """Whether a run may sprint, provided that its model and its loss have kernels."""
    return (
        graphs.can_capture(stepper.x)
        and stepper.is_plain
        and stepper.x.nbytes <= _MOST_BYTES
        and batches.row_bytes > 0
    )


class Sprint:
    def __init__(
        self, batches: Batches, target: Target, stepper: Stepper, reseed: Callable[..., None]
    ) -> None:
        self._batches, self._target, self._stepper, self._reseed = batches, target, stepper, reseed
        self._tasks: dict[int, Task] = {}

    def run(self, first: int, most: int) -> list[Epoch] | None:
        """Up to `most` epochs from epoch `first`, or None and no change if they need more care."""
        stepper, generators = self._stepper, self._batches.generators
        saved, previous = tree_map_only(Tensor, Tensor.clone, (stepper.state(), stepper.previous))
        states = [generator.get_state() for generator in generators]
        count = min(most, math.ceil(_SPRINT_STEPS / len(self._batches)))
        if epochs := self._attempt(range(first, first + count)):
            return epochs
        stepper.load(saved)
        stepper.previous.copy_(previous)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        return None

    def _attempt(self, numbers: range) -> list[Epoch] | None:
        stepper, reports, layout = self._stepper, [], []
        for number in numbers:
            self._reseed("epoch", number)
            lengths: list[int] = []
            layout.append(lengths)
            for inputs, y, sizes in self._batches.stretches(_GRAPH_STEPS, graphs.MOST_BYTES // 2):
                if not self._knows(inputs, y, sizes):
                    return None
                steps = range(stepper.step, stepper.step + len(sizes))
                factors = torch.tensor(
                    [*map(stepper.factors, steps)], dtype=torch.float32, device="cpu"
                )
                arguments = [
                    t.to(stepper.x.device, non_blocking=True) for t in (factors, inputs, y)
                ]
                # A step that was taken alone has made x and `previous` change places.
                reports.append(graphs.replayed(self._steps, *arguments, sizes, id(stepper.x)))
                stepper.step += len(sizes)
                lengths.append(len(sizes))
        # A score that is not finite leaves its mark in the particles for good.
        *values, position = torch.cat([*reports, stepper.x.sum().view(1)]).tolist()
        unread, epochs = iter(values), []
        for lengths in layout:
            total = 0.0
            for length in lengths:
                for loss in islice(unread, length):
                    total += loss
                statistics = [*islice(unread, 2)]
            epochs.append((total, sum(lengths), statistics))
        return epochs if math.isfinite(position + sum(epoch[0] for epoch in epochs)) else None

    def _knows(self, inputs: Tensor, y: Tensor, sizes: tuple[int, ...]) -> bool:
        for size in set(sizes) - self._tasks.keys():
            if (task := self._target.kernel_task(inputs, y, size)) is None:
                return False
            self._tasks[size] = task
        return True

    def _steps(self, factors: Tensor, inputs: Tensor, y: Tensor, sizes: tuple, _: int) -> Tensor:
        """Moves the particles in place. Returns each step's summed loss, then the statistics."""
        stepper = self._stepper
        if len(sizes) % 2:  # so that both matrices end where they began
            stepper.x, stepper.previous = stepper.previous.copy_(stepper.x), stepper.x
        report = stepper.x.new_full((len(sizes) + 2,), math.nan)
        batches = (move(column, stepper.x).split_with_sizes(sizes) for column in (inputs, y))
        for k, (size, *batch) in enumerate(zip(sizes, *batches, strict=True)):
            loss, score = self._target.unchecked(self._tasks[size], stepper.x, *batch)
            torch.sum(loss, 0, out=report[k])
            stepper.adam_step(score, *factors[k])
        if statistics := stepper.kernel.statistics(stepper.previous):
            for slot, value in zip(report[-2:], statistics, strict=True):
                slot.fill_(value)  # A copy of a lengthscale from the host could not be captured.
        return report
