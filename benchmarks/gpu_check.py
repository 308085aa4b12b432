"""Tests and benchmarks on a GPU in one run and one report: `python -m benchmarks.gpu_check`.

It needs no network, no install and no native module. Every stage has a process and a time limit of
its own, so a failure, a crash or a hang in one leaves the others to run.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
GRACE = 6  # seconds in which an interrupted pytest may print what it has
REPORTED_LINES = 200
# A file, the tests wanted from it, and their share of the time.
BENCHMARKS = {
    "SVGD direction": ("test_pairwise.py", "test_svgd_direction and not keops", 0.12),
    "Gradients": ("test_particles.py", "test_loss_and_grad and not loop and not tanh", 0.08),
    "Training steps": ("test_train_svgd.py", "test_epoch", 0.08),
    "Error counts": ("test_count_errors.py", "test_count_errors and not loop", 0.08),
    "Sizes for a GPU": ("test_gpu.py", "test_gpu", 0.16),
}


class Stage(NamedTuple):
    name: str
    arguments: list  # of pytest
    share: float  # of the whole time; what earlier stages leave is added to it
    needs: tuple


def stages(device):
    workers = ["-n", str(min(15, os.cpu_count())), "--dist", "worksteal"] * bool(find_spec("xdist"))
    # Tests take the GPU through their fixtures, whose names then say "triton" or "gpu".
    tests = ["tests", "-k", "(triton or gpu) and not compile and not pretend", "--tb=short"]
    options = ["--device", device, "--seconds", "0.1", "--benchmark-quiet", "--tb=short"]
    options += ["--quick"] * (device == "cpu")
    needs = ("pytest", "pytest_benchmark")

    def select(*groups):
        files = [f"benchmarks/{BENCHMARKS[name][0]}" for name in groups]
        return [*files, "-k", " or ".join(f"({BENCHMARKS[name][1]})" for name in groups), *options]

    # Compiling takes longer than timing, so it is done first, on every core, into the disk caches.
    compiling = [*select(*list(BENCHMARKS)[:-1]), "--benchmark-disable", *workers]
    return [
        Stage("Tests", tests + workers, 0.28, ("pytest", "hypothesis", "scipy")),
        *[Stage("Compiling", compiling, 0.2, needs)] * bool(workers),
        *(Stage(name, select(name), share, needs) for name, (*_, share) in BENCHMARKS.items()),
    ]


def run(command, seconds):
    """A command's outcome and its output. At the limit it is interrupted, then killed."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"},
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        try:
            status = process.wait(max(seconds - GRACE, 0))
            outcome = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return outcome, log.read()


def _version(package):
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"


def _section(name, output):
    """A benchmark's table as Markdown, after the end of everything else that was printed."""
    lines = output.strip().splitlines()
    table = [line for line in lines if line.startswith("| ")]
    rest = [line for line in lines if not line.startswith("| ")][-REPORTED_LINES:]
    return "\n".join([f"## {name}\n", *table, "\n```", *rest, "```\n"])


def check(stages, seconds, report, heading):
    """Run the stages, bring the report up to date after each, and say whether all passed."""
    start, allowed, outcomes, rows, sections = time.monotonic(), 0, [], [], []
    report.parent.mkdir(parents=True, exist_ok=True)
    for stage in stages:
        began = time.monotonic()
        allowed += stage.share * seconds
        if missing := [module for module in stage.needs if not find_spec(module)]:
            outcome, output = f"not run: needs {', '.join(missing)}", ""
        else:
            command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"]
            outcome, output = run(command + stage.arguments, start + allowed - began)
        outcomes.append(outcome)
        rows.append(f"| {stage.name} | {outcome} | {time.monotonic() - began:.0f} |")
        print(rows[-1], flush=True)
        sections.append(_section(stage.name, output))
        summary = ["| stage | outcome | seconds |", "| --- | --- | --- |", *rows]
        report.write_text("\n".join([f"# GPU check\n\n{heading}\n", *summary, "", *sections]))
    return all(outcome == "passed" for outcome in outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--seconds", type=float, default=450, help="the limit for all the stages")
    parser.add_argument("--report", type=Path, default=ROOT / "results" / "gpu-check.md")
    options = parser.parse_args()
    name = "A rehearsal on the CPU"
    if options.device == "cuda":
        import torch

        if not torch.cuda.is_available():
            parser.error("torch sees no GPU. To rehearse, run: make gpu-check ARGS='--device cpu'")
        name = torch.cuda.get_device_name()
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    heading = ", ".join([name, *map(_version, ["torch", "triton", "jax"])])
    passed = check(stages(options.device), options.seconds, options.report, heading)
    print(f"\n{options.report.read_text()}\nThe report is in {options.report}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
