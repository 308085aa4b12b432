"""The experiments run at a small size, and torchrun changes none of their results."""

import json
import os
import runpy
import subprocess
import sys

import pytest
import torch

from fastbdl import ops

SMALL = {
    "mixture": "--particles 50 200 --steps 60",
    "regression": "--particles 3 --epochs 20 --seeds 1",
    "certificate": "--passes 1 30 --epochs 5",
    "scaling": "--shapes 8x100000 9x100000 --repeats 1",
    "resnet": "--particles 2 --batch 2 --steps 1",
}
MEASURED = ("path", "seconds", "ms", "peak", "collectives", "MB sent")


@pytest.fixture
def folder(request, monkeypatch):
    monkeypatch.syspath_prepend(request.config.rootpath / "experiments")
    return request.config.rootpath / "experiments"


def results(out, name):
    assert (out / f"{name}.png").stat().st_size > 5000
    return json.loads((out / f"{name}.json").read_text())["rows"]


@pytest.fixture
def run(folder, monkeypatch, tmp_path):
    def run(name):
        monkeypatch.setattr(sys, "argv", [name, *SMALL[name].split(), "--out", str(tmp_path)])
        runpy.run_path(str(folder / f"{name}.py"), run_name="__main__")
        return results(tmp_path, name)

    return run


def test_the_mixtures_score_moments_and_stein_discrepancy(folder):
    mixture = runpy.run_path(str(folder / "mixture.py"))
    x = mixture["independent"](200_000, torch.Generator().manual_seed(0)).double()
    assert mixture["moment_error"](x) < 0.01
    assert mixture["stein_discrepancy"](x) < 0.01  # as it is only for the true score
    x = 3 * x[:100]
    expected = ops.kernel_stein_discrepancy(x, mixture["score"](x), lengthscale=1.0, kernel="rbf")
    assert mixture["stein_discrepancy"](x) == pytest.approx(expected.item(), rel=1e-9)


@pytest.mark.slow
def test_svgd_beats_independent_samples_on_the_mixture(run):
    _, svgd, _, independent = run("mixture")
    assert svgd["Stein discrepancy"] < independent["Stein discrepancy"] / 3


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_torchrun_gives_the_same_results(run, folder, name, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = [folder / f"{name}.py", *SMALL[name].split(), "--out", tmp_path / "two"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([sys.executable, *launcher, *arguments], check=True, env=os.environ | loopback)
    for one, two in zip(run(name), results(tmp_path / "two", name), strict=True):
        keys = [key for key in one if type(one[key]) is not str and not key.startswith(MEASURED)]
        assert [two[key] for key in keys] == pytest.approx([one[key] for key in keys], rel=5e-3)
    if name == "scaling":  # x, the score and the direction: half of this rank's half of each
        assert two["MB sent by a rank"] == pytest.approx(3 * 4 * 9e5 / 4 / 1e6, rel=0.1)
