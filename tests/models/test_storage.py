import numpy as np
import pytest
import torch

from fastbdl.models import storage


def test_holds_plain_values_and_only_the_viewed_part_of_a_tensor(tmp_path):
    path = tmp_path / "new folder" / "file.pt"
    storage.save(path, "thing", {"view": torch.arange(10**6)[:2], "rate": np.float64(0.5)})
    content = storage.load(path, "thing")
    assert (content["view"].tolist(), content["rate"], content["version"]) == ([0, 1], 0.5, 1)
    assert path.stat().st_size < 10**4


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "file.pt"
    storage.save(path, "thing", {"value": 1})
    with pytest.raises(Exception, match="pickle"):
        storage.save(path, "thing", {"value": (i for i in ())})
    assert storage.load(path, "thing")["value"] == 1
    assert list(tmp_path.iterdir()) == [path]


def test_every_truncation_and_a_flipped_bit_are_refused(tmp_path):
    path = tmp_path / "file.pt"
    storage.save(path, "thing", {"value": torch.randn(2000)})
    whole, middle = path.read_bytes(), path.stat().st_size // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    for damaged in (flipped, *(whole[:end] for end in range(0, len(whole), 499))):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="truncated, damaged"):
            storage.load(path, "thing")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.ones(1), "other data"),
        ({"fastbdl": "fit", "version": 1}, "holds a fastbdl fit"),
        ({"fastbdl": "thing", "version": 2}, "format version 2"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "file.pt")
    with pytest.raises(ValueError, match=message):
        storage.load(tmp_path / "file.pt", "thing")
