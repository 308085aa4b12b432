"""The examples in the README and in docstrings run as written."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import fastbdl

MODULES = [
    module.name
    for module in pkgutil.walk_packages(fastbdl.__path__, "fastbdl.")
    if ".triton." not in module.name
]


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert doctest.testmod(importlib.import_module(name)).failed == 0


def test_readme(tmp_path, monkeypatch):
    text = (Path(__file__).parents[1] / "README.md").read_text()
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)
    assert names["x"].mean(0).tolist() == pytest.approx([3, 3], abs=0.05)
    assert names["certificate"].bound < 0.15
