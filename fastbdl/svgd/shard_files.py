"""The folder beside a checkpoint file, in which the ranks keep their particles.

The file lists the pieces, and is replaced only when every rank has written its own into a new
subfolder. So the file and the subfolder that it names are whole, whenever a rank is killed.

A subfolder's name begins with that of its run, and a run removes only its own. Any other may belong
to a file that was renamed to keep it.
"""

import shutil
import uuid
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastbdl.distributed import checkpoints
from fastbdl.distributed.shards import Shards
from fastbdl.svgd.pieces import Pieces, State, cut, merge, put_together, take_apart

_NAME_LENGTH = 16  # of a run, and of a save within it


def _new_name() -> str:
    return uuid.uuid4().hex[:_NAME_LENGTH]


class ShardFiles:
    """`latest` is the state that the file at `path` holds, if there is such a file."""

    def __init__(self, path: Path, shards: Shards, latest: State | None) -> None:
        path = path.resolve()
        self._folder, self._shards = path.with_name(f"{path.name}.fastbdl-shards"), shards
        self._run = (latest or {}).get("folder", _new_name())[:_NAME_LENGTH]
        if latest is None and shards.ranks.rank == 0 and any(self._folder.glob("*/")):
            warnings.warn(
                f"{self._folder} holds the particles of an earlier checkpoint, which this run "
                "leaves alone. If you have not kept that file, they can be deleted",
                stacklevel=4,
            )

    def write(self, state: State) -> State:
        """Write this rank's part of a state. Returns what the file must hold in its place."""
        ranks = self._shards.ranks
        name = ranks.gather_objects(self._run + _new_name())[0]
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
        if not (self._folder / saved["folder"]).is_dir():
            raise ValueError(
                f"the checkpoint's particles are missing from {self._folder}, which must hold "
                f"{saved['folder']}: move or copy that folder with the file, under the file's name"
            )

        def fetch(listed: Any) -> Any:
            if isinstance(listed, list):
                return listed
            return checkpoints.read(self._folder / listed[0], listed[1])

        rest = {key: value for key, value in saved.items() if key not in ("folder", "pieces")}
        return put_together(rest, saved["pieces"], own, fetch)

    def keep_only(self, *saved: State | None) -> None:
        """Remove what this run's earlier saves have left, whole or not."""
        names = {state.get("folder") for state in saved if state}
        for old in list(self._folder.glob(f"{self._run}*")):
            if old.name not in names:
                shutil.rmtree(old, ignore_errors=True)  # The next save tries again.
        with suppress(OSError):
            self._folder.rmdir()  # if it is empty
