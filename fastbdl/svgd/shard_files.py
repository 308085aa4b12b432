"""The folder beside a checkpoint file, in which the ranks keep their particles.

The file lists the pieces, and is replaced only when every rank has written its own into a new
subfolder. So the file and the subfolder that it names are whole, whenever a rank is killed.
"""

import shutil
import uuid
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastbdl.distributed import checkpoints
from fastbdl.distributed.shards import Shards
from fastbdl.svgd.pieces import Pieces, State, cut, merge, put_together, take_apart


class ShardFiles:
    def __init__(self, path: Path, shards: Shards) -> None:
        path = path.resolve()
        self._folder, self._shards = path.with_name(f"{path.name}.fastbdl-shards"), shards

    def write(self, state: State) -> State:
        """Write this rank's part of a state. Returns what the file must hold in its place."""
        ranks = self._shards.ranks
        name = ranks.gather_objects(uuid.uuid4().hex)[0]
        place = f"{name}/{ranks.rank}"
        rest, pieces = take_apart(state, self._shards)
        tensors = [p[2] for each in pieces.values() for p in each if isinstance(p[2], Tensor)]
        entries = iter(checkpoints.write(self._folder / place, tensors) if tensors else ())

        def listed(value: Any) -> Any:
            if isinstance(value, Tensor):
                return place, next(entries)
            return tree_map_only(Tensor, Tensor.cpu, value)

        own: Pieces = {
            key: [(start, stop, listed(value)) for start, stop, value in each]
            for key, each in pieces.items()
        }
        pieces = merge(ranks.gather_objects(own))
        for rank, count in enumerate(self._shards.counts):
            if ranks.rank == 0 and count and not (self._folder / name / str(rank)).is_dir():
                raise ValueError(
                    "checkpoint must be one path on a file system that all ranks share, "
                    f"but what rank {rank} wrote is not in {self._folder}"
                )
        return rest | {"folder": name, "pieces": pieces}

    def read(self, saved: State) -> State:
        """This rank's part of a state that any number of ranks saved, or one process."""
        own = self._shards.own
        if "pieces" not in saved:
            return saved if len(own) == self._shards.total else cut(saved, own)

        def fetch(listed: Any) -> Any:
            if isinstance(listed, list):
                return listed
            return checkpoints.read(self._folder / listed[0], listed[1])

        rest = {key: value for key, value in saved.items() if key not in ("folder", "pieces")}
        return put_together(rest, saved["pieces"], own, fetch)

    def keep_only(self, *saved: State | None) -> None:
        """Remove what earlier saves have left, whole or not."""
        names = {state.get("folder") for state in saved if state} - {None}
        if self._folder.is_dir():
            for old in list(self._folder.iterdir()) if names else [self._folder]:
                if old.name not in names:
                    shutil.rmtree(old)
