"""What long runs share: batches, progress and checkpoints."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Protocol

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastbdl.models import storage
from fastbdl.models.classifier import Classifier, join_rows, select_rows
from fastbdl.models.data import Rows
from fastbdl.models.seeds import derive_seed, resolve_seed
from fastbdl.models.tracing import tensors_in
from fastbdl.pacbayes.units import Units

# Prepared rows are kept in memory up to this many bytes, and read again for each batch beyond it.
_KEPT_BYTES = 2**32


class Batches:
    """Shuffled batches of prepared rows. The seed and a step's number fix its batch."""

    def __init__(self, classifier: Classifier, rows: Rows, size: int, seed: int) -> None:
        self.classifier, self.rows, self._size, self._seed = classifier, rows, size, seed
        self.per_epoch = -(-len(rows) // size)
        self._epoch, self._order = -1, list[Tensor]()
        kept: list[tuple[Any, Tensor]] = []
        nbytes = 0
        for piece in classifier.batches(rows):
            for tensor in tensors_in(piece):
                # A sum is finite only if its terms are, and is far quicker to test.
                if not tensor.sum().isfinite() and not tensor.isfinite().all():
                    raise ValueError("data must be finite, got NaN or inf in a row's features")
                nbytes += tensor.nbytes
            kept = [*kept, piece] if nbytes <= _KEPT_BYTES else []
        # Pieces that a collate function padded to different lengths cannot be joined.
        shapes = {tuple(t.shape[1:] for t in tensors_in(piece)) for piece in kept}
        self._kept = join_rows(kept) if len(shapes) == 1 else None

    def subset(self, index: Tensor) -> "Batches":
        return Batches(self.classifier, self.rows.subset(index), self._size, self._seed)

    def pieces(self) -> Iterator[tuple[Any, Tensor]]:
        """All the rows, in a few large pieces."""
        return self.classifier.batches(self.rows) if self._kept is None else iter([self._kept])

    def sample(self, count: int) -> Any:
        """The inputs of at most `count` rows, evenly spaced."""
        return self._take(
            torch.arange(0, len(self.rows), -(-len(self.rows) // count), device="cpu")
        )[0]

    def digest(self) -> str:
        return storage.digest([storage.digest(piece) for piece in self.pieces()])

    def index(self, step: int) -> Tensor:
        epoch, position = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            generator = torch.Generator().manual_seed(derive_seed(self._seed, "order", epoch))
            order = torch.randperm(len(self.rows), generator=generator, device="cpu")
            if self._kept is not None:
                order = order.to(self.classifier.like.device)
            self._epoch, self._order = epoch, list(order.tensor_split(self.per_epoch))
        return self._order[position]

    def __getitem__(self, step: int) -> tuple[Any, Tensor]:
        return self._take(self.index(step))

    def _take(self, index: Tensor) -> tuple[Any, Tensor]:
        if self._kept is None:
            x, y = self.rows.take(index)
            return self.classifier.inputs(x), self.classifier.labels(y)
        x, labels = self._kept
        index = index.to(labels.device)
        x = x.index_select(0, index) if isinstance(x, Tensor) else select_rows(x, index)
        return x, labels.index_select(0, index)


class Trainer(Protocol):
    steps: int

    def step(self, number: int) -> None: ...

    def status(self) -> str: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Run:
    """A run's seed and checkpoint. Without a seed, a resumed run keeps the one it had."""

    def __init__(self, kind: str, seed: int | None, path: storage.PathLike | None) -> None:
        self.kind = kind
        self.checkpoint = None if path is None else storage.Checkpoint(path, f"{kind} checkpoint")
        # The settings of the run that is resumed, with the choices that it made from the data.
        self.saved = {} if self.checkpoint is None else self.checkpoint.settings
        self.seed = resolve_seed(self.saved.get("seed") if seed is None else seed)
        self.is_resumed = self.checkpoint is not None and self.checkpoint.state is not None
        self._units: dict[str, tuple[int, ...]] = {}

    def units(self, classifier: Classifier, choose: Callable[[], Units | None]) -> Units | None:
        """The units that a resumed run had, in which its state is held. A new run chooses."""
        units = None if self.is_resumed else choose()
        if "units" in self.saved:
            with suppress(ValueError):  # They are another model's, which `complete` reports.
                units = Units.read(self.saved["units"], classifier.model.layout.entries)
        self._units = {} if units is None else {"units": units.indices}
        return units

    def complete(self, trainer: Trainer, settings: Mapping[str, Any], progress: bool) -> None:
        """Take the steps that remain."""
        done, checkpoint = 0, self.checkpoint
        if checkpoint is not None:
            checkpoint.require({**settings, **self._units, "seed": self.seed})
            if checkpoint.state is not None:
                done = checkpoint.state["step"]
                trainer.load_state_dict(checkpoint.state)
        label, total = f"Learning the {self.kind}", trainer.steps
        with tqdm(desc=label, total=total, initial=done, unit="step", disable=not progress) as bar:
            for number in range(done, trainer.steps):
                trainer.step(number)
                if checkpoint is not None and (checkpoint.due() or number + 1 == trainer.steps):
                    checkpoint.save({**trainer.state_dict(), "step": number + 1})
                if bar.update():
                    bar.set_postfix_str(trainer.status(), refresh=False)


def check_progress(values: Tensor, what: str, step: int) -> None:
    """Stop a run that has diverged, before it can overwrite its last good checkpoint."""
    if not values.isfinite().all():
        raise FloatingPointError(
            f"{what} became NaN or inf by step {step}: check the model's output, or lower lr"
        )
