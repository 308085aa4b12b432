"""A certificate follows its formula, holds as often as it says, and refuses what would break it."""

import dataclasses
import json
import math
import subprocess
import sys

import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from fastbdl import GaussianPosterior, pacbayes
from fastbdl.backends import errors
from fastbdl.models import estimators, storage
from fastbdl.pacbayes import Certificate, Prior, kl_inverse, scales
from tests.pacbayes.problems import certify, halfspace, learn, mlp, normalised, optimize


@pytest.fixture
def prior():
    return Prior.at_init(mlp, seed=0)


def near(prior, std=0.1):
    posterior = GaussianPosterior(prior.module(), std)
    posterior.mean.data += 0.05 * torch.randn_like(posterior.mean)
    return posterior


def test_every_term_follows_its_definition(prior):
    posterior = near(prior, torch.cat([torch.full((72,), 0.5), torch.full((26,), 0.1)]))
    c = certify(posterior, prior, halfspace(), delta=0.05, delta_mc=0.002, attempts=2)
    assert (c.n, c.mc_samples, c.delta, c.delta_mc) == (400, 8000, 0.025, 0.001)
    assert c.confidence == pytest.approx(0.948)
    assert c.prior_indices[0] == scales.SCHEMES.index("by layer") + 1
    assert c.prior_cost == pytest.approx(
        sum(math.log(math.pi**2 * j**2 / 6) for j in c.prior_indices)
    )
    first, second = map(scales.grid_scale, c.prior_indices[1:])
    prior_std = torch.tensor([first] * 72 + [second] * 26, dtype=torch.float64)
    normal = torch.distributions.Normal
    pair = normal(posterior.mean.double(), posterior.std.double()), normal(prior.mean, prior_std)
    assert c.kl == pytest.approx(torch.distributions.kl_divergence(*pair).sum().item())
    error = kl_inverse(c.empirical_error, math.log(1000) / 8000)
    assert c.bound == kl_inverse(error, (c.kl + math.log(2 * 20 / 0.025) + c.prior_cost) / 400)
    assert (
        f"94.8%, the error of a network drawn from the posterior is at most {c.rounded():.4f}"
        in str(c)
    )
    assert c.bound <= c.rounded() < c.bound + 1e-4


def test_a_scale_above_the_grid_takes_its_top(prior):
    c = certify(near(prior, 100.0), prior, halfspace())
    assert (c.prior_indices[1:], c.prior_scales) == ((1,), {"all": scales.TOP})


@pytest.mark.parametrize("trained", [False, True])
def test_default_passes_are_enough_and_do_not_depend_on_the_seed(prior, trained):
    data = halfspace()
    posterior = optimize(prior, data) if trained else prior.as_posterior()
    a, b = (certify(posterior, prior, data, passes=None, seed=seed) for seed in (1, 2))
    assert a.mc_samples == b.mc_samples == 400 * a.passes
    assert 0.001 < a.bound - dataclasses.replace(a, mc_samples=10**30).recompute() < 0.002


def test_loaders_and_modes_change_nothing():
    data = halfspace()
    prior = learn(normalised, data)
    posterior = near(prior)
    expected = certify(posterior.eval(), prior, data)
    for size in (1, 64):
        loader = DataLoader(TensorDataset(*data), size, shuffle=True, drop_last=True)
        assert certify(posterior.train(), prior, loader) == expected


def test_monte_carlo_noise_is_no_other_calls(prior, monkeypatch):
    noises, count = [], errors.count_row_errors
    monkeypatch.setattr(errors, "count_row_errors", lambda *a: noises.append(a[-1]) or count(*a))
    posterior, data = near(prior), halfspace()
    posterior.estimate_error(data, seed=0)
    certify(posterior, prior, data, passes=None, seed=0)
    assert [noise.stream.name for noise in noises] == ["ESTIMATE", "ESTIMATE", "CERTIFY"]


def test_equal_rows_all_count():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    x = torch.cat([-torch.ones(900, 1), torch.rand(100, 1) + 1])
    prior = Prior.from_weights(layer, independent_of_data=True)
    c = certify(prior.as_posterior(), prior, (x, torch.ones(1000)))
    assert (c.n, c.empirical_error) == (1000, 0.9)
    assert c.bound > 0.9


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_random_labels_get_no_bound_below_chance(fraction):
    data = torch.randn(200, 5), torch.randint(2, (200,))
    options = {"prior_fraction": fraction, "epochs": 300, "prior_epochs": 100, "progress": False}
    assert pacbayes.train_certified(mlp, data, seed=0, **options)[1].bound > 0.5


def test_the_bound_fails_no_more_often_than_stated():
    # A row is one of 100 cells, and its label is 1 with probability 0.6. The posterior overfits: it
    # has a weight N(m, 1) for each cell, whose sign is that of m with probability Phi(|m|).
    table = nn.Linear(100, 1, bias=False)
    nn.init.zeros_(table.weight)
    prior, failures, failures_without_kl = Prior.from_weights(table, independent_of_data=True), 0, 0
    for seed in range(100):
        x, y = torch.eye(100)[torch.randint(100, (300,))], torch.rand(300) < 0.6
        posterior = GaussianPosterior(table, 1.0)
        posterior.mean.data += 1.5 * ((2.0 * y - 1) @ x).sign()
        risk = (0.6 - 0.2 * stats.norm.cdf(posterior.mean.detach())).mean()
        c = certify(posterior, prior, (x, y), delta=0.2, delta_mc=0.05, seed=seed)
        assert c.bound < 0.9
        failures += c.bound < risk
        failures_without_kl += dataclasses.replace(c, kl=0.0).recompute() < risk
    assert failures <= 25 < failures_without_kl


def test_both_estimators_agree_with_the_closed_form(fast_device):
    layer, (x, y) = nn.Linear(5, 1), halfspace(50)
    posterior = GaussianPosterior(layer, torch.rand(6) + 0.2)
    mean, std, rows = (
        posterior.mean.detach(),
        posterior.std.detach(),
        torch.cat([x, x[:, :1] ** 0], 1),
    )
    exact = stats.norm.cdf(-(2 * y - 1) * (rows @ mean) / (rows**2 @ std**2).sqrt()).mean()
    posterior.to(fast_device)
    whole = posterior.count_errors((x, y), 4000, seed=0).double() / 50
    assert abs(whole.mean() - exact) < 4 * whole.std() / math.sqrt(4000)
    estimate = posterior.estimate_error((x, y), 400, seed=0)
    assert abs(estimate.mean - exact) < 4 * math.sqrt(0.25 / estimate.samples)


def frozen_first():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def leaky():
    return nn.Sequential(nn.Linear(5, 2), nn.LeakyReLU(0.1))


@pytest.mark.parametrize(
    ("make", "change", "message"),
    [
        (normalised, lambda m: m(halfspace()[0]), "1.running_mean differs"),
        (frozen_first, lambda m: m[0].weight.add_(1), "0.weight differs"),
        (mlp, lambda m: m[0].requires_grad_(False), "trainable parameters"),
        (mlp, lambda m: m.__setitem__(1, nn.Tanh()), "the prior's layers"),
        (leaky, lambda m: setattr(m[1], "negative_slope", 0.3), "1.negative_slope"),
        (mlp, lambda m: m.register_forward_hook(lambda _, x, z: z + 1), "a hook"),
        (mlp, lambda m: m[2].bias.data.fill_(math.nan), "NaN or inf in 2.bias"),
    ],
)
def test_whatever_was_learnt_outside_the_kl_is_refused(make, change, message):
    prior = Prior.at_init(make, seed=0)
    model = prior.module()
    change(model)
    with pytest.raises(ValueError, match=message):
        certify(GaussianPosterior(model, 0.1), prior, halfspace())
    with pytest.raises(ValueError, match=message):
        optimize(prior, halfspace(), start=model)


def test_batch_statistics_are_refused():
    prior = Prior.at_init(
        lambda: nn.Sequential(mlp(), nn.BatchNorm1d(2, track_running_stats=False))
    )
    with pytest.raises(ValueError, match="that row alone"):
        certify(prior.as_posterior(), prior, halfspace())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delta": 0}, "delta must be positive"),
        ({"delta_mc": 1}, "delta_mc must be below 1"),
        ({"delta": 0.6, "delta_mc": 0.5}, r"delta \+ delta_mc"),
        ({"passes": 0}, "passes must be at least 1"),
        ({"attempts": 0.5}, "attempts must be an integer"),
        ({"fresh": "no"}, "fresh must be True or False"),
        ({"posterior": mlp()}, "posterior must be a GaussianPosterior"),
        ({"prior": mlp()}, "prior must come from"),
        ({"data": halfspace()[0]}, "inputs alone"),
        (
            {
                "data": DataLoader(
                    TensorDataset(*halfspace()), sampler=WeightedRandomSampler([1] * 400, 400)
                )
            },
            "replacement",
        ),
    ],
)
def test_bad_arguments(prior, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        certify(**{"posterior": near(prior), "prior": prior, "data": halfspace()} | options)


def test_a_nan_std_raises(prior):
    posterior = near(prior)
    posterior.log_std.data[3] = math.nan
    with pytest.raises(ValueError, match="std must be positive"):
        certify(posterior, prior, halfspace())


def test_a_file_is_checked_against_its_own_terms(prior, tmp_path):
    c, path = certify(near(prior), prior, halfspace(), seed=2**64 - 1), tmp_path / "c.json"
    c.save(path)
    assert Certificate.load(path) == c
    content = json.loads(path.read_text())
    for change, message in [
        ({"bound": 0.01}, "its terms give"),
        ({"n": 4000}, "its terms give"),
        ({"prior_indices": [1]}, "its terms give"),
        ({"kl": None}, "invalid term"),
        ({"version": 2}, "format version"),
        ({"fastbdl": "prior"}, "holds a fastbdl prior"),
    ]:
        path.write_text(json.dumps(content | change))
        with pytest.raises(ValueError, match=message):
            Certificate.load(path)
    path.write_text(json.dumps(content)[:-9])
    with pytest.raises(ValueError, match="truncated"):
        Certificate.load(path)


def test_a_new_process_gives_the_same_certificate_from_the_files(tmp_path, pytestconfig):
    prior = learn(normalised, halfspace())
    posterior = near(prior)
    prior.save(tmp_path / "prior.pt")
    posterior.save(tmp_path / "posterior.pt")
    assert torch.load(tmp_path / "prior.pt", weights_only=True)["version"] == 1
    script = """
import sys
from fastbdl import GaussianPosterior, pacbayes
from tests.pacbayes.problems import certify, halfspace, normalised
prior = pacbayes.Prior.load(sys.argv[1] + "/prior.pt", normalised)
posterior = GaussianPosterior.load(sys.argv[1] + "/posterior.pt", normalised)
certify(posterior, prior, halfspace()).save(sys.argv[1] + "/c.json")
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, cwd=pytestconfig.rootpath)
    assert Certificate.load(tmp_path / "c.json") == certify(posterior, prior, halfspace())


def test_a_stopped_run_resumes_and_refuses_other_inputs(prior, monkeypatch, tmp_path):
    posterior, (x, y), path = near(prior), halfspace(), tmp_path / "run.pt"
    expected = certify(posterior, prior, (x, y), seed=5)
    monkeypatch.setattr(estimators, "_PIECE_WORK", {"cpu": 98 * 400 * 4})
    monkeypatch.setattr(storage.Checkpoint, "due", lambda self: True)
    calls, count = [], errors.count_row_errors

    def stop_once(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return count(*arguments)

    monkeypatch.setattr(errors, "count_row_errors", stop_once)
    with pytest.raises(KeyboardInterrupt):
        certify(posterior, prior, (x, y), seed=5, checkpoint=path)
    content, same = path.read_bytes(), {"posterior": posterior, "data": (x, y), "seed": None}
    for change in [{"posterior": near(prior)}, {"data": (x, 1 - y)}, {"seed": 6}, {"passes": 9}]:
        with pytest.raises(ValueError, match="another run"):
            certify(prior=prior, checkpoint=path, **same | change)
    assert path.read_bytes() == content
    assert certify(prior=prior, checkpoint=path, **same) == expected
    assert len(calls) == 5 + 1
