"""One run of the network trainer: its steps, its history and its checkpoints."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from fastbdl.distributed.shards import Shards
from fastbdl.models.particles import Particles
from fastbdl.svgd.batches import Batches
from fastbdl.svgd.faults import check_finite
from fastbdl.svgd.pieces import common_values
from fastbdl.svgd.resuming import Resumer
from fastbdl.svgd.sprint import Sprint, suits
from fastbdl.svgd.stepper import Stepper
from fastbdl.svgd.target import Target


class Run:
    """Everything that a step changes. It can be saved before any step, and resumed from there.

    The global generators are reseeded from the step's number, so their states need no saving.
    """

    def __init__(
        self,
        particles: Particles,
        batches: Batches,
        target: Target,
        stepper: Stepper,
        reseed: Callable[..., None],
        resumer: Resumer,
        shards: Shards,
    ) -> None:
        self.particles, self.batches, self.target, self.stepper = (
            particles,
            batches,
            target,
            stepper,
        )
        self._reseed, self._resumer, self.shards = reseed, resumer, shards
        self.history: dict[str, list[float]] = {"loss": [], "lengthscale": [], "kernel": []}
        # The model's buffers as they were before the last step's forward pass.
        self._has_buffers = bool(particles.model.changing_state())
        self.previous_buffers = self._buffers()
        may_sprint = shards.ranks.group is None and suits(batches, stepper)
        self._sprint = Sprint(batches, target, stepper, reseed) if may_sprint else None
        self._has_seen_an_epoch = False
        self._begin_epoch()

    @property
    def epoch(self) -> int:
        return len(self.history["loss"])

    def _buffers(self) -> list[Tensor]:
        if not self._has_buffers:
            return []
        return [buffer.clone() for buffer in self.particles.model.changing_state()]

    def _begin_epoch(self) -> None:
        self._batch, self._total_loss = 0, 0.0
        self._generator_states = [generator.get_state() for generator in self.batches.generators]

    def _state(self) -> dict[str, Any]:
        model, state = self.particles.model, self.stepper.state()
        if self.shards.ranks.group is not None:
            state["common"] = common_values(model, self.shards)
        return state | {
            "model": model.record(),
            "history": self.history,
            "batch": self._batch,
            "total loss": self._total_loss,
            "generators": self._generator_states,
        }

    def load(self, state: dict[str, Any]) -> None:
        self.stepper.load(state)
        if self.shards.own:
            self.particles.model.load(state["model"])
        self.history, self._batch = state["history"], state["batch"]
        self._total_loss = state["total loss"]
        self._generator_states = state["generators"]
        for generator, saved in zip(self.batches.generators, state["generators"], strict=True):
            generator.set_state(saved)
        self.previous_buffers = self._buffers()

    def _remaining_batches(self) -> Iterator[tuple[Any, Any]]:
        self._reseed("epoch", self.epoch)
        batches, done = iter(self.batches), self._batch
        if self.batches.is_in_memory:
            return islice(batches, done, None)
        return islice(self._reseeding(batches), done, None)

    def _reseeding(self, batches: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        """A dataset's own random numbers must not depend on how many the model has used."""
        self._reseed("batch", self.epoch, 0)
        for position, batch in enumerate(batches, 1):
            yield batch
            self._reseed("batch", self.epoch, position)

    def _step(self, inputs: Any, y: Any) -> None:
        stepper = self.stepper
        self._resumer.prepare(self._state)
        buffers = self._buffers()
        loss, score = self.target(stepper.x, inputs, y, stepper.step, self._reseed)
        total = check_finite(stepper.step, self.shards, loss=loss, gradient=score)
        self._resumer.commit()
        self.previous_buffers = buffers
        stepper.advance(score)
        self._total_loss += total
        self._batch += 1

    def _train_epoch(self, after_steps: Callable[[int], Any]) -> None:
        for inputs, y in self._remaining_batches():
            self._step(inputs, y)
            after_steps(1)
        if not self._batch:
            raise ValueError(
                f"dataloader must give a batch in each epoch, got none in {self.epoch}"
            )
        self._end_epoch(self._total_loss, self._batch)

    def _end_epoch(self, total_loss: float, batches: int, statistics: Any = None) -> None:
        loss = total_loss / batches / self.shards.total
        lengthscale, kernel = self.stepper.kernel.summary(self.stepper.previous, statistics)
        for values, value in zip(self.history.values(), (loss, lengthscale, kernel), strict=True):
            values.append(value)
        self.stepper.end_period(lambda: loss)
        self._begin_epoch()

    def train_some(self, epochs: int, after_steps: Callable[[int], Any] = lambda _: None) -> None:
        """At least one epoch and at most `epochs`: in a sprint, or else one step by step."""
        if self._sprint is not None and self._has_seen_an_epoch:
            epochs = int(min(epochs, self._resumer.unseen_steps() / len(self.batches)))
            results = self._sprint.run(self.epoch, epochs) if epochs else []
            for total_loss, batches, statistics in results or ():
                self._end_epoch(total_loss, batches, statistics)
                after_steps(batches)
            if results:
                return
            if results is None:
                self._sprint = None
        self._has_seen_an_epoch |= self._batch == 0
        self._train_epoch(after_steps)

    def train(self, epochs: int, progress: bool) -> None:
        label = f"SVGD, {self.shards.total} particles"
        total, done = epochs * len(self.batches), self.stepper.step
        with tqdm(desc=label, total=total, initial=done, unit="step", disable=not progress) as bar:
            while self.epoch < epochs:
                self.train_some(epochs - self.epoch, bar.update)
                if progress:
                    loss, route = self.history["loss"][-1], self.particles.route.name
                    bar.set_postfix_str(f"epoch {self.epoch}, loss {loss:.4g}, {route}", False)
        check_finite(self.stepper.step, self.shards, position=self.stepper.x)
        self._resumer.finish(self._state)
