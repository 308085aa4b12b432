"""The `measure` fixture, the quick mode, and the report at the end of a run."""

import os
import time
from pathlib import Path

import pytest
import torch

from benchmarks import hardware, report
from benchmarks.report import OURS, Case, Result

_cases = {}


def pytest_addoption(parser):
    add, best = parser.addoption, "cuda" if torch.cuda.is_available() else "cpu"
    add("--seconds", type=float, default=0.5, help="time spent on each measurement")
    add("--device", choices=["cpu", "cuda"], default=best, help="where to run")
    add("--quick", action="store_true", help="only the first size of each benchmark")
    add("--report", type=Path, help="a folder for the report and its plots")


def pytest_collection_modifyitems(config, items):
    def size(item):
        values = item.callspec.params if hasattr(item, "callspec") else {}
        return repr({key: value for key, value in values.items() if key not in ("peer", "name")})

    if config.getoption("--quick"):
        first = {item.function: size(item) for item in reversed(items)}
        items[:] = [item for item in items if size(item) == first[item.function]]


def _device(config):
    return torch.device(config.getoption("--device"))


def pytest_configure(config):
    # JAX would otherwise use any GPU that it finds, take most of its memory, and round to TF32.
    os.environ["JAX_PLATFORMS"] = _device(config).type
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.rootpath / "build" / "jax"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def device(request):
    """The device under test. New tensors land on it until the timing starts."""
    device = _device(request.config)
    if device.type != "cpu":
        torch.set_default_device(device)
    yield device
    torch.set_default_device(None)
    torch.cuda.empty_cache()  # JAX may need the room.


@pytest.fixture
def measure(benchmark, request, device):
    """measure(case, name, call, operations=, nbytes=, error=) times one implementation of a case.

    Name ours "fastbdl", and give it the least operations and bytes that the case needs, and its
    `goal` if that is not the speed rule's. `error` maps a result to its error against float64.
    """

    def run(case, name, call, *, operations=0, nbytes=0, error=None, goal=None):
        torch.set_default_device(None)  # It would slow every torch function.
        call = hardware.waiting(call, device)
        result = call()
        if not benchmark.enabled:  # Only compiling was wanted.
            return benchmark(lambda: None)
        error = None if error is None else float(error(result))
        del result
        section = request.function.__name__.removeprefix("test_").replace("_", " ")
        entry = _cases.setdefault(case, Case(case, section))
        if name == OURS:
            entry.floor = hardware.floor(operations, nbytes, device)
            entry.goal = goal or (2 if device.type == "cuda" else 3)
        memory = hardware.peak_memory(call, device)
        start = time.perf_counter()
        call()
        rounds = request.config.getoption("--seconds") / (time.perf_counter() - start)
        benchmark.group = case
        benchmark.pedantic(call, rounds=max(3, int(rounds)), warmup_rounds=int(rounds / 4))
        # On a GPU, torch cannot see what JAX holds.
        memory = None if device.type == "cuda" and "jax" in name.lower() else memory
        entry.results[name] = Result(benchmark.stats["median"], memory, error)

    return run


@pytest.fixture(autouse=True)
def _fresh_start():
    # Past its recompilation limit, torch.compile would quietly time eager code.
    torch.compiler.reset()
    torch.manual_seed(0)


def pytest_terminal_summary(terminalreporter, config):
    cases = [case for case in _cases.values() if OURS in case.results]
    if not cases:
        return
    machine = hardware.describe(_device(config))
    lines = ["", machine, "Median ms (error against float64)", "", *report.table(cases), ""]
    if folder := config.getoption("--report"):
        report.write(cases, machine, folder)
        lines += [*report.headlines(cases), "", f"The report is {folder / 'report.md'}"]
    terminalreporter.write_line("\n".join(lines))
