"""Prediction, its metrics and a fit's file, against loops over modules and closed forms."""

import math

import pytest
import torch
from scipy import integrate, stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fastbdl import Fit, GaussianLikelihood, HierarchicalPrior, Particles
from fastbdl.svgd import CategoricalMixture, GaussianMixture, prediction
from tests.models.zoo import TwoInputs, mlp
from tests.svgd.problems import linear_data, noisy_net, train


def loop(particles, *inputs):
    modules = (particles.module(i).eval() for i in range(len(particles)))
    return torch.stack([module(*inputs) for module in modules], 1).detach()


@pytest.mark.parametrize("middle", [nn.ReLU, nn.Dropout, lambda: nn.BatchNorm1d(6)])
def test_every_mode_over_several_blocks_of_rows(middle, monkeypatch):
    monkeypatch.setattr(prediction, "_BLOCK_VALUES", 200)
    fit, x = Fit(Particles(lambda: mlp(middle()), 5)), torch.randn(30, 4)
    pred = loop(fit.particles, x)
    regression = {
        "mean": pred.mean(1),
        "median": pred.sort(1).values[:, 2],
        "min": pred.amin(1),
        "max": pred.amax(1),
        "std": pred.std(1, correction=1),
        "pred": pred,
    }
    prob = pred.softmax(2)
    votes = nn.functional.one_hot(pred.argmax(2), 3).sum(1).argmax(1)
    classes = {
        "logits": pred,
        "prob": prob,
        "mean_prob": prob.mean(1),
        "std": prob.std(1),
        "mode": votes,
    }
    torch.testing.assert_close(fit.posterior_pred(x, True, list(regression)), regression)
    torch.testing.assert_close(fit.posterior_pred(x, False, list(classes)), classes)
    assert fit.particles.module(0).training


def test_every_form_of_data_predicts_each_row_in_order():
    fit, x, y = Fit(Particles(mlp, 3)), torch.randn(11, 4), torch.zeros(11)
    loader = DataLoader(TensorDataset(x, y), 4, shuffle=True, drop_last=True)
    for data in (x.double().numpy(), (x, y), TensorDataset(x), DataLoader(x, 3), loader):
        torch.testing.assert_close(
            fit.posterior_pred(data), {"mean": loop(fit.particles, x).mean(1)}
        )


def test_a_model_with_two_inputs_trains_and_predicts():
    x, z, y = torch.randn(9, 4), torch.randn(9, 2), torch.randn(9, 3)
    fit = train(TensorDataset(x, z, y), nn.MSELoss(), 2, 4, TwoInputs)
    for data in ((x, z), ((x, z), y), {"z": z, "x": x}, TensorDataset(x, z, y)):
        actual = fit.posterior_pred(data, mode="pred")["pred"]
        torch.testing.assert_close(actual, loop(fit.particles, x, z))


@pytest.mark.parametrize(
    ("loss_fn", "last"), [(nn.BCEWithLogitsLoss(), nn.Identity), (nn.BCELoss(), nn.Sigmoid)]
)
def test_one_output_is_a_binary_classifier(loss_fn, last):
    x = torch.randn(200, 1)
    fit = train(
        (x, x[:, 0] > 0),
        loss_fn,
        50,
        4,
        lambda: nn.Sequential(nn.Linear(1, 1), last()),
        lr=0.3,
        seed=0,
    )
    weight, bias = fit.particles.flat.detach().T
    positive = (x * weight + bias).sigmoid().mean(1)
    torch.testing.assert_close(fit.posterior_pred(x, f_reg=False)["mean_prob"][:, 1], positive)
    assert fit.evaluate((x, x.sign()))["accuracy"] > 0.95


@pytest.mark.parametrize("loss_fn", [nn.MSELoss(), GaussianLikelihood()])
def test_intervals_include_the_noise(loss_fn):
    x, y = linear_data(rows=4000, noise=0.3)
    metrics = train((x[:2000], y[:2000]), loss_fn, 40, 8, nn.Linear, 2, 1, lr=0.1, seed=0).evaluate(
        (x[2000:], y[2000:])
    )
    ideal = {"rmse": 0.3, "log_likelihood": -stats.norm(0, 0.3).entropy(), "coverage_95": 0.95}
    assert metrics == pytest.approx(ideal | {"calibration_error": 0}, abs=0.03)


def test_a_gaussian_mixture_against_scipy():
    centres, scales = [-1.0, 0.5, 3.0], [0.5, 1.0, 0.3]
    mixture = GaussianMixture(*(torch.tensor(v, dtype=torch.float64) for v in ([centres], scales)))
    parts = stats.norm(centres, scales)

    def expectation(f):
        return integrate.quad(lambda y: parts.pdf(y).mean() * f(y), -9, 9, points=centres)[0]

    entropy = expectation(lambda y: -math.log(parts.pdf(y).mean()))
    variance = expectation(lambda y: (y - sum(centres) / 3) ** 2)
    ends = [parts.cdf(end.item()).mean() for end in mixture.interval(0.8)]
    assert ends == pytest.approx([0.1, 0.9], abs=1e-9)
    assert mixture.log_likelihood(torch.tensor([2.0])).item() == pytest.approx(
        math.log(parts.pdf(2).mean())
    )
    assert mixture.std.item() == pytest.approx(variance**0.5)
    assert mixture.entropy().item() == pytest.approx(entropy, abs=0.01)


def test_the_calibration_of_a_regression_that_is_too_sure():
    y = torch.special.ndtri((torch.arange(5000) + 0.5) / 5000)
    mixture = GaussianMixture(torch.zeros(5000, 2, 1), torch.full((2, 1), 0.5))
    gaps = [abs(stats.norm.cdf(stats.norm.ppf(q / 100) / 2) - q / 100) for q in range(1, 100)]
    assert mixture.calibration_error(y) == pytest.approx(sum(gaps) / 99, abs=1e-3)


def test_classification_metrics_by_hand():
    first = torch.tensor([[0.8, 1.0]] * 4 + [[0.2, 0.6]] * 2, dtype=torch.float64)
    mixture = CategoricalMixture(torch.stack([first, 1 - first], 2).log())
    assert mixture.metrics(torch.tensor([0, 0, 0, 1, 1, 1])) == pytest.approx(
        {
            "accuracy": 5 / 6,
            "log_likelihood": math.log(0.9**3 * 0.1 * 0.6**2) / 6,
            "calibration_error": (4 * 0.15 + 2 * 0.4) / 6,
            "entropy": (4 * stats.entropy([0.9, 0.1]) + 2 * stats.entropy([0.4, 0.6])) / 6,
        }
    )
    with pytest.raises(ValueError, match="labels"):
        mixture.metrics(torch.arange(6))


def test_a_fit_saves_and_loads(tmp_path):
    data, path = linear_data(), tmp_path / "fit.pt"
    fit = train(data, GaussianLikelihood(), 3, 4, noisy_net, prior=HierarchicalPrior())
    fit.save(path)
    assert torch.load(path, weights_only=True)["version"] == 1
    loaded = Fit.load(path, noisy_net)
    assert (loaded.evaluate(data), loaded.history) == (fit.evaluate(data), fit.history)
    assert torch.equal(loaded.weight_precision, fit.weight_precision)
    with pytest.raises(ValueError, match="saved tensors"):
        Fit.load(path, nn.Linear, 2, 1)


def test_refuses_what_it_cannot_answer():
    fit, x = Fit(Particles(mlp, 1)), torch.randn(3, 4)
    for call, message in (
        (lambda: fit.posterior_pred(x, mode=["prob"]), "mode must be among"),
        (lambda: fit.posterior_pred(x, mode=["std"]), "two particles"),
        (lambda: fit.predictive(x), "no noise level"),
        (lambda: fit.evaluate(x, noise_std=1.0), "inputs alone"),
        (lambda: fit.predictive(x, noise_std=1.0).interval(95), "level"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            call()
