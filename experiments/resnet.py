"""The time and the peak memory of an SVGD step on 32 resnet18 particles, phase by phase.

    python experiments/resnet.py
    torchrun --nproc-per-node 2 experiments/resnet.py

The batch is random images, as the cost does not depend on their values. One process needs 8 GB.
"""

import statistics
from functools import partial

import torch
from launch import column, parser, started
from torchvision.models import resnet18

from fastbdl import distributed
from fastbdl.distributed.shards import Shards
from fastbdl.svgd.sharding import own_particles

ROWS = 50_000  # that the batch stands for


def phases(launch):
    """Takes steps for ever, and gives the name of each phase when it has ended."""
    args, generator = launch.args, torch.Generator().manual_seed(0)
    images = torch.randn(args.batch, 3, args.pixels, args.pixels, generator=generator)
    labels = torch.randint(10, (args.batch,), generator=generator)
    images, labels = images.to(launch.device), labels.to(launch.device)
    shards = Shards.even(launch.ranks, args.particles)
    make_model = partial(resnet18, num_classes=10)
    particles = own_particles(make_model, shards, 0, launch.device, images)[0]
    x = particles.flat.detach()
    optimizer = torch.optim.Adam([x], lr=1e-3, maximize=True, fused=True)
    while True:
        score = particles.loss_and_grad(torch.nn.CrossEntropyLoss(), images, labels)[1]
        score.mul_(-ROWS).sub_(x)  # under a N(0, 1) prior
        yield "gradient"
        x.grad = distributed.svgd_direction(x, score, group=launch.group)
        del score
        yield "kernel"
        optimizer.step()
        optimizer.zero_grad()
        yield "Adam"


def plot(rows, time_axes, memory_axes):
    for ax, name in ((time_axes, "seconds"), (memory_axes, "peak GB on a rank")):
        ax.bar_label(ax.bar(column(rows, "phase"), column(rows, name)), fmt="%.3g")
        ax.set(ylabel=name)
        ax.margins(y=0.1)


def main():
    options = parser(__doc__)
    options.add_argument("--particles", type=int, default=32)
    options.add_argument("--batch", type=int, default=32)
    options.add_argument("--pixels", type=int, default=32, help="along each side of an image")
    options.add_argument("--steps", type=int, default=3, help="that are timed, after one more")
    args = options.parse_args()
    with started("resnet", args) as launch:
        if args.particles < launch.ranks.size:
            options.error("--particles must be at least the number of ranks")
        before, work, records = launch.memory(), phases(launch), []
        for _ in launch.progress(range(3 * (args.steps + 1)), unit="phase"):
            launch.peak_memory()
            start, phase = launch.clock(), next(work)
            seconds, peak = launch.clock() - start, launch.largest(launch.peak_memory() - before)
            records.append({"phase": phase, "seconds": seconds, "peak": peak / 1e9})
        rows = [
            {
                "phase": phase,
                "seconds": statistics.median(column(records[3:], "seconds", phase=phase)),
                "peak GB on a rank": max(column(records[3:], "peak", phase=phase)),
            }
            for phase in column(records[:3], "phase")
        ]
        launch.finish(rows, plot, (1, 2))


if __name__ == "__main__":
    main()
