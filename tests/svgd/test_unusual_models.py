"""Habits of models, losses and loaders that a remembered route, a block or a file could miss."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, MultiStepLR
from torch.utils.data import DataLoader

from fastbdl import Fit, Particles, sample_svgd
from tests.models.test_particles import close, loop, modules
from tests.models.zoo import Net, mlp
from tests.svgd.problems import linear_data, small_net, train
from tests.svgd.test_resuming import Augmented, arguments, assert_same

X = torch.linspace(-2, 2, 20).view(5, 4)


def assert_equals_modules(particles, *args, **kwargs):
    expected = torch.stack([model(*args, **kwargs) for model in modules(particles)])
    close(particles(*args, **kwargs), expected)


class Chosen(nn.Linear):
    def forward(self, x, act=None):
        return act(super().forward(x)) if callable(act) else super().forward(x) * act


def test_a_second_argument_is_obeyed_in_every_call():
    particles = Particles(partial(Chosen, 4, 3), 4)
    for act in (torch.relu, torch.tanh, np.int64(2), np.int64(3)):
        assert_equals_modules(particles, X, act=act)
    close(particles((X, X[:, :3])), particles(X, X[:, :3]))


def test_a_setting_outside_the_module_is_obeyed_when_it_changes():
    config = SimpleNamespace(slope=0.5)
    particles = Particles(lambda: Net(lambda m, x: F.leaky_relu(m.a(x), config.slope)), 2)
    for config.slope in (0.5, 0.01):
        assert_equals_modules(particles, X)
        assert particles.route == "fused"


def test_a_branch_on_a_generator_outside_the_module_stays_random():
    rng = np.random.default_rng(0)
    particles = Particles(lambda: Net(lambda m, x: m.a(x) if rng.random() > 0.2 else -m.a(x)), 1)
    assert len({particles(X).sum().item() for _ in range(40)}) == 2


def test_a_train_method_that_merges_weights_is_refused():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += self.bias[:, None]
            return super().train(mode)

    with pytest.raises(ValueError, match="merge_weights"):
        Particles(partial(Merging, 4, 3), 2)


def test_a_max_norm_constraint_reaches_the_flat_weights():
    def constrained(model, x):
        model.a.weight.data = model.a.weight.data.renorm(2, 0, 0.1)
        return model.a(x)

    particles = Particles(lambda: Net(constrained, a=nn.Linear(4, 4)), 4)
    models = modules(particles)
    close(particles.loss_and_grad(F.mse_loss, X, X), loop(models, F.mse_loss, X, X))
    close(particles.module(3).a.weight, models[3].a.weight)


def test_a_loss_may_take_a_column_and_edit_its_target():
    particles, y = Particles(mlp, 3), X[:, 0].clone()
    actual = particles.loss_and_grad(lambda f, y: (f[:, :1] - y.sub_(1)).square().mean(), X, y)
    close(actual, loop(modules(particles), lambda f, y: F.mse_loss(f[:, 0], y - 1), X, y))
    assert torch.equal(y, X[:, 0])


@pytest.mark.parametrize("kind", [np.array, np.ndarray.tolist])
def test_a_random_attribute_is_saved(kind, tmp_path):
    def make():
        order = kind(np.random.default_rng().permutation(4))
        return Net(lambda m, x: m.a(x[:, m.order]), a=nn.Linear(4, 3), order=order)

    particles = Particles(make, 4)
    particles.save(tmp_path / "p.pt")
    close(Particles.load(tmp_path / "p.pt", make)(X), particles(X))


@pytest.mark.parametrize("last", [nn.Sigmoid, partial(nn.Softmax, 1)])
def test_outputs_that_are_probabilities_are_not_squashed_again(last):
    fit = Fit(Particles(lambda: nn.Sequential(mlp(), last()), 3))
    prob = fit.posterior_pred(X, f_reg=False)["mean_prob"]
    close(prob[..., 1] if last is nn.Sigmoid else prob, fit.particles(X).mean(0))


def test_a_final_squeeze_predicts_one_row():
    fit = Fit(Particles(lambda: Net(lambda m, x: m.a(x).squeeze(), a=nn.Linear(4, 1)), 3))
    close(fit.posterior_pred(X[:1])["mean"], fit.posterior_pred(X)["mean"][:1])


def test_a_loader_that_pads_keeps_its_own_batches():
    def pad(items):
        x = nn.utils.rnn.pad_sequence(items, batch_first=True)
        return x, x.sum(2)

    loader = DataLoader([torch.randn(length, 2) for length in range(2, 14)], 3, collate_fn=pad)
    assert train(loader, nn.MSELoss(), 1, 2, small_net).noise_std.shape == (2, 1)
    fit = Fit(Particles(lambda: Net(lambda m, x: m.a(x).mean(1), a=nn.Linear(2, 1)), 2))
    expected = torch.cat([fit.particles(x).mean(0) for x, _ in loader])
    close(fit.posterior_pred(loader)["mean"], expected)


def dropping(rate):
    return lambda: Net(lambda m, x: m.a(F.dropout(x, rate, m.training)), a=nn.Linear(2, 1))


def shifted():
    model = small_net()
    nn.init.ones_(model[0].bias)
    return model


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("schedule", partial(MultiStepLR, milestones=[1]), partial(MultiStepLR, milestones=[2])),
        (
            "schedule",
            partial(LambdaLR, lr_lambda=lambda e: 0.9**e),
            partial(LambdaLR, lr_lambda=lambda e: 0.1**e),
        ),
        ("nn", small_net, shifted),
        ("nn", dropping(0.1), dropping(0.5)),
        ("loss_fn", nn.HuberLoss(delta=20), nn.HuberLoss(delta=30)),
    ],
)
def test_a_checkpoint_notices_a_quiet_change(name, first, second, tmp_path):
    for _ in range(2):
        train(**arguments(**{name: first}), checkpoint=tmp_path / "c")
    with pytest.raises(ValueError, match="another run"):
        train(**arguments(**{name: second}), checkpoint=tmp_path / "c")


def test_a_shorter_run_does_not_replace_a_finished_one(tmp_path):
    train(**arguments(schedule="cosine"), checkpoint=tmp_path / "c")
    with pytest.raises(ValueError, match="too far along"):
        train(**arguments(schedule="cosine", epochs=1), checkpoint=tmp_path / "c")


def test_a_density_that_differs_only_near_its_mode_is_noticed(tmp_path):
    def run(std):
        scales = torch.tensor([0.01, std])
        return sample_svgd(
            lambda x: -(x / scales).square().sum(1), x0, 300, checkpoint=tmp_path / "c"
        )

    x0 = torch.randn(10, 2) + 3
    run(1.0)
    with pytest.raises(ValueError, match="other gradients"):
        run(5.0)


def test_persistent_workers_resume_to_the_same_fit(tmp_path):
    data = Augmented(*linear_data())
    loader = DataLoader(data, 20, shuffle=True, num_workers=1, persistent_workers=True)
    run = partial(
        train, loader, nn.MSELoss(), num_particles=2, nn=small_net, seed=0, schedule="constant"
    )
    run(1, checkpoint=tmp_path / "c")
    assert_same(run(2, checkpoint=tmp_path / "c"), run(2))
