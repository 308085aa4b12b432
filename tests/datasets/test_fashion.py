"""The shipped subset, and IDX folders as users hold them."""

import gzip
import struct

import pytest
import torch

from fastbdl import datasets


def write_folder(folder, suffix):
    for part, rows in [("train", 3), ("t10k", 2)]:
        images = struct.pack(">4I", 0x803, rows, 2, 2) + bytes([0, 255, 51, 0] * rows)
        labels = struct.pack(">2I", 0x801, rows) + bytes(range(rows))
        for name, content in [("images-idx3", images), ("labels-idx1", labels)]:
            path = folder / f"{part}-{name}-ubyte{suffix}"
            path.write_bytes(gzip.compress(content) if suffix else content)


def test_dress_vs_shirt_is_balanced_and_scaled():
    for x, y in datasets.dress_vs_shirt():
        assert (x.shape, x.dtype, x.min(), x.max()) == ((2000, 784), torch.float32, -1, 1)
        assert y.bincount().tolist() == [1000, 1000]


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_folder_of_idx_files(tmp_path, suffix):
    write_folder(tmp_path, suffix)
    (x, y), (test_x, _) = datasets.fashion_mnist(tmp_path)
    torch.testing.assert_close(x, torch.tensor([[-1, 1, -0.6, -1]] * 3))
    assert (y.tolist(), len(test_x)) == ([0, 1, 2], 2)


def test_torchvision_supplies_the_files_without_a_folder(tmp_path, monkeypatch):
    raw = tmp_path / "datasets" / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    write_folder(raw, "")
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    monkeypatch.setattr("torchvision.datasets.FashionMNIST.download", lambda self: None)
    assert datasets.fashion_mnist()[0][1].tolist() == [0, 1, 2]


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_missing_and_cut_files_are_named(tmp_path, suffix):
    with pytest.raises(FileNotFoundError, match="train-images"):
        datasets.fashion_mnist(tmp_path)
    write_folder(tmp_path, suffix)
    path = tmp_path / f"t10k-labels-idx1-ubyte{suffix}"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"t10k-labels.* is not a whole"):
        datasets.fashion_mnist(tmp_path)
