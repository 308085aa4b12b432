"""Adds up counts over numbered pieces of work, which ranks share and a checkpoint remembers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from fastbdl.distributed.ranks import Ranks
from fastbdl.models.storage import Checkpoint


@dataclass(frozen=True)
class Tally:
    """Who does the pieces, and who hears of them.

    Only rank 0 holds the `checkpoint` of the run with these `settings`, and shows a bar.
    """

    ranks: Ranks = field(default_factory=lambda: Ranks(None))
    checkpoint: Checkpoint | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    label: str | None = None

    def _resume(self, grid: tuple[int, ...], counts: Tensor) -> int | None:
        """The pieces that are done, whose counts it fills in. None without a checkpoint."""
        checkpoint, state = self.checkpoint, None
        if checkpoint is not None:
            checkpoint.require({**self.settings, "pieces": grid})
            state = checkpoint.state or {"done": 0, "counts": 0}
        state = self.ranks.gather_objects(state)[0]
        if state is None:
            return None
        counts += counts.new_tensor(state["counts"])
        return state["done"]

    def __call__(
        self, grid: tuple[int, ...], add: Callable[[int, Tensor], None], counts: Tensor
    ) -> Tensor:
        """The int64 zeros `counts`, after add(i, counts) for each piece of a grid on some rank."""
        ranks, checkpoint, pieces = self.ranks, self.checkpoint, math.prod(grid)
        # A CPU and a GPU cut the work differently, and their pieces would overlap.
        ranks.agree(**{"the division of the work, which follows the kind of device,": grid})
        done = self._resume(grid, counts)
        # Ranks meet only at the end, unless a checkpoint needs their counts on the way.
        length = max(pieces, 1) if done is None else ranks.size
        is_shown = self.label is not None and ranks.rank == 0
        bar = tqdm(None, self.label, pieces, unit="piece", initial=done or 0) if is_shown else None
        try:
            for start in range(done or 0, pieces, length):
                stop, own = min(start + length, pieces), counts.new_zeros(counts.shape)
                for i in ranks.share(stop - start):
                    add(start + i, own)
                    if bar is not None:
                        bar.update(min(ranks.size, stop - bar.n))
                counts += ranks.sum(own)
                if checkpoint is not None and (checkpoint.due() or stop == pieces):
                    checkpoint.save({"done": stop, "counts": counts.tolist()})
        finally:
            if bar is not None:
                bar.close()
        return counts
