"""The examples in the README and in docstrings run as written."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import fastbdl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [
    module.name
    for module in pkgutil.walk_packages(fastbdl.__path__, "fastbdl.")
    if ".triton." not in module.name
]


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert doctest.testmod(importlib.import_module(name)).failed == 0


def run_blocks(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(block, names)
    return names


def test_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_blocks("README.md")
    assert names["x"].mean(0).tolist() == pytest.approx([3, 3], abs=0.05)
    assert names["certificate"].bound < 0.15


def test_the_examples_for_other_libraries_users():
    names = run_blocks("docs/coming-from.md")
    assert names["prediction"]["mean"][-1].item() == pytest.approx(2, abs=0.2)
    assert names["particles"].mean(0).tolist() == pytest.approx([0, 0], abs=0.05)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in anchors, target
