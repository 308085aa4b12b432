"""The `fastbdl` command."""

import argparse
import importlib
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import torch

from fastbdl import __version__, backends
from fastbdl.backends import native

DEMOS = {
    "svgd": "SVGD on noisy samples of sin x",
    "pacbayes": "PAC-Bayes certificates for Fashion-MNIST, Dress against Shirt",
}


def _print_table(rows: list[dict[str, str]]) -> None:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def info() -> None:
    """Print the versions, what each backend can do here, and which one takes which tensors."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    native_obstacle = backends.obstacle("native", torch.device("cpu"), torch.float32)
    triton_obstacle = backends.obstacle("triton", device, torch.float32)
    threads = torch.get_num_threads()
    print(f"fastbdl {__version__}, torch {torch.__version__}, {threads} threads")
    if native_obstacle:
        print(f"native:    unavailable: {native_obstacle}")
    else:
        print(
            f"native:    ISA {native.isa()} (this processor runs {', '.join(native.isas())}), "
            f"{threads if native.module().threaded else 1} threads"
        )
    if triton_obstacle:
        print(f"triton:    unavailable: {triton_obstacle}")
    else:
        where = torch.cuda.get_device_name() if device.type == "cuda" else "the interpreter"
        print(f"triton:    version {version('triton')}, on {where}")
    print("reference: plain torch, for float64 and whatever the others do not take")
    for place in sorted({"cpu", device.type}):
        print(f"{place} float32 runs on: {backends.select(torch.empty(0, device=place))}")


def demo(names: Sequence[str], out: Path, epochs: int | None) -> None:
    """Run experiments, then print their tables together, below the progress bars."""
    tables = {
        name: importlib.import_module(f"fastbdl.demos.{name}").run(out, epochs) for name in names
    }
    for name, rows in tables.items():
        print(f"\n{DEMOS[name]}\n")
        _print_table(rows)
    print(f"\nRan on the {backends.select(torch.empty(0))} backend. Plots are in {out.resolve()}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="fastbdl", description="Fast SVGD and PAC-Bayes kernels.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the backends, instruction set and threads")
    demos = commands.add_parser("demo", help="run the two experiments, or one")
    demos.add_argument("experiment", nargs="?", choices=DEMOS, help="default: both")
    demos.add_argument(
        "--out",
        type=Path,
        default="results",
        metavar="DIR",
        help="for the plots (default: results)",
    )
    demos.add_argument("--epochs", type=int, help="of each run (the full SVGD experiment has 2000)")
    args = parser.parse_args(argv)
    if args.command == "info":
        return info()
    if args.epochs is not None and args.epochs < 1:
        demos.error(f"--epochs must be at least 1, got {args.epochs}")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        demos.error(f"--out must be a folder that can be written: {error}")
    demo([args.experiment] if args.experiment else list(DEMOS), args.out, args.epochs)
