"""GaussianPosterior against plain loops over ordinary modules, and against closed forms."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data as torch_data

from fastbdl import GaussianPosterior, ops
from fastbdl.models import classifier, posterior


def mlp():
    return nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 3))


class Function(nn.Module):
    """forward(x) = function(self, x), with the given submodules."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def cnn():
    layers = nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Flatten(), nn.Dropout()
    return nn.Sequential(nn.Unflatten(1, (2, 4)), *layers, nn.Linear(6, 3))


def lstm():
    return Function(
        lambda m, x: m.out(m.lstm(x.view(-1, 4, 2))[0][:, -1]),
        lstm=nn.LSTM(2, 4, batch_first=True),
        out=nn.Linear(4, 3),
    )


def tied():
    shared = nn.Linear(8, 8)
    return nn.Sequential(shared, nn.Tanh(), shared, nn.Tanh(), nn.Linear(8, 3))


def frozen_body():
    body = nn.Sequential(nn.Linear(8, 5), nn.BatchNorm1d(5), nn.Tanh()).requires_grad_(False)
    return Function(lambda m, x: m.head(m.body(x)), body=body, head=nn.Linear(5, 3))


def skip_round_the_head():
    return Function(lambda m, x: m.head(x.sin()) + x[:, :3], head=nn.Linear(8, 3))


MODELS = {
    "mlp": (mlp, "fused"),
    "tied": (tied, "fused"),
    "frozen body": (frozen_body, "fused"),
    "skip round the head": (skip_round_the_head, None),
    "cnn": (cnn, None),
    "lstm": (lstm, "loop"),
    "softmax": (lambda: nn.Sequential(mlp(), nn.Softmax(1)), None),
    "in place": (lambda: nn.Sequential(nn.ReLU(inplace=True), mlp()), "fused"),
}


@pytest.fixture
def data():
    return torch.randn(60, 8), torch.randint(3, (60,))


def with_weights(model, flat):
    model = copy.deepcopy(model).eval()
    nn.utils.vector_to_parameters(flat, [p for p in model.parameters() if p.requires_grad])
    return model


@pytest.mark.parametrize("name", MODELS)
def test_count_errors_scores_the_sampled_networks(name, data):
    (make, route), (x, y) = MODELS[name], data
    model, given = make(), x.clone()
    q = GaussianPosterior(model, 0.3)
    flat = ops.sample_gaussian(q.mean, q.std, 7, seed=4, first_draw=2).detach()
    assert torch.equal(q.sample(7, 4, first_draw=2).flat, flat)
    expected = [int((with_weights(model, w)(x.clone()).argmax(1) != y).sum()) for w in flat]
    assert q.count_errors(data, 7, 4, first_draw=2).tolist() == expected
    assert route is None or q.route == route
    assert torch.equal(x, given)
    assert q.training


@pytest.mark.parametrize("name", MODELS)
def test_estimate_error_agrees_with_whole_networks(name):
    model, x = MODELS[name][0]().eval(), torch.randn(20, 8)
    y, q = model(x.clone()).argmax(1), GaussianPosterior(model, 0.2)
    errors, estimate = q.count_errors((x, y), 400, 0) / 20, q.estimate_error((x, y), 100, 0)
    assert estimate.samples == 2000
    assert abs(estimate.mean - errors.mean()) < 4 * (errors.var() / 400 + 0.25 / 2000).sqrt()
    assert q.estimate_error((x, y), 2, 0) == q.estimate_error((x, y), 2, 0)


@pytest.mark.parametrize("clip", [torch.relu, torch.relu_])
def test_a_step_after_the_head_counts_even_if_it_is_idle_at_the_mean(clip):
    model = Function(lambda m, x: clip(m.head(x.cos())), head=nn.Linear(8, 2))
    nn.init.constant_(model.head.bias, 10.0)
    # Both logits are clipped to a tie a quarter of the time.
    estimate = GaussianPosterior(model, 1e3).estimate_error(
        (torch.randn(50, 8), torch.ones(50)), 80
    )
    assert estimate.mean == pytest.approx(0.625, abs=0.04)


def test_a_reused_weight_is_one_draw():
    # The logit w w x has the sign of x. Drawing each use of w afresh would be wrong half the time.
    shared = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(shared.weight)
    twice = nn.Sequential(shared, shared)
    over_a_sequence = Function(lambda m, x: m.w(x.expand(-1, 2)[..., None]).prod(1), w=shared)
    for model in (twice, over_a_sequence):
        q = GaussianPosterior(model, 1.0)
        assert q.estimate_error((torch.ones(50, 1), torch.ones(50)), 4).mean == 0


@pytest.mark.parametrize("make", [nn.Identity, lambda: Function(lambda _, z: z * 1.0)])
@pytest.mark.parametrize(("block_rows", "samples"), [(1, 60), (8, 7), (99, 2)])
def test_samples_never_overstate_the_independent_draws(make, block_rows, samples):
    # Equal rows make the errors of one network all or nothing: the worst case for the variance.
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    q, data = (
        GaussianPosterior(nn.Sequential(layer, make()), 1.0),
        (torch.ones(30, 1), torch.ones(30)),
    )
    estimates = [q.estimate_error(data, 2, seed, block_rows=block_rows) for seed in range(40)]
    assert estimates[0].samples == samples
    variance = np.mean([(estimate.mean - 0.5) ** 2 for estimate in estimates])
    assert 0.4 < variance / (0.25 / samples) < 1.8


def test_noise_is_really_applied():
    layer, x = nn.Linear(1, 1, bias=False), torch.randn(500, 1)
    nn.init.constant_(layer.weight, 0.1)
    data = x, x[:, 0] > 0
    assert GaussianPosterior(layer, 1e-3).count_errors(data, 50).sum() == 0
    q = GaussianPosterior(layer, 6.0)
    assert q.count_errors(data, 2000).sum() / 1e6 == pytest.approx(0.5, abs=0.05)
    assert q.estimate_error(data, 10).mean == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("make", [mlp, cnn])
@pytest.mark.parametrize("held", [2**22, 160], ids=["at once", "in pieces"])
def test_forward_and_its_gradients(monkeypatch, make, held, data):
    monkeypatch.setattr(posterior, "_DRAWN_VALUES", held)
    q, x = GaussianPosterior(make(), 0.2).eval(), data[0]
    particles, output = q.sample(5, seed=1), q(x, draws=5, seed=1)
    torch.testing.assert_close(output, particles(x))
    output.square().mean().backward()
    particles(x).square().mean().backward()
    grad, noise = particles.flat.grad, (particles.flat - q.mean).detach()
    torch.testing.assert_close((q.mean.grad, q.log_std.grad), (grad.sum(0), (grad * noise).sum(0)))


@pytest.mark.parametrize("make", [mlp, cnn])
def test_reading_rows_in_pieces_changes_nothing(monkeypatch, make, data):
    q = GaussianPosterior(make(), 0.3)
    whole = q.count_errors(data, 4, 0).tolist(), q.estimate_error(data, 3, 0)
    monkeypatch.setattr(classifier, "_BATCH_VALUES", 8 * 25)
    assert (q.count_errors(data, 4, 0).tolist(), q.estimate_error(data, 3, 0)) == whole


def loader(x, y, **options):
    return torch_data.DataLoader(torch_data.TensorDataset(x, y), batch_size=7, **options)


FORMS = {
    "column labels": lambda x, y: (x, y[:, None]),
    "uint8": lambda x, y: (x, y.byte()),
    "int32": lambda x, y: (x, y.int()),
    "whole floats": lambda x, y: (x.double(), y.float()),
    "numpy": lambda x, y: (x.double().numpy(), y.numpy()),
    "strided": lambda x, y: (x.T.contiguous().T, y.repeat_interleave(2)[::2]),
    "items": lambda x, y: torch_data.DataLoader(list(zip(x, y.tolist(), strict=True))),
    "loader": lambda x, y: loader(x, y, shuffle=True, drop_last=True),
    "subset": lambda x, y: torch_data.Subset(
        loader(x.repeat(2, 1), y.repeat(2)).dataset, range(60)
    ),
    "sampler": lambda x, y: loader(
        x.repeat(2, 1), y.repeat(2), sampler=torch_data.SubsetRandomSampler(range(60))
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_data_as_users_hold_it(form, data):
    q, held = GaussianPosterior(mlp(), 0.3), FORMS[form](*data)
    assert torch.equal(q.count_errors(held, 5, 0), q.count_errors(data, 5, 0))
    assert q.estimate_error(held, 2, 0) == q.estimate_error(data, 2, 0)


@pytest.mark.parametrize(
    "last",
    [
        nn.Identity(),
        nn.Flatten(0),
        nn.Sigmoid(),
        Function(lambda _, z: (2 * z).sigmoid().squeeze()),
        Function(lambda _, z: {"logits": z, "other": -z}),
    ],
)
def test_one_output_is_read_by_its_side_of_the_middle(last):
    layer, x, y = nn.Linear(8, 1), torch.randn(60, 8), torch.rand(60) < 0.5
    q = GaussianPosterior(nn.Sequential(layer, last), 1e-8)
    wrong = int(((layer(x)[:, 0] > 0) != y).sum())
    for labels in (y, y.long(), 2.0 * y - 1):
        assert q.count_errors((x, labels), 1) == wrong
        assert q.estimate_error((x, labels)).mean == wrong / 60


def test_seeds(data):
    with_dropout = GaussianPosterior(cnn(), 0.5)
    q, state = GaussianPosterior(mlp(), 0.5), torch.get_rng_state()
    first = q.count_errors(data, 20, seed=1)
    assert not torch.equal(first, q.count_errors(data, 20, seed=1 + 2**32))
    assert torch.equal(with_dropout(data[0], 2, seed=1), with_dropout(data[0], 2, seed=1))
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(q.count_errors(data, 20), q.count_errors(data, 20))


def test_other_precisions(data):
    model = mlp().half()
    expected = GaussianPosterior(copy.deepcopy(model).float(), 0.3).count_errors(data, 5, 0)
    for each in (model, copy.deepcopy(model).double()):
        q = GaussianPosterior(each, 0.3)
        with torch.autocast("cpu"), torch.inference_mode():
            assert torch.equal(q.count_errors(data, 5, 0), expected)


def remembering(m, x):
    m.last = m.head(x) + getattr(m, "last", torch.zeros(1)).detach().mean()
    return m.last


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Sequential(mlp(), nn.BatchNorm1d(3, track_running_stats=False)), "that row alone"),
        (nn.Sequential(mlp(), nn.LogSoftmax(0)), "that row alone"),
        (Function(lambda m, x: m.head(x - x.mean(0)), head=mlp()), "that row alone"),
        (Function(lambda m, x: m.head(m.rnn(x)[0]), rnn=nn.GRU(8, 8), head=mlp()), "row alone"),
        (Function(remembering, head=mlp()), "that row alone"),
        (Function(lambda m, x: (m.head(x), x), head=mlp()), "one tensor of logits"),
        (Function(lambda m, x: m.head(x.view(-1, 2, 4)), head=nn.Linear(4, 3)), "shape"),
        (Function(lambda m, x: m.head(x.view(-1, 4)), head=nn.Linear(4, 3)), "shape"),
        (nn.Linear(7, 3), r"must be an input of the model"),
        (nn.Linear(8, 2), "labels must be in 0..1"),
    ],
)
def test_what_is_no_classifier_of_these_rows_raises(model, message, data):
    with pytest.raises((TypeError, ValueError), match=message):
        GaussianPosterior(model, 0.1).estimate_error(data)


def test_a_model_may_draw_its_own_noise(data):
    q = GaussianPosterior(Function(lambda m, x: m.head(F.dropout(x)), head=mlp()), 0.1)
    assert q.estimate_error(data, 3, seed=2) == q.estimate_error(data, 3, seed=2)


@pytest.mark.parametrize("std", [0, -1.0, float("nan"), 1e-60, torch.ones(3), torch.zeros(75), "1"])
def test_bad_std(std):
    with pytest.raises((TypeError, ValueError), match="std must be"):
        GaussianPosterior(mlp(), std)


def test_counters_past_their_range_raise(data):
    q = GaussianPosterior(mlp(), 0.1)
    with pytest.raises(ValueError, match="would wrap"):
        q.count_errors(data, 2, first_draw=2**63 - 2)
    with pytest.raises(ValueError, match="would wrap"):
        q.estimate_error(data, passes=2**62)


def test_save_and_load(tmp_path, data):
    q = GaussianPosterior(frozen_body(), torch.rand(18) + 0.1)
    q.save(tmp_path / "q.pt")
    assert torch.load(tmp_path / "q.pt", weights_only=True)["version"] == 1
    loaded = GaussianPosterior.load(tmp_path / "q.pt", frozen_body)
    assert torch.equal(loaded.eval()(data[0], 3, 0), q.eval()(data[0], 3, 0))
