"""Bound optimisation finds good posteriors for any model, and resumes where it was stopped."""

import math
import statistics

import pytest
import torch
from torch import nn

from fastbdl import datasets, pacbayes
from fastbdl.demos.pacbayes import make_model
from fastbdl.models import storage
from fastbdl.pacbayes import Prior, descent, learning, runs
from tests.pacbayes.problems import certify, halfspace, mlp, normalised, optimize


@pytest.mark.parametrize("objective", ["kl", "classic", "quadratic", "lambda"])
def test_each_objective_learns_a_halfspace(objective):
    prior, data = Prior.at_init(mlp, seed=0), halfspace()
    posterior = optimize(prior, data, objective=objective, epochs=300)
    c = certify(posterior, prior, data)
    assert posterior.estimate_error(halfspace(seed=1), 20).mean < c.bound < 0.3
    # The run's own figures are those of the scales that certify finds on the grid.
    assert posterior.history["kl"][-1] == pytest.approx(c.kl, rel=0.2)


def convolutional():
    return nn.Sequential(
        nn.Unflatten(1, (1, 5)), nn.Conv1d(1, 3, 2), nn.Flatten(), nn.Linear(12, 2)
    )


def tied():
    shared = nn.Linear(5, 5)
    return nn.Sequential(nn.Flatten(), shared, nn.Tanh(), shared, nn.Linear(5, 1))


@pytest.mark.parametrize(
    "make", [convolutional, tied, normalised, lambda: nn.Linear(5, 2).double()]
)
def test_models_off_the_kernels_learn_too(make):
    prior, data = Prior.at_init(make, seed=0), halfspace()
    assert certify(optimize(prior, data, epochs=150), prior, data).bound < 0.35


def test_it_starts_from_a_trained_model_and_leaves_it_alone():
    prior, (x, y) = Prior.at_init(mlp, seed=0), halfspace(2000)
    model = prior.module()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(50):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    posterior = optimize(prior, (x, y), start=model, epochs=1, batch_size=2000, lr=1e-6)
    torch.testing.assert_close(posterior.mean.detach(), weights)
    assert certify(optimize(prior, (x, y), start=model), prior, (x, y)).bound < 0.15
    assert torch.equal(nn.utils.parameters_to_vector(model.parameters()), weights)


def test_rows_too_large_to_keep_give_the_same_posterior(monkeypatch):
    prior, data = Prior.at_init(mlp, seed=0), halfspace()
    expected = optimize(prior, data)
    monkeypatch.setattr(runs, "_KEPT_BYTES", 0)
    with torch.no_grad():
        assert torch.equal(optimize(prior, data).mean, expected.mean)


def train(make, path, data=None, **options):
    options = {"epochs": 40, "prior_epochs": 10, "progress": False, "checkpoint": path} | options
    return pacbayes.train_certified(make, data or halfspace(), **options)


@pytest.mark.parametrize(
    ("make", "trainer", "fraction"),
    [(normalised, learning.Learner, 0.5), (mlp, descent.Descent, 0.5), (tied, descent.Descent, 0)],
)
def test_a_stopped_run_resumes_to_the_same_result(monkeypatch, tmp_path, make, trainer, fraction):
    monkeypatch.setattr(storage.Checkpoint, "due", lambda self: True)
    monkeypatch.setattr("os.fsync", lambda _: None)
    monkeypatch.setattr("fastbdl.pacbayes.certification._SLACK", 0.05)
    step, numbers = trainer.step, []

    def stop_once(self, number):
        step(self, number)
        numbers.append(number)
        if len(numbers) == 14:
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "step", stop_once)
    with pytest.raises(KeyboardInterrupt):
        train(make, tmp_path / "run.pt", prior_fraction=fraction)
    posterior, certificate = train(make, tmp_path / "run.pt", prior_fraction=fraction)
    assert numbers[13:16] == [13, 13, 14]
    unbroken, expected = train(make, None, prior_fraction=fraction, seed=certificate.seed)
    assert (certificate, posterior.history) == (expected, unbroken.history)


def test_a_foreign_or_damaged_checkpoint_is_refused_and_kept(tmp_path):
    path, (x, y) = tmp_path / "run.pt", halfspace()
    train(mlp, path, prior_fraction=0, seed=0)
    content = path.read_bytes()
    for change in [{"seed": 1}, {"epochs": 9}, {"objective": "classic"}, {"data": (x, 1 - y)}]:
        with pytest.raises(ValueError, match="another run"):
            train(mlp, path, prior_fraction=0, **change)
    assert path.read_bytes() == content
    path.write_bytes(content[:500])
    with pytest.raises(ValueError, match="truncated"):
        train(mlp, path)
    assert path.read_bytes() == content[:500]


def test_non_finite_values_stop_the_run():
    x, y = halfspace()
    prior = Prior.at_init(mlp, seed=0)
    with pytest.raises(FloatingPointError, match="by step"):
        optimize(prior, (1e30 * x, y))
    x[7, 2] = math.nan
    with pytest.raises(ValueError, match="data must be finite"):
        optimize(prior, (x, y))


@pytest.mark.parametrize(
    "options",
    [{"objective": "best"}, {"epochs": 0}, {"prior_fraction": 1}, {"delta": 2}, {"attempts": 0}],
    ids=str,
)
def test_bad_arguments_are_refused_before_any_training(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        pacbayes.train_certified(pytest.fail, halfspace(), **options)


@pytest.mark.slow
@pytest.mark.parametrize(("fraction", "target"), [(0.5, 0.11), (0, 0.24)])
def test_dress_against_shirt_with_the_defaults(fraction, target):
    data, test = datasets.dress_vs_shirt()
    bounds = []
    for seed in range(5):
        posterior, c = pacbayes.train_certified(
            make_model, data, prior_fraction=fraction, seed=seed
        )
        assert posterior.estimate_error(test, 10).mean < c.bound
        bounds.append(c.bound)
    assert statistics.median(bounds) <= target


def test_train_certified_keeps_its_prior():
    posterior, c = train(mlp, None, seed=0)
    assert certify(posterior, posterior.prior, halfspace(), passes=None) == c
