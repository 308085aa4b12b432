"""The `fastbdl` command."""

from functools import cache

import pytest
import torch

import fastbdl
from fastbdl import backends, cli
from fastbdl.backends import native


def test_info_names_backends_isa_and_threads(isa, capsys):
    cli.main(["info"])
    text = capsys.readouterr().out
    assert f"ISA {native.isa()}" in text
    assert f"{torch.get_num_threads()} threads" in text
    assert "cpu float32 runs on: native" in text


def test_info_says_what_is_forced(capsys):
    with fastbdl.use_backend("reference"):
        cli.main(["info"])
    assert "cpu float32 runs on: reference" in capsys.readouterr().out


def test_demo_prints_a_table_and_writes_its_plots(tmp_path, capsys):
    out = tmp_path / "new" / "folder"
    cli.main(["demo", "svgd", "--epochs", "1", "--out", str(out)])
    assert "RMSE inside" in capsys.readouterr().out
    assert {path.name for path in out.iterdir()} == {"svgd_sine.png", "svgd_history.png"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "hmc"], "invalid choice"),
        (["demo", "--epochs", "0"], "--epochs must be at least 1"),
        (["demo", "--out", __file__], "--out must be a folder"),
    ],
)
def test_bad_arguments_stop_before_any_work(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert message in capsys.readouterr().err


def test_a_missing_native_module_is_announced_once(monkeypatch, capsys):
    monkeypatch.setattr(native, "isas", lambda: ())
    for name in ("obstacle", "_select"):
        monkeypatch.setattr(backends, name, cache(getattr(backends, name).__wrapped__))
    x = torch.tensor([[0.0], [3.0]])
    with pytest.warns(UserWarning, match="slower reference backend") as caught:
        results = [fastbdl.ops.squared_distances(x)[0, 1] for _ in range(3)]
    assert results == [9] * 3
    assert len(caught) == 1
    cli.main(["info"])
    assert "native:    unavailable: the native module is not built" in capsys.readouterr().out
