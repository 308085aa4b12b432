"""One network for each row gives what separate modules give, and is batched where it can be."""

import pytest
import torch
from scipy import stats
from torch import nn

from fastbdl import GaussianPosterior, ops
from fastbdl.models.classifier import classifying
from fastbdl.models.pairing import Pairs, _PlainOperations
from tests.models.test_posterior import Function, cnn


def over_a_sequence(layer, width):
    def forward(m, x):
        output = m.layer(x.view(-1, 4, 2))
        return m.out((output[0] if isinstance(output, tuple) else output).mean(1))

    return Function(forward, layer=layer, out=nn.Linear(width, 3))


def keeping(m, x):
    m.kept = m.head(x).sin()
    return m.kept


def closed():
    head = nn.Linear(8, 3)
    weight = head.weight
    return Function(lambda m, x: x @ weight.T.sin() + m.head.bias, head=head)


CASES = {
    "cnn": (cnn, "vmap"),
    "lstm": (lambda: over_a_sequence(nn.LSTM(2, 3, 2, True, True, bidirectional=True), 6), "vmap"),
    "gru": (lambda: over_a_sequence(nn.GRU(2, 3, batch_first=True), 3), "vmap"),
    "rnn": (lambda: over_a_sequence(nn.RNN(2, 3, batch_first=True), 3), "vmap"),
    "attention": (
        lambda: over_a_sequence(nn.TransformerEncoderLayer(2, 2, 4, batch_first=True), 2),
        "vmap",
    ),
    "keeps a tensor": (lambda: Function(keeping, head=nn.Linear(8, 3)), "vmap"),
    "weight in a closure": (closed, "vmap"),
    "branch": (
        lambda: Function(lambda m, x: m.head(x) * (1 if x.isfinite().all() else 0), head=cnn()),
        "loop",
    ),
}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_each_row_meets_its_own_network(name):
    model, x = CASES[name][0](), torch.randn(5, 8)
    q = GaussianPosterior(model, 0.3)
    q.eval()
    flat = q.sample(5, seed=0).flat
    with classifying(q.model, q.mean, (x, torch.zeros(5)), 0) as classifier:
        rows = classifier.inputs(x)
        run = Pairs(classifier, q.mean.detach(), q.std, rows).run
        found = run(flat, rows[:, None])
    expected = torch.cat([q.model.module(w)(row[None]) for w, row in zip(flat, x, strict=True)])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert run.__name__ == CASES[name][1]
    assert not hasattr(q.module(), "kept")


def wide(forward):
    return Function(forward, first=nn.Conv1d(1, 8, 1), a=nn.Linear(64, 32), b=nn.Linear(32, 3))


def hidden(m, x):
    return m.a(m.first(x[:, None]).flatten(1))


@pytest.mark.parametrize(
    ("forward", "layers"),
    [
        (lambda m, x: m.b(hidden(m, x).relu()), 2),
        (lambda m, x: m.b(hidden(m, x) - hidden(m, 0.9 * x)), 1),
        (lambda m, x: m.b(hidden(m, x) - m.a.bias), 1),
        (lambda m, x: m.b(torch.stack([h := hidden(m, x), 0.9 * h], 1)).diff(dim=1)[:, 0], 1),
    ],
    ids=["once", "twice", "bias used again", "over a sequence"],
)
def test_outputs_are_drawn_only_where_that_equals_drawing_weights(forward, layers):
    model, x = wide(forward), torch.randn(2, 8)
    q = GaussianPosterior(model, 0.03 + 0.1 * torch.rand(2195))
    with torch.no_grad(), classifying(q.model, q.mean, (x, torch.zeros(2)), 0) as classifier:
        rows = classifier.inputs(x)
        pairs = Pairs(classifier, q.mean.detach(), q.std, rows)
        flat = ops.sample_gaussian(pairs.mean, pairs.std, 2000, seed=0)
        found = pairs.run(flat, rows[:1].expand(2000, 1, *rows.shape[1:]))
        expected = q(x[:1], 2000, seed=1)[:, 0]
    assert len(pairs.local._moments) == layers
    for one, other in zip(found.T, expected.T, strict=True):
        assert stats.ks_2samp(one, other).pvalue > 1e-3


@pytest.mark.parametrize(
    "options", [(2,), (3, 2), (2, 1), (3, 2, 1), ((2, 1),), (2, 2, 0, 1, True)]
)
def test_pooling_is_torchs(options):
    x = torch.randn(2, 3, 7, 8)
    x[0, 0, 3, 3] = torch.nan
    with _PlainOperations():
        found = nn.MaxPool2d(*options[:4], ceil_mode=len(options) > 4)(x)
    expected = nn.functional.max_pool2d(x, *options)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
