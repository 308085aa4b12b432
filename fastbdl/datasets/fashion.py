"""Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (MIT)."""

import gzip
import math
import os
import zlib
from importlib import resources
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

Split = tuple[Tensor, Tensor]


def _split(images: np.ndarray, labels: np.ndarray) -> Split:
    x = torch.from_numpy(images.astype(np.float32)).flatten(1)
    return x.div_(127.5).sub_(1), torch.from_numpy(labels.astype(np.int64))


def dress_vs_shirt() -> tuple[Split, Split]:
    """Dresses (label 0) against shirts (label 1), as (train, test). It ships with the package.

    `train` has the first 1,000 training images of each class and `test` their 2,000 test images,
    in their original order: (2000, 784) pixels in [-1, 1] and (2000,) labels.

    >>> (x, y), test = dress_vs_shirt()
    >>> x.shape, int(y.sum())
    (torch.Size([2000, 784]), 1000)
    """
    source = resources.files("fastbdl.datasets") / "dress_vs_shirt.npz"
    with source.open("rb") as file, np.load(file) as arrays:
        return (
            _split(arrays["train_images"], arrays["train_labels"]),
            _split(arrays["test_images"], arrays["test_labels"]),
        )


def _read_idx(folder: Path, name: str, dims: int) -> np.ndarray:
    paths = [path for path in (folder / name, folder / f"{name}.gz") if path.is_file()]
    if not paths:
        raise FileNotFoundError(f"folder must hold {name} or {name}.gz, but {folder} has neither")
    content, header = paths[0].read_bytes(), 4 + 4 * dims
    try:
        content = gzip.decompress(content) if paths[0].suffix == ".gz" else content
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(f"{paths[0]} is not a whole gzip file: {error}") from error
    shape = [int.from_bytes(content[i : i + 4], "big") for i in range(4, header, 4)]
    if content[:4] != bytes([0, 0, 8, dims]) or len(content) != header + math.prod(shape):
        raise ValueError(f"{paths[0]} is not a whole IDX file of {dims}-dimensional bytes")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)


def fashion_mnist(folder: str | os.PathLike[str] | None = None) -> tuple[Split, Split]:
    """All ten classes as (train, test): 60,000 and 10,000 labelled rows of 784 pixels in [-1, 1].

    `folder` holds the four IDX files, gzipped or not, as Debian's `dataset-fashion-mnist` installs
    them. Without it, torchvision downloads them once into torch's hub directory.
    """
    if folder is None:
        from torchvision.datasets import FashionMNIST

        folder = FashionMNIST(Path(torch.hub.get_dir(), "datasets"), download=True).raw_folder
    place = Path(folder).expanduser()

    def read(part: str) -> Split:
        images = _read_idx(place, f"{part}-images-idx3-ubyte", 3)
        labels = _read_idx(place, f"{part}-labels-idx1-ubyte", 1)
        if len(images) != len(labels):
            raise ValueError(f"{place} has {len(images)} {part} images but {len(labels)} labels")
        return _split(images, labels)

    return read("train"), read("t10k")
