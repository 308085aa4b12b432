"""Versioned files that are written atomically and open with `torch.load(weights_only=True)`."""

import glob
import hashlib
import os
import pickle
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

FORMAT_VERSION = 1

PathLike = str | os.PathLike[str]


def digest(*values: Any) -> str:
    """A short hash of nested tensors and plain values, the same in every process."""
    hasher = hashlib.sha256()
    for leaf in tree_leaves(values):
        if isinstance(leaf, Tensor):
            hasher.update(f"{leaf.dtype}{tuple(leaf.shape)}".encode())
            values_in_order = leaf.detach().cpu().to_dense().contiguous()
            flat = values_in_order.as_strided((leaf.numel(),), (1,))
            hasher.update(flat.view(torch.uint8).numpy().data)
        else:
            hasher.update(repr(leaf).encode())
    return hasher.hexdigest()[:32]


def _portable(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value.item() if isinstance(value, np.generic) else value
    # torch.save would write the whole storage under a view.
    tensor = value.detach().cpu()
    is_view = tensor.layout == torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes
    return tensor.clone() if is_view else tensor


def _remove_abandoned(path: Path) -> None:
    """Remove what killed writers left behind. A recent file may be a live writer's."""
    for partial in path.parent.glob(f"{glob.escape(path.name)}.fastbdl-*.partial"):
        with suppress(FileNotFoundError):
            if time.time() - partial.stat().st_mtime > 600:
                partial.unlink()


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file to write to, which becomes `path` once it is whole. Until then `path` is untouched."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.fastbdl-{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        _remove_abandoned(path)
    finally:
        partial.unlink(missing_ok=True)


def save(path: PathLike, kind: str, content: Mapping[str, Any]) -> None:
    """Write nested tensors and plain values, atomically."""
    payload = {"fastbdl": kind, "version": FORMAT_VERSION, **content}
    with replacing(path) as file:
        torch.save(tree_map(_portable, payload), file)


def load(path: PathLike, kind: str) -> dict[str, Any]:
    """Read what `save` wrote under this kind, onto the CPU. Anything else raises ValueError."""
    with open(path, "rb") as file:
        try:
            # torch.load does not verify the archive's checksums.
            if damaged := zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile(f"wrong checksum in {damaged}")
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise ValueError(
                f"{path} is truncated, damaged or not a fastbdl {kind} file"
            ) from error
    check_header(path, content, kind)
    return content


def check_header(path: PathLike, content: Any, kind: str) -> None:
    """Require what was read from `path` to be of this kind and of this format version."""
    found = content.get("fastbdl") if isinstance(content, dict) else None
    if found != kind:
        what = "other data" if found is None else f"a fastbdl {found}"
        raise ValueError(f"{path} must be a fastbdl {kind} file, but it holds {what}")
    if content.get("version") != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {content.get('version')}; "
            f"this fastbdl reads version {FORMAT_VERSION}"
        )


class Checkpoint:
    """The file that one run resumes from. Reads it at once, so a bad one is never overwritten.

    `state` is what the run last saved, or None. `settings` are the plain values that define the
    run: call `require` with them before the first `save`.
    """

    def __init__(self, path: PathLike, kind: str, every: float = 30.0) -> None:
        self.path, self._kind, self._every = Path(path), kind, every
        content = load(path, kind) if self.path.exists() else {}
        self.state: dict[str, Any] | None = content.get("state")
        self.settings: dict[str, Any] = content.get("settings", {})
        self._opened = self._next_save = time.monotonic()

    def require(self, settings: Mapping[str, Any]) -> None:
        """Raise unless the file is new or was written by a run with these settings."""
        changes = [
            f"{name} was {self.settings.get(name)!r} and is now {settings.get(name)!r}"
            for name in sorted({*settings, *self.settings})
            if self.settings.get(name) != settings.get(name)
        ]
        if self.state is not None and changes:
            raise ValueError(
                f"checkpoint {self.path} belongs to another run: {'; '.join(changes)}. "
                "It is untouched: give another path, or delete it to start again"
            )
        self.settings = dict(settings)

    def due(self) -> bool:
        """Whether to save: at once, then as the run's age doubles, up to `every` seconds apart.

        Saves are spaced further if they would take over a twentieth of the time.
        """
        return time.monotonic() >= self._next_save

    def save(self, state: Mapping[str, Any]) -> None:
        start = time.monotonic()
        save(self.path, self._kind, {"settings": self.settings, "state": state})
        now = time.monotonic()
        self._next_save = now + max(min(self._every, now - self._opened), 20 * (now - start))
