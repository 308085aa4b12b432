import math

import numpy as np
import pytest
import torch

from fastbdl import NonFiniteError, sample_svgd
from fastbdl.svgd import IdentityKernelWarning
from tests.svgd.problems import assert_moments, conjugate_posterior, linear_data


def normal(x):
    return -x.square().sum(1) / 2


@pytest.mark.parametrize("kernel", ["rbf", "imq"])
def test_recovers_a_conjugate_posterior(kernel):
    x, y = linear_data()

    def log_prob(w):
        return -(w[:, :2] @ x.T + w[:, 2:] - y).square().sum(1) / (2 * 0.25) + normal(w)

    particles = sample_svgd(log_prob, torch.randn(300, 3), 600, kernel=kernel)
    assert_moments(particles, *conjugate_posterior(x, y, 0.25, 1.0))


def test_recovers_both_modes_of_a_mixture_and_their_weights():
    def log_prob(x):
        return torch.logaddexp(math.log(1 / 3) + normal(x + 2), math.log(2 / 3) + normal(x - 2))

    # As in Liu & Wang's first figure, every particle starts far to the left of both modes.
    x = sample_svgd(log_prob, torch.randn(150, 1) - 10, 900, lr=0.3)
    left, right = x[x < 0], x[x >= 0]
    assert len(left) / len(x) == pytest.approx(0.341, abs=0.04)
    assert (left.mean(), right.mean()) == pytest.approx((-1.95, 2.0), abs=0.1)
    assert (left.std(), right.std()) == pytest.approx((0.97, 0.96), abs=0.1)


def test_settles_in_a_target_far_narrower_than_lr():
    x = sample_svgd(lambda x: normal((x - 1) / 1e-3), torch.randn(100, 2), 800)
    assert_moments(x, torch.ones(2).double(), 1e-6 * torch.eye(2).double(), tolerance=0.2)


def test_takes_arrays_and_other_dtypes_and_leaves_them_alone():
    x0 = np.random.default_rng(0).normal(size=(2, 20)).T
    before, state = x0.copy(), torch.get_rng_state()
    exact = sample_svgd(normal, x0, 5, seed=0)
    half = sample_svgd(normal, torch.tensor(x0).half(), 5, seed=0)
    assert (exact.dtype, half.dtype) == (torch.float64, torch.float16)
    torch.testing.assert_close(half.double(), exact, atol=0.02, rtol=0)
    assert (x0 == before).all()
    assert torch.equal(state, torch.get_rng_state())


def test_stops_at_a_density_that_is_not_finite():
    x0 = torch.tensor([[1.0], [2.0], [0.15]])
    with pytest.raises(NonFiniteError, match=r"log density of particle 2 .* at step 2") as caught:
        sample_svgd(lambda x: 1e-9 * x[:, 0].log() - 50 * x[:, 0], x0, 30)
    assert caught.value.last_good[2].item() == pytest.approx(0.05, abs=1e-3)


def test_resumes_a_random_density_to_the_same_particles(tmp_path):
    def log_prob(x):
        return normal(x - torch.randn(2))

    x0, path = torch.randn(10, 2), tmp_path / "run.pt"
    sample_svgd(log_prob, x0, 20, seed=3, checkpoint=path)
    resumed = sample_svgd(log_prob, x0, 50, checkpoint=path)
    assert torch.equal(resumed, sample_svgd(log_prob, x0, 50, seed=3))
    with pytest.raises(ValueError, match="another run: log_prob"):
        sample_svgd(normal, x0, 50, checkpoint=path)


def test_warns_if_the_particles_never_interact():
    with pytest.warns(IdentityKernelWarning, match="plain ensemble"):
        sample_svgd(normal, torch.randn(5, 50), 2, lengthscale=0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"log_prob": lambda x: normal(x).mean()}, "one value a particle"),
        ({"log_prob": lambda x: -x}, "one value a particle"),
        ({"log_prob": lambda x: normal(x).detach()}, "differentiable"),
        ({"x0": torch.zeros(4, 2)}, "identical particles"),
        ({"x0": torch.randn(4)}, "x0 must have shape"),
        ({"steps": 2.5}, "steps"),
        ({"lr": 0}, "lr"),
        ({"lengthscale": -1.0}, "lengthscale"),
        ({"kernel": "linear"}, "kernel"),
        ({"schedule": "slow"}, "schedule"),
        ({"optimizer": "adam"}, "optimizer"),
        ({"optimizer": torch.optim.AdamW}, "weight_decay"),
    ],
)
def test_refuses(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sample_svgd(**{"log_prob": normal, "x0": torch.randn(4, 2), "steps": 3} | change)
