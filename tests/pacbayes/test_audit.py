"""Ordinary code that would make a certificate false is refused, and harmless code is not."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fastbdl import GaussianPosterior
from fastbdl.pacbayes import Prior
from tests.models.test_posterior import Function
from tests.pacbayes.problems import certify, halfspace, learn, mlp, normalised, optimize


@pytest.mark.parametrize("kind", ["buffer", "array"])
def test_a_fixed_matrix_needs_a_declaration(kind):
    fitted = torch.randn(5, 5)

    def make():
        model = Function(lambda m, x: m.head(x @ torch.as_tensor(m.basis)), head=mlp())
        if kind == "buffer":
            model.register_buffer("basis", fitted)
        else:
            model.basis = fitted.numpy()
        return model

    with pytest.raises(ValueError, match="the same basis"):
        learn(make, halfspace())
    assert "declared" in learn(make, halfspace(), independent_of_data=True).origin


def test_a_forget_gate_bias_is_no_sign_of_training():
    def make():
        model = nn.LSTM(4, 64)
        model.bias_ih_l0.data[64:128] = 1
        return model

    assert Prior.at_init(make, 0).module().bias_ih_l0[64] == 1


def test_posteriors_come_in_the_mode_that_is_certified(tmp_path):
    prior = Prior.at_init(normalised, 0)
    optimize(prior, halfspace(), epochs=2).save(tmp_path / "q.pt")
    for q in (prior.as_posterior(), GaussianPosterior.load(tmp_path / "q.pt", normalised)):
        assert not any(part.training for part in q.sample(1).module(0).modules())


@pytest.mark.parametrize("pool", ["mean", "sum"])
def test_padding_must_not_reach_the_output(pool):
    def collate(items):
        rows, labels = zip(*items, strict=True)
        return nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.tensor(labels)

    data = DataLoader(
        [(torch.randn(2 + i // 20, 5), i % 2) for i in range(60)], 8, collate_fn=collate
    )
    prior = Prior.at_init(lambda: Function(lambda m, x: m.head(getattr(x, pool)(1)), head=mlp()), 0)
    if pool == "sum":
        assert certify(prior.as_posterior(), prior, data).n == 60
    else:
        with pytest.raises(ValueError, match="collated with"):
            certify(prior.as_posterior(), prior, data)


def test_a_random_transform_is_refused():
    class Noisy(TensorDataset):
        def __getitem__(self, i):
            x, y = super().__getitem__(i)
            return x + torch.randn(5), y

    prior = Prior.at_init(mlp, 0)
    with pytest.raises(ValueError, match="random transform"):
        certify(prior.as_posterior(), prior, Noisy(*halfspace()))


def test_a_probability_is_never_read_by_its_sign():
    layer, (x, y) = nn.Linear(5, 1), halfspace()
    clamped = Function(lambda m, x: m.head(x).sigmoid().clamp(1e-6, 1 - 1e-6), head=layer)
    wrong = ((layer(x)[:, 0] > 0) != y).sum()
    assert GaussianPosterior(clamped, 1e-8).count_errors((x, y), 1) == wrong
    squashed = Function(lambda m, x: (m.head(x).tanh() + 1) / 2, head=layer)
    with pytest.raises(ValueError, match="must give a logit"):
        GaussianPosterior(squashed, 0.1).count_errors((x, y), 1)


def test_classes_of_one_name_with_other_code_are_told_apart():
    def build(sign):
        forward = {"forward": lambda self, x: sign * nn.Linear.forward(self, x)}
        return type("Net", (nn.Linear,), forward)(5, 2)

    prior = Prior.at_init(lambda: build(1), 0)
    with pytest.raises(ValueError, match="other code"):
        certify(GaussianPosterior(build(-1), 0.1), prior, halfspace())


def test_a_checkpoint_knows_its_activations(tmp_path):
    def run(activation):
        prior = Prior.at_init(lambda: nn.Sequential(nn.Linear(5, 2), activation()), 0)
        optimize(prior, halfspace(), epochs=2, checkpoint=tmp_path / "run.pt")

    run(nn.Tanh)
    with pytest.raises(ValueError, match="another run"):
        run(nn.SiLU)


@pytest.mark.parametrize("kind", [np.array, np.ndarray.tolist])
def test_random_attributes_survive_a_file(tmp_path, kind):
    def make():
        model = Function(lambda m, x: m.model(x[:, m.order]), model=nn.Linear(5, 2))
        model.order, model.spare = kind(np.random.permutation(5)), nn.Parameter(torch.ones(1))
        return model

    prior, x = Prior.at_init(make, 5), halfspace()[0]
    prior.save(tmp_path / "prior.pt")
    assert torch.equal(Prior.load(tmp_path / "prior.pt", make).module()(x), prior.module()(x))
    assert list(prior.layer_sizes().values()) == [1, 12]


def test_one_repeated_row_does_not_make_seen_data_fresh():
    x, y = halfspace(600)
    x[:40], y[:40] = x[0].clone(), y[0].clone()
    prior = learn(mlp, (x, y))
    with pytest.raises(ValueError, match="declared fresh"):
        certify(prior.as_posterior(), prior, (x, y), fresh=True)
