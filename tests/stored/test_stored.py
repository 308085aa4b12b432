"""Files that an earlier fastbdl wrote give the numbers that they gave then.

`version1` was written by `runs.py` under commit 9bacadd, on the reference backend.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from fastbdl.models.storage import Checkpoint
from fastbdl.pacbayes import Certificate
from tests.stored import runs

FOLDER = Path(__file__).parent / "version1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def opened(name):
    return runs.OBJECTS[name][0](FOLDER / f"{name}.pt")


def close(found, expected, tolerance):
    found, expected = (torch.as_tensor(each, dtype=torch.float64) for each in (found, expected))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", runs.OBJECTS)
def test_an_object_opens_with_its_values(name):
    numbers = runs.OBJECTS[name][1](opened(name))
    assert numbers.keys() == EXPECTED[name].keys()
    for key, expected in EXPECTED[name].items():
        close(numbers[key], expected, 1e-5)


def test_a_certificate_opens_and_follows_from_its_prior_and_posterior():
    stored = asdict(Certificate.load(FOLDER / "certificate.json"))
    again = asdict(runs.certify(opened("posterior"), opened("prior")))
    for name in ("bound", "kl", "prior_cost", "prior_scales"):
        assert again.pop(name) == pytest.approx(stored.pop(name), rel=1e-5)
    assert again == stored


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_checkpoint_resumes_to_the_result_of_an_unbroken_run(name, tmp_path):
    path = shutil.copy(FOLDER / f"{name}.checkpoint", tmp_path)
    spy = patch.object(Checkpoint, "save", autospec=True)
    with spy as save, patch.object(Checkpoint, "due", return_value=True):
        close(runs.RUNS[name](path), EXPECTED[name], 1e-3)
    # Each run has 12 steps, and saves after each. One that started again would end the same.
    assert 0 < save.call_count < 10
