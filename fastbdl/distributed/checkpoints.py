"""One rank's tensors in a `torch.distributed.checkpoint` folder, with checksums.

Each rank has a folder to itself, so that saving needs no collective: in the library's own, a rank
that died would leave those that wait for the coordinator waiting.
"""

import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# A tensor's key, shape, dtype and checksum, as plain values.
Entry = tuple[str, tuple[int, ...], str, int]


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


@contextmanager
def _library(kind: type[Exception], problem: str) -> Iterator[Any]:
    import torch.distributed.checkpoint as library  # It takes a second.

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            yield library
    except library.CheckpointException as error:  # which is no Exception
        cause = next(iter(error.failures.values()))[0]
        raise kind(f"{problem}: {cause}") from error


def write(folder: Path, tensors: list[Tensor]) -> list[Entry]:
    """Write the tensors to a new folder, as far as the disk."""
    named = {str(position): tensor.detach() for position, tensor in enumerate(tensors)}
    with _library(OSError, f"cannot write {folder}") as library:
        library.save(named, storage_writer=library.FileSystemWriter(folder), no_dist=True)
    return [
        (key, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), _checksum(tensor))
        for key, tensor in named.items()
    ]


def read(folder: Path, entry: Entry) -> Tensor:
    """One tensor, on the CPU. Raises ValueError unless it is as it was written."""
    key, shape, dtype, checksum = entry
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    problem = f"{folder} is missing, truncated or damaged"
    with _library(ValueError, problem) as library:
        library.load({key: tensor}, storage_reader=library.FileSystemReader(folder), no_dist=True)
    if _checksum(tensor) != checksum:
        raise ValueError(f"{problem}: wrong checksum")
    return tensor
