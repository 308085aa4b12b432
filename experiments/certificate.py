"""What Monte Carlo adds to a certificate, against its time, for the two estimators.

    python experiments/certificate.py
    torchrun --nproc-per-node 2 experiments/certificate.py

One posterior tells dresses from shirts on 2,000 rows, with a data-free prior. The slack is its
bound with N samples, less the bound that the same empirical error would give if it were exact.
"""

from dataclasses import replace

from launch import column, parser, started

from fastbdl import datasets, pacbayes
from fastbdl.demos.pacbayes import make_model

BY_ROW, BY_PASS = "a network for each row", "each network on all rows"


def measure(launch, posterior, certificate, data, estimator, passes):
    start = launch.clock()
    if estimator == BY_ROW:
        estimate = posterior.estimate_error(data, passes, seed=0, group=launch.group)
        error, samples = estimate.mean, estimate.samples
    else:
        counts = posterior.count_errors(data, passes, seed=0, group=launch.group)
        error, samples = counts.sum().item() / (passes * certificate.n), passes
    seconds = launch.clock() - start
    bound, exact = (
        replace(certificate, empirical_error=error, mc_samples=count).recompute()
        for count in (samples, 10**30)
    )
    row = {"estimator": estimator, "passes": passes, "N": samples, "seconds": seconds}
    return row | {"error": error, "bound": bound, "slack": bound - exact}


def plot(rows, slack_axes, bound_axes):
    for ax, name, scale in ((slack_axes, "slack", "log"), (bound_axes, "bound", "linear")):
        for estimator in (BY_ROW, BY_PASS):
            values = (column(rows, key, estimator=estimator) for key in ("seconds", name))
            ax.plot(*values, "o-", label=estimator)
        ax.set(xlabel="seconds of Monte Carlo", ylabel=name, xscale="log", yscale=scale)
    bound_axes.legend()


def main():
    options = parser(__doc__)
    options.add_argument("--passes", type=int, nargs="+", default=[10**k for k in range(5)])
    options.add_argument("--epochs", type=int, help="of the optimisation of the bound")
    args = options.parse_args()
    with started("certificate", args) as launch:
        data = [tensor.to(launch.device) for tensor in datasets.dress_vs_shirt()[0]]
        prior = pacbayes.Prior.at_init(lambda: make_model().to(launch.device), seed=0)
        posterior = pacbayes.optimize_bound(
            prior, data, epochs=args.epochs, seed=0, progress=launch.leads
        )
        certificate = pacbayes.certify(
            posterior, prior, data, passes=1, seed=0, group=launch.group, progress=False
        )
        rows = []
        cases = [(estimator, passes) for passes in args.passes for estimator in (BY_ROW, BY_PASS)]
        for estimator, passes in launch.progress(cases, unit="estimate"):
            measure(launch, posterior, certificate, data, estimator, min(passes, 100))  # warms up
            rows.append(measure(launch, posterior, certificate, data, estimator, passes))
        launch.finish(rows, plot, (1, 2))


if __name__ == "__main__":
    main()
