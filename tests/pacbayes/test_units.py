"""The defaults give a good certificate in any units, and pay for finding them."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fastbdl import GaussianPosterior
from fastbdl.models.layout import Entry
from fastbdl.pacbayes import Certificate, Prior, held_out_bound
from fastbdl.pacbayes.units import Units
from tests.pacbayes.problems import certify, halfspace, learn, mlp, optimize
from tests.pacbayes.test_optimize import convolutional


def saturating():
    return nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 2))


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (mlp, 1e-3),
        (mlp, 1e-9),
        (saturating, 1e4),
        (mlp, [1e-3, 1e-3, 1, 1, 1e3]),
        (convolutional, 1e-4),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_data_free_prior_learns_in_any_units(make, sizes):
    (x, y), (new_x, new_y), sizes = halfspace(1000), halfspace(seed=1), torch.tensor(sizes)
    prior, data = Prior.at_init(make, seed=0), (x * sizes, y)
    posterior = optimize(prior, data, epochs=40)
    c = certify(posterior, prior, data, passes=5)
    assert c.n == 1000
    assert posterior.estimate_error((new_x * sizes, new_y), 5).mean < c.bound < 0.3


def test_the_kl_is_from_the_prior_that_the_indices_name_and_pay_for(tmp_path):
    prior, data = Prior.at_init(mlp, seed=0), halfspace()
    gains = torch.ones(98, dtype=torch.float64)
    gains[:60].view(12, 5)[:] = torch.tensor([1024, 1024, 1024, 64, 1024])
    posterior = GaussianPosterior(prior.module(), 0.125 * gains)
    posterior.mean.data = ((prior.mean + 0.02 * torch.randn(98)) * gains).float()
    without = certify(posterior, prior, data)
    posterior.prior_units = Units(0, 10, ((3, -2),)).indices
    posterior.save(tmp_path / "posterior.pt")
    c = certify(GaussianPosterior.load(tmp_path / "posterior.pt", mlp), prior, data)
    assert c.prior_indices == (5, 1, 20, 2, 4, 4, 2, 3)
    assert c.prior_cost == pytest.approx(
        sum(math.log(math.pi**2 * j**2 / 6) for j in c.prior_indices)
    )
    normal = torch.distributions.Normal
    pair = normal(posterior.mean.double(), posterior.std), normal(prior.mean * gains, gains / 8)
    assert c.kl == pytest.approx(torch.distributions.kl_divergence(*pair).sum().item(), rel=1e-5)
    assert c.kl < without.kl
    c.save(tmp_path / "c.json")
    assert Certificate.load(tmp_path / "c.json") == c

    posterior.prior_units = Units(0, -10).indices
    assert certify(posterior, prior, data) == without
    posterior.prior_units = (1, 1, 2)
    with pytest.raises(ValueError, match="prior_units must"):
        certify(posterior, prior, data)


@given(st.integers(-40, 40), st.dictionaries(st.integers(0, 8), st.integers(-9, 9).filter(bool)))
def test_indices_name_one_choice_and_start_no_other(shared, columns):
    units, entries = Units(0, shared, tuple(sorted(columns.items()))), [Entry("w", (2, 9), 0, 18)]
    assert Units.read(units.indices, entries) == units
    assert replace(units, shared=shared + 1).indices != units.indices
    with pytest.raises(ValueError, match="prior_units must"):
        Units.read((*units.indices, 1), entries)


def test_a_run_in_other_units_resumes(tmp_path):
    (x, y), prior = halfspace(), Prior.at_init(mlp, seed=0)
    first, second = (optimize(prior, (x / 1000, y), checkpoint=tmp_path / "run") for _ in "ab")
    assert first.prior_units == second.prior_units != ()
    assert torch.equal(first.mean, second.mean)


class Scaling(nn.Linear):
    def forward(self, x):
        return super().forward(x / 1e4)


@pytest.mark.parametrize(("make", "size"), [(convolutional, 1e-4), (lambda: Scaling(5, 2), 1e4)])
def test_a_prior_that_is_no_chain_is_learnt_in_any_units(make, size):
    x, y = halfspace()
    assert held_out_bound(learn(make, (x * size, y), epochs=80), (x * size, y)) < 0.15


def test_a_leading_batch_norm_learns_the_units_itself():
    def make():
        return nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 2))

    x, y = halfspace()
    plain, shifted = (learn(make, (z, y), epochs=50) for z in (x, 300 * x + 500))
    torch.testing.assert_close(shifted.mean, plain.mean, atol=1e-3, rtol=0)
    assert held_out_bound(shifted, (300 * x + 500, y)) < 0.15


def test_a_prior_resumes_in_its_units_and_another_model_is_refused(tmp_path):
    (x, y), path = halfspace(), tmp_path / "run"
    data = x * torch.tensor([1, 1, 1, 1, 1e-4]), y

    def make(inputs=5):
        return nn.Sequential(nn.Linear(inputs, 4), nn.LayerNorm(4), nn.Linear(4, 2))

    first, second = (learn(make, data, checkpoint=path) for _ in "ab")
    assert torch.equal(first.mean, second.mean)
    with pytest.raises(ValueError, match=r"belongs to another run.*units was"):
        learn(lambda: make(3), (x[:, :3], y), checkpoint=path)
