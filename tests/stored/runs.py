"""The calls behind the stored files. They use only what the release that wrote them had.

`python tests/stored/runs.py FOLDER` writes a new set with the fastbdl that Python finds. A set is
never rewritten: later releases must open it as it is.
"""

import json
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn

import fastbdl
from fastbdl import pacbayes
from fastbdl.models.storage import Checkpoint

# Checkpoints hold hashes of the data and the initial weights, so these are exact on any machine.
X = (torch.arange(192) ** 3 % 61 - 30).view(64, 3) / 16
LABELS, TARGETS = (X[:, 0] > X[:, 1]).long(), X[:, :1] - X[:, 2:]
DATA = X, LABELS
# Far from size 1, which a later release may want to treat in its own way.
SMALL = X / 1024, LABELS
QUIET = {"seed": 1, "progress": False}


def _exact(*layers):
    model = nn.Sequential(*layers)
    for weight in model.parameters():
        weight.data = torch.randint(-64, 64, weight.shape) / 128
    return model


def chain(outputs=2):
    return _exact(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, outputs))


def normalised():
    return _exact(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))


def lazy():
    return nn.Sequential(nn.LazyLinear(4), nn.ReLU(), nn.LazyLinear(2))


def train_svgd(checkpoint=None):
    options = {"prior": fastbdl.HierarchicalPrior(), "lr": 0.05, "batch_size": 32, **QUIET}
    loss = fastbdl.GaussianLikelihood()
    return fastbdl.train_svgd((X, TARGETS), loss, 6, 3, chain, 1, checkpoint=checkpoint, **options)


def sample_svgd(checkpoint=None):
    return fastbdl.sample_svgd(lambda x: -(x**2).sum(1), X[:5], 12, checkpoint=checkpoint, **QUIET)


def learn(make_model, data, checkpoint=None):
    options = {"epochs": 6, "batch_size": 16, "checkpoint": checkpoint, **QUIET}
    return pacbayes.Prior.learn(make_model, data, **options)


def optimize(data, checkpoint=None):
    prior = pacbayes.Prior.at_init(chain, seed=1)
    return pacbayes.optimize_bound(prior, data, epochs=12, checkpoint=checkpoint, **QUIET)


def _course(posterior):
    return torch.cat([posterior.mean.detach(), torch.tensor(posterior.history["kl"])])


# For each checkpoint, the result of its run as a tensor.
RUNS = {
    "train_svgd": lambda path: train_svgd(path).particles.flat.detach(),
    "sample_svgd": sample_svgd,
    "learn_chain": lambda path: learn(chain, SMALL, path).mean,
    "learn_normalised": lambda path: learn(normalised, SMALL, path).mean,
    "optimize_bound": lambda path: _course(optimize(DATA, path)),
    "optimize_bound_small": lambda path: _course(optimize(SMALL, path)),
}


def _predictions(fit):
    shown = {"noise_std": fit.noise_std, "weight_precision": fit.weight_precision}
    return shown | {"pred": fit.posterior_pred(X[:4], mode="pred")["pred"], **fit.history}


def _draws(q):
    counts = q.count_errors(DATA, 3, seed=2)
    return {"std": q.std, "logits": q(X[:4], 2, seed=2), "counts": counts, **q.history}


def _held_out(prior):
    bound = pacbayes.held_out_bound(prior, DATA)
    return {"mean": prior.mean, "logits": prior.module().eval()(X[:4]), "bound": bound}


def _outputs(particles):
    return {"outputs": particles.eval()(X[:4])}


# For each saved object, how to open it, and the numbers that it must give.
OBJECTS = {
    "particles": (partial(fastbdl.Particles.load, make_model=normalised), _outputs),
    "lazy_particles": (partial(fastbdl.Particles.load, make_model=lazy), _outputs),
    "fit": (lambda path: fastbdl.Fit.load(path, chain, 1), _predictions),
    "prior": (partial(pacbayes.Prior.load, make_model=normalised), _held_out),
    "posterior": (partial(fastbdl.GaussianPosterior.load, make_model=normalised), _draws),
}


def certify(posterior, prior):
    return pacbayes.certify(posterior, prior, DATA, passes=4, **QUIET)


def _write_unfinished(run, path):
    save, saves = Checkpoint.save, []

    def save_then_stop(self, state):
        save(self, state)
        saves.append(state)
        if len(saves) == 5:
            raise KeyboardInterrupt

    with patch.multiple(Checkpoint, save=save_then_stop, due=lambda _: True):
        with suppress(KeyboardInterrupt):
            run(path)
        assert len(saves) == 5


def write(folder):
    prior = learn(normalised, DATA)
    posterior = fastbdl.GaussianPosterior(prior.module(), 0.1).eval()
    posterior.history = optimize(DATA).history
    made = {"fit": train_svgd(), "prior": prior, "posterior": posterior}
    for name, make_model in (("particles", normalised), ("lazy_particles", lazy)):
        made[name] = fastbdl.Particles(make_model, 2, seed=1)
        made[name](X)  # This sizes lazy layers, and moves BatchNorm's statistics.
    expected = {}
    for name, (_, numbers) in OBJECTS.items():
        expected[name] = numbers(made[name])
        made[name].save(folder / f"{name}.pt")
    certify(posterior, prior).save(folder / "certificate.json")
    for name, run in RUNS.items():
        expected[name] = run(None)
        _write_unfinished(run, folder / f"{name}.checkpoint")
    (folder / "expected.json").write_text(json.dumps(expected, default=torch.Tensor.tolist) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
