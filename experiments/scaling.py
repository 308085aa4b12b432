"""The time, the memory and the traffic of `distributed.svgd_direction`, in n and in d.

    python experiments/scaling.py
    torchrun --nproc-per-node 2 experiments/scaling.py

Each case has Gaussian particles, the RBF kernel and the median rule.
"""

import statistics
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from launch import column, parser, started

from fastbdl import distributed

SHAPES = [
    *((n, 2) for n in (4000, 16_000, 64_000)),
    *((n, 4000) for n in (256, 1024, 4096)),
    *((32, d) for d in (100_000, 1_000_000, 4_000_000)),
]


@contextmanager
def counting(ranks):
    """Counts the collectives, and the bytes that they send from this rank to others."""
    counts, exchange, add = Counter(), dist.all_to_all_single, dist.all_reduce

    def all_to_all_single(received, sent, *splits, **options):
        kept = splits[1][ranks.rank] if splits else sent.nbytes // ranks.size
        counts.update(collectives=1, bytes=sent.nbytes - kept)
        exchange(received, sent, *splits, **options)

    def all_reduce(tensor, **options):  # as a ring does it
        counts.update(collectives=1, bytes=2 * tensor.nbytes * (ranks.size - 1) // ranks.size)
        add(tensor, **options)

    with patch.multiple(dist, all_to_all_single=all_to_all_single, all_reduce=all_reduce):
        yield counts


def measure(launch, n, d):
    torch.manual_seed(launch.ranks.rank)
    before, times = launch.memory(), []
    launch.peak_memory()
    x, score = torch.randn(2, len(launch.ranks.share(n)), d, device=launch.device)
    with counting(launch.ranks) as counts:
        distributed.svgd_direction(x, score)
    peak = launch.peak_memory() - before
    for _ in range(launch.args.repeats):
        start = launch.clock()
        distributed.svgd_direction(x, score)
        times.append(launch.clock() - start)
    return {
        "n": n,
        "d": d,
        "ms": 1e3 * statistics.median(times),
        "peak MB on a rank": launch.largest(peak) / 1e6,
        "MB sent by a rank": launch.largest(counts["bytes"]) / 1e6,
        "collectives": counts["collectives"],
    }


def plot(rows, *axes):
    for ax, name in zip(axes, ("ms", "peak MB on a rank", "MB sent by a rank"), strict=True):
        sizes = [row["n"] * row["d"] for row in rows]
        ax.plot(sizes, column(rows, name), ".", color="0.5", label="each shape")
        for key in ("d", "n"):
            for value, count in Counter(column(rows, key)).items():
                if count > 1:
                    line = [(r["n"] * r["d"], r[name]) for r in rows if r[key] == value]
                    ax.plot(*zip(*line, strict=True), "-", label=f"{key} = {value:,}")
        scale = "log" if min(column(rows, name)) > 0 else "linear"
        ax.set(xlabel="n d", ylabel=name, xscale="log", yscale=scale)
    axes[0].legend()


def shape(text):
    n, d = text.split("x")
    return int(n), int(d)


def main():
    options = parser(__doc__)
    options.add_argument("--shapes", type=shape, nargs="+", default=SHAPES, help="such as 32x1000")
    options.add_argument("--repeats", type=int, default=3)
    args = options.parse_args()
    with started("scaling", args) as launch:
        measure(launch, 5000, 2)  # loads the kernels
        rows = [measure(launch, *each) for each in launch.progress(args.shapes, unit="shape")]
        launch.finish(rows, plot, (1, 3))


if __name__ == "__main__":
    main()
