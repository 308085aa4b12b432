"""Models that a fast route could misread, each with its input and the routes it may take."""

import random
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    """Layers by keyword, and `forward` as a function of the module and its inputs."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in (parts or {"a": nn.Linear(4, 6), "b": nn.Linear(6, 3)}).items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def mlp(activation=None):
    return nn.Sequential(nn.Linear(4, 6), activation or nn.ReLU(), nn.Linear(6, 3))


def changed(change):
    def make():
        model = mlp()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            change(model)
        return model

    return make


def patch_forward(model):
    original = model[0].forward
    model[0].forward = lambda x: 2 * original(x)


def hook_using_a_sibling(model):
    model[0].register_forward_hook(lambda _, __, out: out + model[2].weight.sum())


def capture_weight(model):
    weight = model[0].weight
    model[0].forward = lambda x: F.linear(x, weight.tanh())


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


def registered_twice():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.Tanh(), layer)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Bilinear(4, 2, 3)

    def forward(self, x, z):
        return self.layer(x, z)


def counts_calls(m, x):
    m.calls += 1
    return m.a(x) * m.calls


def reassigns_buffer(m, x):
    m.level = 0.5 * m.level + m.a(x).detach().mean()
    return m.a(x) - m.level


def no_grad_layer(m, x):
    with torch.no_grad():
        h = m.a(x)
    return m.b(h)


def edits_a_view(m, x):
    h = m.a(x)
    h[:, 0] = 0
    return m.b(h)


def rows(*shape):
    return lambda: torch.randn(*shape)


def tokens():
    return torch.tensor([[1, 2, 0], [3, 0, 0], [4, 4, 1]])


FUSED, UNFUSED, LOOP = {"fused"}, {"vmap", "loop"}, {"loop"}
X, SEQUENCES = rows(5, 4), rows(5, 3, 4)

# name: (factory, input, routes)
MODELS = {
    "bare linear": (lambda: nn.Linear(4, 3), X, FUSED),
    "no bias": (lambda: nn.Linear(4, 3, bias=False), X, FUSED),
    "relu built in forward": (lambda: Net(lambda m, x: m.b(nn.ReLU()(m.a(x)))), X, FUSED),
    "view": (lambda: Net(lambda m, x: m.b(m.a(x.view(-1, 4)).tanh())), rows(5, 2, 2), FUSED),
    "flatten": (lambda: nn.Sequential(nn.Flatten(), mlp()), rows(5, 1, 2, 2), FUSED),
    "squeeze": (lambda: Net(lambda m, x: m.a(x).squeeze(-1), a=nn.Linear(4, 1)), X, FUSED),
    "log_softmax": (lambda: nn.Sequential(mlp(), nn.LogSoftmax(1)), X, FUSED),
    "final sigmoid": (lambda: nn.Sequential(mlp(), nn.Sigmoid()), X, FUSED),
    "in-place relu": (lambda: mlp(nn.ReLU(inplace=True)), X, FUSED),
    "gelu": (lambda: mlp(nn.GELU()), X, FUSED),
    "gelu tanh": (lambda: mlp(nn.GELU("tanh")), X, FUSED),
    "silu": (lambda: mlp(nn.SiLU()), X, FUSED),
    "leaky relu": (lambda: mlp(nn.LeakyReLU()), X, FUSED),
    "negative slope": (lambda: mlp(nn.LeakyReLU(-0.3)), X, FUSED),
    "sequence": (mlp, SEQUENCES, FUSED),
    "matmul": (lambda: Net(lambda m, x: x @ m.a.weight.T + m.a.bias), X, FUSED),
    "unused layer": (lambda: Net(lambda m, x: m.a(x)), X, FUSED),
    "tied": (tied, X, FUSED),
    "registered twice": (registered_twice, X, FUSED),
    "dropout in eval": (lambda: mlp(nn.Dropout()).eval(), X, FUSED),
    "if training": (
        lambda: Net(lambda m, x: m.b(m.a(x).relu() if m.training else m.a(x).tanh())),
        X,
        FUSED,
    ),
    "log_softmax over rows": (lambda: nn.Sequential(mlp(), nn.LogSoftmax(0)), X, UNFUSED),
    "discarded activation": (
        lambda: Net(lambda m, x: m.b([h := m.a(x), h.relu()][0])),
        X,
        UNFUSED,
    ),
    "residual": (lambda: Net(lambda m, x: x + m.a(x), a=nn.Linear(4, 4)), X, UNFUSED),
    "rows regrouped": (
        lambda: nn.Sequential(nn.Linear(4, 2), nn.Flatten(), nn.Linear(6, 3)),
        SEQUENCES,
        UNFUSED,
    ),
    "edited view": (lambda: Net(edits_a_view), X, UNFUSED),
    "detached": (lambda: Net(lambda m, x: m.b(m.a(x).detach())), X, UNFUSED),
    "no_grad layer": (lambda: Net(no_grad_layer), X, UNFUSED),
    "gradient reversal": (lambda: Net(lambda m, x: m.b(Reverse.apply(m.a(x)))), X, LOOP),
    "hook": (changed(hook_using_a_sibling), X, UNFUSED),
    "pre-hook": (changed(lambda m: m.register_forward_pre_hook(lambda _, a: -a[0])), X, UNFUSED),
    "backward hook": (
        changed(lambda m: m[2].register_full_backward_hook(lambda _, g, __: (2 * g[0],))),
        X,
        LOOP,
    ),
    "weight hook": (changed(lambda m: m[0].weight.register_hook(lambda g: 3 * g)), X, LOOP),
    "patched forward": (changed(patch_forward), X, UNFUSED),
    "weight in a closure": (changed(capture_weight), X, LOOP),
    "activation checkpointing": (
        lambda: Net(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False)),
        X,
        LOOP,
    ),
    "linear subclass": (lambda: Doubled(4, 3), X, UNFUSED),
    "frozen": (changed(lambda m: m[0].requires_grad_(False)), X, UNFUSED),
    "batch norm": (lambda: mlp(nn.BatchNorm1d(6)), X, UNFUSED),
    "cumulative batch norm": (lambda: mlp(nn.BatchNorm1d(6, momentum=None)), X, LOOP),
    "layer norm": (lambda: mlp(nn.LayerNorm(6)), X, {"vmap"}),
    "prelu": (lambda: mlp(nn.PReLU()), X, UNFUSED),
    "lstm": (lambda: nn.LSTM(4, 3, batch_first=True), SEQUENCES, LOOP),
    "gru": (lambda: nn.GRU(4, 3, 2, bidirectional=True), SEQUENCES, UNFUSED),
    "attention": (
        lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True),
        SEQUENCES,
        UNFUSED,
    ),
    "embedding": (lambda: nn.Sequential(nn.Embedding(5, 4), mlp()), tokens, UNFUSED),
    "padding_idx": (lambda: nn.Sequential(nn.Embedding(5, 4, padding_idx=0), mlp()), tokens, LOOP),
    "max_norm": (lambda: nn.Sequential(nn.Embedding(5, 4, max_norm=1.0), mlp()), tokens, LOOP),
    "sparse embedding": (lambda: nn.Embedding(5, 4, sparse=True), tokens, LOOP),
    "weight norm": (changed(lambda m: nn.utils.parametrizations.weight_norm(m[0])), X, UNFUSED),
    "old weight norm": (changed(lambda m: nn.utils.weight_norm(m[0])), X, LOOP),
    "spectral norm": (changed(lambda m: nn.utils.parametrizations.spectral_norm(m[0])), X, UNFUSED),
    "branch": (lambda: Net(lambda m, x: m.a(x) if m.a(x).sum() > 0 else -m.a(x)), X, LOOP),
    "branch by tolist": (
        lambda: Net(lambda m, x: m.a(x) if m.a.bias.tolist()[0] > 0 else m.a(x).relu()),
        X,
        LOOP,
    ),
    "two inputs": (TwoInputs, lambda: (torch.randn(5, 4), torch.randn(5, 2)), UNFUSED),
    "dict output": (lambda: Net(lambda m, x: {"h": m.a(x), "y": (m.b(m.a(x)), None)}), X, UNFUSED),
    "leading in-place relu": (lambda: nn.Sequential(nn.ReLU(inplace=True), mlp()), X, UNFUSED),
    "scales its input": (lambda: Net(lambda m, x: m.a(x.mul_(2))), X, UNFUSED),
    "tall convolution": (lambda: nn.Conv2d(1, 2, (32, 1)), rows(2, 1, 32, 3), UNFUSED),
    "random features": (
        lambda: Net(lambda m, x: m.a(x @ m.mix), a=nn.Linear(4, 3), mix=torch.randn(4, 4)),
        X,
        LOOP,
    ),
    "random slope": (lambda: mlp(nn.LeakyReLU(random.random())), X, LOOP),
    "counts calls": (lambda: Net(counts_calls, a=nn.Linear(4, 3), calls=0), X, LOOP),
    "reassigns a buffer": (
        lambda: Net(reassigns_buffer, a=nn.Linear(4, 3), level=nn.Buffer(torch.zeros(()))),
        X,
        UNFUSED,
    ),
}
