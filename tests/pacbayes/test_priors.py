"""A prior never shares a row with its certificate."""

import copy

import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fastbdl.pacbayes import Prior, held_out_bound
from tests.pacbayes.problems import certify, halfspace, learn, mlp, normalised


def trained_then(change):
    trained = mlp()

    def make():
        model = copy.deepcopy(trained)
        with torch.no_grad():
            change(model)
        return model

    return make


def with_used_statistics():
    model = normalised()
    model(halfspace()[0])
    return model


@pytest.mark.parametrize(
    "make",
    [
        trained_then(lambda model: None),
        trained_then(lambda model: model[2].reset_parameters()),
        trained_then(lambda model: (model[0].requires_grad_(False), model[2].reset_parameters())),
        trained_then(
            lambda model: [p.add_(1e-3 * torch.randn_like(p)) for p in model.parameters()]
        ),
        lambda: (torch.manual_seed(1), mlp())[1],
        lambda one=mlp(): one,  # noqa: B008
        lambda one=nn.Linear(1, 1, bias=False): copy.deepcopy(one),  # noqa: B008
        with_used_statistics,
    ],
    ids=[
        "copy",
        "new head",
        "frozen body",
        "jitter",
        "own seed",
        "instance",
        "one weight",
        "stats",
    ],
)
def test_a_factory_that_may_be_trained_is_refused(make):
    with pytest.raises(ValueError, match="from_weights"):
        Prior.at_init(make, seed=0)
    with pytest.raises(ValueError, match="from_weights"):
        learn(make, halfspace())


def test_constant_initialisations_are_accepted():
    def make():
        model = nn.Sequential(nn.Linear(5, 5), nn.LayerNorm(5), nn.PReLU(), nn.Linear(5, 5))
        nn.init.eye_(model[3].weight)
        return model

    state = torch.get_rng_state()
    assert torch.equal(Prior.at_init(make, 3).mean, Prior.at_init(make, 3).mean)
    assert not torch.equal(Prior.at_init(make, 3).mean, Prior.at_init(make, 3 + 2**32).mean)
    assert torch.equal(torch.get_rng_state(), state)


def test_declared_weights_need_the_declaration_and_are_copied():
    model = mlp()
    with pytest.raises(TypeError, match="independent_of_data"):
        Prior.from_weights(model)
    with pytest.raises(ValueError, match="independent_of_data must be True"):
        Prior.from_weights(model, independent_of_data=False)
    prior = Prior.from_weights(model, independent_of_data=True)
    before = prior.mean
    for tensor in (
        model[0].weight,
        prior.module()[0].weight,
        prior.mean,
        prior.as_posterior().mean,
    ):
        tensor.detach().zero_()
    assert torch.equal(prior.mean, before)


def test_the_certified_rows_are_exactly_those_that_training_never_read():
    (x, y), read = halfspace(), set()
    prior = learn(
        mlp, (x, y), 0.3, augment=lambda batch: read.update(batch[:, 0].tolist()) or batch
    )
    with prior.held_out((x, y), 0, fresh=False) as (_, rows):
        rest = set(rows.take()[0][:, 0].tolist())
    assert (len(read), len(rest), len(read | rest)) == (120, 280, 400)


def test_held_out_rows_have_no_effect_on_the_prior():
    x, y = halfspace()
    prior = learn(mlp, (x, y))
    with prior.held_out((x, y), 0, fresh=False) as (_, rows):
        x[rows.indices], y[rows.indices] = 100.0, 0
    assert torch.equal(learn(mlp, (x, y)).mean, prior.mean)


def test_rows_are_found_in_any_order_and_form():
    x, y = halfspace()
    prior, order = learn(mlp, (x, y)), torch.randperm(400)
    expected, (more_x, more_y) = held_out_bound(prior, (x, y)), halfspace(50, seed=1)
    for data in [
        (x[order], y[order]),
        (x.double().numpy(), y.bool()[:, None]),
        DataLoader(TensorDataset(x, y), 33, shuffle=True, drop_last=True),
        DataLoader(list(zip(x, y.tolist(), strict=True))),
    ]:
        assert held_out_bound(prior, data) == expected
        assert certify(prior.as_posterior(), prior, data).n == 200
    both = torch.cat([more_x, x]), torch.cat([more_y, y])
    assert certify(prior.as_posterior(), prior, both).n == 250


def test_equal_rows_are_removed_as_a_multiset():
    x, y = (tensor.repeat_interleave(100, 0) for tensor in halfspace(4))
    prior = learn(mlp, (x, y))
    assert certify(prior.as_posterior(), prior, (x, y)).n == 200
    assert certify(prior.as_posterior(), prior, (x, y), fresh=True).n == 400


def test_other_data_must_be_declared_fresh_and_be_so():
    (x, y), other = halfspace(), halfspace(300, seed=1)
    prior = learn(mlp, (x, y))
    for data in [(2 * x, y), (x[:350], y[:350]), other]:
        with pytest.raises(ValueError, match="must hold all 200 rows"):
            certify(prior.as_posterior(), prior, data)
    for data in [(x, y), (x[:100], y[:100])]:
        with pytest.raises(ValueError, match="declared fresh"):
            certify(prior.as_posterior(), prior, data, fresh=True)
    c = certify(prior.as_posterior(), prior, other, fresh=True)
    wrong = int((prior.module()(other[0]).argmax(1) != other[1]).sum())
    assert (c.n, c.empirical_error, c.prior_indices) == (300, wrong / 300, (1,))
    assert c.kl < 1e-6
    expected = stats.beta.ppf(0.97, wrong + 1, 300 - wrong)
    assert held_out_bound(prior, other, fresh=True) == pytest.approx(expected)


def with_frozen_features():
    features = nn.Sequential(nn.Linear(5, 40), nn.Tanh()).requires_grad_(False)
    return nn.Sequential(features, nn.Linear(40, 2))


@pytest.mark.parametrize(
    "make",
    [
        normalised,
        with_frozen_features,
        lambda: nn.Linear(5, 1, bias=False),
        lambda: nn.Sequential(nn.LazyLinear(1), nn.Sigmoid()),
        lambda: nn.Sequential(mlp(), nn.Softmax(1)),
        lambda: nn.Sequential(nn.Flatten(), mlp(), nn.LogSoftmax(1)).double(),
    ],
    ids=["batch norm", "frozen", "one logit", "lazy sigmoid", "softmax", "float64"],
)
def test_any_classifier_learns(make):
    data = halfspace()
    assert held_out_bound(learn(make, data, epochs=80), data) < 0.15


def test_the_units_of_the_features_do_not_matter():
    x, y = halfspace()
    data = x * torch.tensor([1e4, 1e-3, 1, 50, 0]) + torch.tensor([0, 1e-2, 2000, 0, 7]), y
    prior = learn(mlp, data, epochs=80)
    assert certify(prior.as_posterior(), prior, data).bound < 0.15


@pytest.mark.parametrize("fraction", [0, 1, 1e-4, -0.5, "half"])
def test_bad_fractions(fraction):
    with pytest.raises((TypeError, ValueError), match="fraction must"):
        learn(mlp, halfspace(), fraction)


def test_the_default_does_not_memorise_noisy_labels(tmp_path):
    x = torch.randn(6000, 20)
    clean = x[:, :3].sum(1) > 0
    data = x[:2000], (clean ^ (torch.rand(6000) < 0.1))[:2000]

    def make():
        return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))

    prior, again = (learn(make, data, epochs=None, checkpoint=tmp_path / "run") for _ in "ab")
    assert torch.equal(prior.mean, again.mean)
    # A thousand steps with little decay get about 0.17 of these wrong.
    assert (prior.module()(x[2000:]).argmax(1) != clean[2000:]).float().mean() < 0.1


def test_a_loaded_prior_of_lazy_layers_is_the_same_prior(tmp_path):
    def make():
        return nn.Sequential(nn.LazyLinear(4), nn.ReLU(), nn.LazyLinear(2))

    data = halfspace()
    prior = learn(make, data)
    prior.save(tmp_path / "prior.pt")
    loaded, posterior = Prior.load(tmp_path / "prior.pt", make), prior.as_posterior()
    assert loaded.digest() == prior.digest()
    assert certify(posterior, loaded, data) == certify(posterior, prior, data)
