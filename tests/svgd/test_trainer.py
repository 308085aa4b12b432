import math
import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Gamma, Laplace, Normal
from torch.utils.data import DataLoader, TensorDataset

import fastbdl
from fastbdl import GaussianLikelihood, GaussianPrior, HierarchicalPrior, NonFiniteError, Particles
from fastbdl.datasets import SineNet, sine_data
from fastbdl.svgd import CollapseWarning
from fastbdl.svgd.target import Target
from tests.svgd.problems import (
    assert_moments,
    conjugate_posterior,
    linear_data,
    noisy_net,
    small_net,
    train,
)

MSE = nn.MSELoss()


@pytest.mark.parametrize(
    ("options", "noise_variance", "prior_std"),
    [
        ({}, 0.5, 1.0),
        ({"temperature": 4.0, "prior": GaussianPrior(0.3)}, 2.0, 0.3),
        ({"prior": None}, 0.5, math.inf),
        ({"batch_size": 20, "lr": 0.02}, 0.5, 1.0),
    ],
    ids=["defaults", "tempered", "flat prior", "minibatches"],
)
def test_recovers_a_conjugate_posterior(options, noise_variance, prior_std):
    data = linear_data()
    fit = train(data, MSE, 700, 250, nn.Linear, 2, 1, seed=0, **{"lr": 0.05} | options)
    assert_moments(fit.particles.flat, *conjugate_posterior(*data, noise_variance, prior_std))


@pytest.mark.parametrize("learns_noise", [False, True])
@pytest.mark.parametrize(
    "prior",
    [
        None,
        GaussianPrior(0.7),
        HierarchicalPrior(2.0, 0.5),
        Laplace(0.1, 2.0),
        lambda w: w.sin().sum(1),
    ],
    ids=["flat", "gaussian", "hierarchical", "distribution", "function"],
)
def test_the_score_is_the_gradient_of_the_log_posterior(device, prior, learns_noise):
    particles = Particles(lambda: nn.Linear(20, 2), 3, device=device)
    x, y = torch.randn(7, 20), torch.randn(7, 2)
    target = Target(
        particles, GaussianLikelihood(3.0, 0.2) if learns_noise else MSE, prior, 50, 2.0
    )
    rows = torch.randn(target.start().shape)
    exact = rows.double().requires_grad_()
    w, u, v = exact[:, :42], exact[:, 42 % rows.shape[1]], exact[:, -1]
    outputs = x.double() @ w[:, :40].view(3, 2, 20).mT + w[:, None, 40:]
    loss, log_prior = (outputs - y).square().mean((1, 2)), 0
    if learns_noise:
        loss = -Normal(outputs, (-u / 2).exp()[:, None, None]).log_prob(y.double()).sum(2).mean(1)
        log_prior = Gamma(3.0, 0.2).log_prob(u.exp()) + u
    if isinstance(prior, HierarchicalPrior):
        log_prior = log_prior + Normal(0, (-v / 2).exp()[:, None]).log_prob(w).sum(1)
        log_prior = log_prior + Gamma(2.0, 0.5).log_prob(v.exp()) + v
    elif prior is not None:
        density = Normal(0, 0.7) if isinstance(prior, GaussianPrior) else prior
        log_prior = log_prior + (prior(w) if callable(prior) else density.log_prob(w).sum(1))
    (expected,) = torch.autograd.grad((-50 * loss / 2.0 + log_prior).sum(), exact)
    actual = target(rows.to(device), x, y, step=1, reseed=lambda *_: None)
    options = {"check_dtype": False, "check_device": False, "rtol": 1e-4, "atol": 1e-3}
    torch.testing.assert_close(actual, (loss, expected), **options)


def test_the_default_optimizer_is_torchs_adam(fast_device):
    run = partial(train, linear_data(), MSE, 12, 5, small_net, lr=0.02, seed=0, device=fast_device)
    adam = partial(torch.optim.Adam, betas=(0.9, 0.98))
    torch.testing.assert_close(run().particles.flat, run(optimizer=adam).particles.flat)


def test_without_a_kernel_each_particle_is_an_ordinary_network():
    x, y = linear_data()
    start = Particles(small_net, 3, seed=5)
    sgd = {"optimizer": torch.optim.SGD, "lr": 0.002}
    halving = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    fit = train(
        (x, y), MSE, 4, 3, small_net, kernel=None, prior=None, schedule=halving, seed=5, **sgd
    )
    for i in range(3):
        model = start.module(i)
        for epoch in range(4):
            model.zero_grad()
            (len(x) * MSE(model(x), y[:, None])).backward()
            torch.optim.SGD(model.parameters(), lr=0.002 / 2**epoch).step()
        torch.testing.assert_close(fit.particles.module(i).state_dict(), model.state_dict())


@pytest.mark.parametrize("scale", [1.0, 30.0])
def test_learns_the_noise_and_the_weights_precision(scale):
    x, y = linear_data(rows=1000, noise=0.2)
    fit = train(
        (x, scale * y), GaussianLikelihood(), 200, 10, nn.Linear, 2, 1,
        prior=HierarchicalPrior(), lr=0.1 * scale**0.5, seed=0,
    )  # fmt: skip
    assert fit.noise_std.mean().item() == pytest.approx(0.2 * scale, rel=0.1)
    energy = scale**2 * (1.5**2 + 1 + 0.3**2) / 2 + 0.1
    assert fit.weight_precision.mean().item() == pytest.approx(2.5 / energy, rel=0.3)


def test_warns_when_a_hierarchical_prior_takes_the_weights_to_zero():
    x, y = torch.randn(30, 100), torch.randn(30)
    with pytest.warns(CollapseWarning, match="weights to zero"):
        train((x, y), MSE, 200, 3, nn.Linear, 100, 1, prior=HierarchicalPrior(), lr=0.1, seed=0)


def test_the_history_describes_each_epoch():
    x, y = linear_data()
    fit = train((x, y), MSE, 5, 6, small_net, seed=1, schedule="constant")
    first = Particles(small_net, 6, seed=1).loss_and_grad(MSE, x, y)[0].mean()
    before_last = train((x, y), MSE, 4, 6, small_net, seed=1, schedule="constant")
    distances = torch.pdist(before_last.particles.flat.detach())
    lengthscale = distances.median() / math.sqrt(2 * math.log(6))
    kernel = (-distances.square() / (2 * lengthscale**2)).exp().mean()
    assert [len(values) for values in fit.history.values()] == [5, 5, 5]
    ends = fit.history["loss"][0], fit.history["lengthscale"][-1], fit.history["kernel"][-1]
    assert ends == pytest.approx((first.item(), lengthscale.item(), kernel.item()), rel=1e-4)


def test_a_seed_fixes_the_result_and_leaves_every_generator_alone():
    generator = torch.Generator().manual_seed(0)
    loader = DataLoader(TensorDataset(*linear_data()), 10, shuffle=True, generator=generator)

    def states():
        torch_states = [torch.get_rng_state().tolist(), generator.get_state().tolist()]
        return torch_states, random.getstate(), np.random.get_state()[1].tolist()

    def weights(seed):
        return train(loader, MSE, 2, 4, noisy_net, seed=seed).particles.flat

    before = states()
    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(1 + 2**32))
    assert states() == before
    assert not torch.equal(weights(None), weights(None))


def test_data_as_users_hold_it_gives_the_same_fit():
    x, y = linear_data()
    forms = [
        (x, y[:, None]),
        [x.double().numpy(), y.numpy()],
        TensorDataset(x, y),
        (x.T.contiguous().T, y),
    ]
    fits = [train(data, MSE, 3, 3, small_net, seed=0, batch_size=16) for data in forms]
    assert all(torch.equal(fit.particles.flat, fits[0].particles.flat) for fit in fits)


def test_lazy_frozen_and_half_precision_models_train():
    def make():
        layers = nn.Linear(2, 8).requires_grad_(False), nn.Tanh(), nn.LazyLinear(1)
        return nn.Sequential(*layers).to(torch.bfloat16)

    fit = train(linear_data(), MSE, 60, 4, make, lr=0.05, seed=0)
    start = Particles(make, 4, seed=0)
    start(torch.ones(1, 2))
    assert (fit.particles.flat.shape, fit.particles.flat.dtype) == ((4, 9), torch.bfloat16)
    assert torch.equal(fit.particles.module(3)[0].weight, start.module(3)[0].weight)
    assert fit.history["loss"][-1] < 0.6 * fit.history["loss"][0]


def test_pushs_tutorial_runs_and_warns_once_that_it_is_an_ensemble(capsys):
    loader = DataLoader(TensorDataset(*sine_data(256, seed=0)), 128, shuffle=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = fastbdl.train_svgd(
            loader, MSE, 3, 2, SineNet, 4, 1, 1, 64,
            lengthscale=0.5, lr=1e-2, num_devices=1, cache_size=4, view_size=4,
        )  # fmt: skip
    assert ["plain ensemble" in str(warning.message) for warning in caught] == [True]
    assert fit.route == "fused"
    assert "6/6" in capsys.readouterr().err


@pytest.mark.parametrize("make_model", [small_net, noisy_net])
def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_fit(make_model, tmp_path):
    x, y = linear_data()
    x[25, 0] = torch.nan
    options = {"seed": 0, "schedule": "constant", "prior": None, "optimizer": torch.optim.Adagrad}
    with pytest.raises(
        NonFiniteError, match=r"loss of particle 0 \(and 3 more\) .* step 2"
    ) as caught:
        train(
            DataLoader(TensorDataset(x, y), 10),
            MSE,
            5,
            4,
            make_model,
            **options,
            checkpoint=tmp_path / "c",
        )
    one_step = train(
        DataLoader(TensorDataset(x[:10], y[:10]), 10),
        MSE,
        1,
        4,
        make_model,
        **options,
        temperature=0.25,
    )
    torch.testing.assert_close(
        caught.value.last_good.particles.state_dict(), one_step.particles.state_dict()
    )
    assert torch.load(tmp_path / "c", weights_only=True)["state"]["latest"]["x"].isfinite().all()


def test_names_the_one_particle_whose_gradient_is_not_finite():
    biases = iter([1.0, 2.0, 0.0, 3.0])

    def make():
        model = nn.Linear(2, 1)
        nn.init.constant_(model.bias, next(biases))
        return model

    with pytest.raises(NonFiniteError, match="gradient of particle 2 is not") as caught:
        train(
            (torch.zeros(4, 2), torch.zeros(4, 1)), lambda f, y: (f - y).sqrt().mean(), 2, 4, make
        )
    assert (caught.value.particle, caught.value.step) == (2, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss_fn": nn.MSELoss(reduction="sum")}, "mean over rows"),
        ({"loss_fn": partial(F.mse_loss, reduction="none")}, "mean over rows"),
        ({"loss_fn": nn.MSELoss}, "loss_fn"),
        ({"epochs": -1}, "epochs"),
        ({"num_particles": 0}, "num_particles"),
        ({"nn": small_net()}, "returns a new module"),
        ({"prior": 1.0}, "prior"),
        ({"prior": HierarchicalPrior}, "prior"),
        ({"prior": lambda w: w.sum()}, "one value a particle"),
        ({"temperature": 0}, "temperature"),
        ({"schedule": lambda optimizer: 0.1}, "torch scheduler"),
        ({"dataloader": linear_data()[0]}, "inputs alone"),
        ({"dataloader": DataLoader(TensorDataset(*linear_data()), 50, drop_last=True)}, "got none"),
        ({"dataloader": DataLoader(TensorDataset(*linear_data())), "batch_size": 5}, "batch_size"),
    ],
)
def test_refuses(change, message):
    arguments = {"dataloader": linear_data(), "loss_fn": MSE, "epochs": 1, "num_particles": 2}
    with pytest.raises((ValueError, TypeError), match=message):
        train(**arguments | {"nn": small_net} | change)
