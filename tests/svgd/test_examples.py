import re
import runpy
import sys

import numpy as np
import pytest


@pytest.fixture
def example(request, monkeypatch, capsys, tmp_path):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(request.config.rootpath / "examples" / name, run_name="__main__")
        return capsys.readouterr().out

    return run


def figure(name, output):
    return float(re.search(rf"{name}:? +(\S+?),?\s", output)[1])


def test_sine(example, tmp_path):
    assert "route: fused" in example("svgd_sine.py", "--epochs", 1, "--particles", 2)
    assert len(list((tmp_path / "out").glob("*.png"))) == 2


def test_logistic_regression_matches_its_grid(example):
    output = example("svgd_logistic_regression.py", "--particles", 200, "--steps", 400)
    svgd, grid = np.array(re.findall(r"-?\d+\.\d+", output), dtype=float).reshape(2, 5)
    assert svgd == pytest.approx(grid, rel=0.06)


def test_fashion_mnist(example):
    output = example("svgd_fashion_mnist.py", "--dress", "--epochs", 3, "--particles", 2)
    assert figure("accuracy", output) > 0.88


def test_table_with_a_header_and_a_constant_column(example, tmp_path):
    x, noise = np.random.default_rng(0).normal(size=(2, 400))
    table = np.stack([x, np.ones(400), 100 + 20 * np.abs(x) + 2 * noise], 1)
    np.savetxt(tmp_path / "t.csv", table, delimiter=",", header="x,one,y", comments="")
    output = example("svgd_table.py", "t.csv", "--splits", 1, "--steps", 500, "--particles", 5)
    assert figure("rmse", output) == pytest.approx(2, rel=0.3)
    assert figure("log_likelihood", output) == pytest.approx(-2.11, abs=0.4)
