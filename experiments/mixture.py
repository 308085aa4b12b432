"""SVGD with up to 100,000 particles on a mixture in the plane, beside independent samples.

    python experiments/mixture.py
    torchrun --nproc-per-node 2 experiments/mixture.py

The moment error is the root mean square error of the five moments of order one and two.
"""

import math

import torch
from launch import column, parser, started

import fastbdl

WEIGHTS = torch.tensor([0.5, 0.3, 0.2])
MEANS = torch.tensor([[-1.5, -0.5], [1.5, -0.5], [0.0, 2.0]])
STDS = torch.tensor([1.0, 0.8, 0.7])
REPEATS = 10  # of the independent samples


def score(x):
    weights, means, stds = (t.to(x) for t in (WEIGHTS, MEANS, STDS))
    pulls = (means - x[:, None]) / stds[:, None]
    shares = ((weights / stds**2).log() - pulls.square().sum(2) / 2).softmax(1)
    return ((shares / stds)[..., None] * pulls).sum(1)


def independent(n, generator):
    parts = torch.multinomial(WEIGHTS, n, replacement=True, generator=generator)
    return MEANS[parts] + STDS[parts, None] * torch.randn(n, 2, generator=generator)


def moment_error(x):
    def moments(points):
        return torch.cat([points, points.square(), points.prod(1, keepdim=True)], 1)

    exact = WEIGHTS @ (moments(MEANS) + STDS[:, None] ** 2 * torch.tensor([0, 0, 1, 1, 0]))
    return (moments(x.double()).mean(0).cpu() - exact).square().mean().sqrt().item()


def stein_discrepancy(x):
    """`ops.kernel_stein_discrepancy` for the RBF kernel with l = 1, in O(n) and in float64.

    Float32 cannot resolve values this small. The kernel is the Fourier transform of N(0, I), so the
    square is the mean of |mean_i (score[i] + i w) exp(i w.x[i])|^2 over w ~ N(0, I). On a grid of
    w, that repeats the particles with a period which is too long to matter.
    """
    x = x.double()
    step = 2 * math.pi / ((x.max() - x.min()).item() + 8)
    w = step * torch.arange(-math.ceil(7 / step), math.ceil(7 / step) + 1).to(x)
    across, down = torch.exp(1j * w * x.T[..., None])
    plain, *pulled = ((across.T * values) @ down / len(x) for values in (1, *score(x).T))
    squares = (pulled[0] + 1j * w[:, None] * plain).abs() ** 2
    squares += (pulled[1] + 1j * w * plain).abs() ** 2
    density = step * torch.exp(-(w**2) / 2) / math.sqrt(2 * math.pi)
    return (density @ squares @ density).sqrt().item()


def errors(x):
    return {"moment error": moment_error(x), "Stein discrepancy": stein_discrepancy(x)}


def run_svgd(launch, n, bar):
    args = launch.args
    x = launch.own(2 * torch.randn(n, 2, generator=torch.Generator().manual_seed(args.seed)))
    inner = torch.optim.SGD([x], lr=args.lr, momentum=args.momentum)
    optimizer = fastbdl.SVGD(inner, group=launch.group)
    reports = {math.ceil(args.steps ** (k / 8)) for k in range(8)} | {args.steps}
    path, seconds, start = [], 0.0, launch.clock()
    for step in range(1, args.steps + 1):
        x.grad = -score(x)
        optimizer.step()
        bar.update(n * n)
        if step in reports:
            seconds += launch.clock() - start
            path.append({"seconds": seconds, **errors(launch.ranks.gather(x))})
            start = launch.clock()
    return {"method": "SVGD", "particles": n, **path[-1], "path": path}


def run_independent(launch, n):
    generator, start = torch.Generator().manual_seed(launch.args.seed), launch.clock()
    samples = [independent(n, generator) for _ in range(REPEATS)]
    row = {"method": "independent", "particles": n, "seconds": (launch.clock() - start) / REPEATS}
    results = [errors(x.to(launch.device)) for x in samples]
    return row | {name: math.hypot(*column(results, name)) / REPEATS**0.5 for name in results[0]}


def plot(rows, *axes):
    for name, by_count, by_time in zip(
        ("moment error", "Stein discrepancy"), axes[:2], axes[2:], strict=True
    ):
        for ax, against in ((by_count, "particles"), (by_time, "seconds")):
            for method in ("SVGD", "independent"):
                values = (column(rows, key, method=method) for key in (against, name))
                ax.loglog(*values, "o-", label=method)
            ax.set(xlabel=against, ylabel=name)
        for i, path in enumerate(column(rows, "path", method="SVGD")):
            label = None if i else "SVGD, during each run"
            by_time.plot(column(path, "seconds"), column(path, name), "C0", alpha=0.3, label=label)
    axes[0].legend(*axes[2].get_legend_handles_labels())


def main():
    options = parser(__doc__)
    counts = [100, 300, 1000, 3000, 10_000, 30_000, 100_000]
    options.add_argument("--particles", type=int, nargs="+", default=counts)
    options.add_argument("--steps", type=int, default=100)
    options.add_argument("--lr", type=float, default=6.0)
    options.add_argument("--momentum", type=float, default=0.85)
    options.add_argument("--seed", type=int, default=0)
    args = options.parse_args()
    with started("mixture", args) as launch:
        total = args.steps * sum(n * n for n in args.particles)
        with launch.progress(total=total, unit="pair", unit_scale=True) as bar:
            rows = [run_svgd(launch, n, bar) for n in args.particles]
        rows += [run_independent(launch, n) for n in args.particles]
        launch.finish(rows, plot, (2, 2))


if __name__ == "__main__":
    main()
