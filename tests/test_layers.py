"""Imports go one way, and every backend has every primitive."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastbdl
from fastbdl import backends
from fastbdl.backends import native

ROOT = Path(fastbdl.__file__).parent
LAYERS = [
    {"backends"},
    {"ops"},
    {"distributed"},
    {"models"},
    {"svgd", "pacbayes"},
    {"plots", "datasets"},
    {"demos"},
    {"cli"},
    {"__main__"},
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer}
FAMILIES = [path.stem for path in ROOT.glob("backends/*.py") if "= dispatch(" in path.read_text()]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, part, *_ = f"{prefix}{alias.name}.".split(".")
                if package == "fastbdl" and part != "__version__":
                    yield part


def test_imports_go_one_way():
    for path in set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}:
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for part in imported_parts(path):
            assert part == own or HEIGHT[part] < HEIGHT[own], f"{path} imports {part}"


def test_import_loads_nothing_heavy():
    heavy = {"matplotlib", "torchvision", "triton", "torch._dynamo"}
    code = (
        "import sys, torch; before = set(sys.modules); import fastbdl; "
        f"assert not {heavy} & (set(sys.modules) - before)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT.parent).returncode == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_every_backend_has_every_primitive(device, family):
    backend = backends.select(torch.empty(0, device=device))
    module = importlib.import_module(f"fastbdl.backends.{backend}.{family}")
    members = vars(importlib.import_module(f"fastbdl.backends.{family}"))
    primitives = {name for name, member in members.items() if hasattr(member, "__wrapped__")}
    assert primitives
    assert primitives <= set(vars(module))


def test_a_forced_backend_that_cannot_run_raises():
    x = torch.zeros(2, 2, dtype=torch.float64)
    with fastbdl.use_backend("native"), pytest.raises(RuntimeError, match="takes float32"):
        fastbdl.ops.squared_distances(x)
    assert backends.select(x) == "reference"
    with pytest.raises(ValueError, match="backend must be one of"), fastbdl.use_backend("cuda"):
        pass
    with pytest.raises(RuntimeError, match="'sve' cannot run"), native.use_isa("sve"):
        pass
