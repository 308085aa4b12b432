"""The `measure` fixture, and the table that sets each case beside its peers and its floor."""

import time
from collections import defaultdict

import pytest
import torch

from benchmarks import hardware

OURS = "fastbdl"
_cases = defaultdict(dict)


def pytest_addoption(parser):
    parser.addoption("--seconds", type=float, default=0.5, help="time spent on each measurement")


@pytest.fixture
def measure(benchmark, request):
    """measure(case, name, call, operations=, nbytes=, error=) times one implementation of a case.

    Name ours "fastbdl", and give it the least operations and bytes that the case needs.
    `error` maps the call's result to its error against float64.
    """

    def run(case, name, call, *, operations=0, nbytes=0, error=None):
        result = call()
        info = {"error": None if error is None else float(error(result))}
        del result
        if name == OURS:
            info["floor"] = hardware.floor(operations, nbytes)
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


def pytest_terminal_summary(terminalreporter):
    write = terminalreporter.write_line
    if not _cases:
        return
    write(f"\n{hardware.describe()}\nMedian ms (error against float64)\n")
    write("| case | fastbdl | peers | floor | speed-up | over floor | 3x or 1.4x |")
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
            "met" if speedup >= 3 or excess <= 1.4 else "missed" if peers else "",
        ]
        write(f"| {' | '.join(cells)} |")
