"""Four pictures of PAC-Bayes on dresses against shirts.

python examples/pacbayes_plots.py [--out results]
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from fastbdl import datasets, pacbayes
from fastbdl.demos.pacbayes import make_model, train_by_sgd
from fastbdl.plots import pacbayes as plots


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("results"))
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    (x, y), _ = datasets.dress_vs_shirt()
    prior = pacbayes.Prior.at_init(make_model, seed=0)

    # Which layers pay for the learning?
    posterior = pacbayes.optimize_bound(prior, (x, y), seed=0)
    print(pacbayes.certify(posterior, prior, (x, y), seed=0))
    plots.posterior_against_prior(posterior, prior).savefig(out / "posterior_against_prior.png")

    # Is the minimum flat?
    trained = prior.module()
    train_by_sgd(trained, x, y)
    models = {"trained by SGD": trained, "the posterior's mean": posterior.module()}
    figure = plots.error_against_noise(models, (x, y), np.geomspace(1e-3, 1, 19), seed=0)
    figure.savefig(out / "error_against_noise.png")

    # A network can learn random labels by heart, but no bound may say that it beats chance.
    shuffled = y[torch.randperm(len(y), generator=torch.Generator().manual_seed(0))]
    parrot = prior.module()
    train_by_sgd(parrot, x, shuffled, epochs=200)
    error = (parrot(x).argmax(1) != shuffled).float().mean()
    print(f"SGD's training error on random labels is {error:.3f}.")
    posterior = pacbayes.optimize_bound(prior, (x, shuffled), start=parrot, seed=0)
    certificate = pacbayes.certify(posterior, prior, (x, shuffled), seed=0)
    print(certificate)
    plots.bound_progress(posterior.history, certificate).savefig(out / "random_labels.png")

    plots.kl_against_pinsker().savefig(out / "kl_against_pinsker.png")


if __name__ == "__main__":
    main()
