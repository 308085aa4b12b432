"""One network for each row gives what separate modules give, and is batched where it can be."""

import pytest
import torch
from torch import nn

from fastbdl import GaussianPosterior
from fastbdl.models.classifier import classifying
from fastbdl.models.pairing import pair_runner
from tests.models.test_posterior import Function, cnn, with_weights


def over_a_sequence(layer, width):
    def forward(m, x):
        output = m.layer(x.view(-1, 4, 2))
        return m.out((output[0] if isinstance(output, tuple) else output).mean(1))

    return Function(forward, layer=layer, out=nn.Linear(width, 3))


def keeping(m, x):
    m.kept = m.head(x).sin()
    return m.kept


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
    flat = q.sample(5, seed=0).flat
    with classifying(q.model, q.mean, (x, torch.zeros(5)), 0) as classifier:
        rows = classifier.inputs(x)
        run = pair_runner(classifier, flat[:2], rows)
        found = run(flat, rows[:, None])
    expected = torch.cat(
        [with_weights(model, w)(row[None]) for w, row in zip(flat, x, strict=True)]
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert run.__name__ == CASES[name][1]
    assert not hasattr(q.module(), "kept")
