"""The `measure` fixture, and the table that sets each case beside its peers and its floor."""

import os
import time
from collections import defaultdict

import pytest
import torch

from benchmarks import hardware

OURS = "fastbdl"
_cases = defaultdict(dict)


def pytest_addoption(parser):
    parser.addoption("--seconds", type=float, default=0.5, help="time spent on each measurement")
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where to run")


def _device(config):
    return torch.device(config.getoption("--device"))


def pytest_configure(config):
    # JAX would otherwise use any GPU that it finds, take most of its memory, and round to TF32.
    os.environ["JAX_PLATFORMS"] = _device(config).type
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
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

    Name ours "fastbdl", and give it the least operations and bytes that the case needs.
    `error` maps the call's result to its error against float64.
    """

    def run(case, name, call, *, operations=0, nbytes=0, error=None):
        torch.set_default_device(None)  # It would slow every torch function.
        call = hardware.waiting(call, device)
        result = call()
        info = {"error": None if error is None else float(error(result))}
        del result
        if name == OURS:
            info["floor"] = hardware.floor(operations, nbytes, device)
        start = time.perf_counter()
        call()
        rounds = request.config.getoption("--seconds") / (time.perf_counter() - start)
        benchmark.group = case
        benchmark.extra_info.update(info)
        benchmark.pedantic(call, rounds=max(3, int(rounds)), warmup_rounds=int(rounds / 4))
        if benchmark.enabled:
            _cases[case][name] = info | {"time": benchmark.stats["median"]}

    return run


@pytest.fixture(autouse=True)
def _fresh_start():
    # Past its recompilation limit, torch.compile would quietly time eager code.
    torch.compiler.reset()
    torch.manual_seed(0)


def _cell(result):
    error = "" if result["error"] is None else f" ({result['error']:.0e})"
    return f"{result['time'] * 1e3:.3g}{error}"


def pytest_terminal_summary(terminalreporter, config):
    write = terminalreporter.write_line
    if not _cases:
        return
    device = _device(config)
    goal = 2 if device.type == "cuda" else 3
    write(f"\n{hardware.describe(device)}\nMedian ms (error against float64)\n")
    write(f"| case | fastbdl | peers | floor | speed-up | over floor | {goal}x or 1.4x |")
    write("| --- " * 7 + "|")
    for case, results in _cases.items():
        ours = results.get(OURS)
        if ours is None:
            continue
        peers = {name: result for name, result in results.items() if name != OURS}
        speedup = min((peer["time"] for peer in peers.values()), default=0) / ours["time"]
        excess = ours["time"] / ours["floor"] if ours["floor"] else float("inf")
        cells = [
            case,
            _cell(ours),
            ", ".join(f"{name} {_cell(peer)}" for name, peer in peers.items()),
            f"{ours['floor'] * 1e3:.3g}" if ours["floor"] else "",
            f"{speedup:.1f}x" if peers else "",
            f"{excess:.2f}x" if ours["floor"] else "",
            "met" if speedup >= goal or excess <= 1.4 else "missed" if peers else "",
        ]
        write(f"| {' | '.join(cells)} |")
