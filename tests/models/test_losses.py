"""Any loss, on targets as users hold them, equals a loop on the clean form."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastbdl import Particles
from tests.models.test_particles import close, loop, modules

LABELS = torch.tensor([0, 1, 1, 0, 1])
VALUES = torch.linspace(0, 1, 5)[:, None]
SOFT = torch.linspace(0, 3, 15).view(5, 3).softmax(1)


def network(outputs, middle, last=nn.Identity):
    return nn.Sequential(nn.Linear(4, 6), middle(), nn.Linear(6, outputs), last())


def huber_by_branch(output, target):
    error = (output - target).abs().mean()
    return error if error.item() > 1 else error**2


# name: (outputs, loss_fn, the target as given, the target as torch needs it)
CASES = {
    "flat target": (1, nn.MSELoss(), VALUES[:, 0], VALUES),
    "integer target": (1, F.mse_loss, LABELS, LABELS[:, None].float()),
    "float64 array": (1, nn.L1Loss(), VALUES[:, 0].double().numpy(), VALUES),
    "bool target": (1, nn.BCEWithLogitsLoss(), LABELS.bool(), LABELS[:, None].float()),
    "column of labels": (3, nn.CrossEntropyLoss(), LABELS[:, None], LABELS),
    "bool labels": (3, F.cross_entropy, LABELS.bool(), LABELS),
    "uint8 labels": (3, F.cross_entropy, LABELS.byte(), LABELS),
    "float labels": (3, F.cross_entropy, LABELS.float(), LABELS),
    "soft labels": (3, F.cross_entropy, SOFT, SOFT),
    "ignored labels": (3, F.cross_entropy, -100 * LABELS, -100 * LABELS),
    "an ignored class": (3, nn.CrossEntropyLoss(ignore_index=0), LABELS, LABELS),
    "class weights": (3, nn.CrossEntropyLoss(torch.tensor([1.0, 5, 2])), LABELS, LABELS),
    "smoothing": (3, nn.CrossEntropyLoss(label_smoothing=0.2), LABELS.int(), LABELS),
    "nll of raw outputs": (3, nn.NLLLoss(), LABELS, LABELS),
    "own, would broadcast": (1, lambda f, y: (f - y).square().mean(), VALUES[:, 0], VALUES),
    "own, squeezes": (1, lambda f, y: (f[:, 0] - y).square().mean(), VALUES[:, 0], VALUES[:, 0]),
    "own, squeezes a column": (1, lambda f, y: (f[:, 0] - y).square().mean(), VALUES, VALUES[:, 0]),
    "own, on int32 labels": (
        3,
        partial(F.cross_entropy, label_smoothing=0.1),
        LABELS.int(),
        LABELS,
    ),
    "own, two heads": (
        2,
        lambda f, y: F.gaussian_nll_loss(f[:, :1], y, f[:, 1:].exp()),
        VALUES,
        VALUES,
    ),
    "own, branches": (1, huber_by_branch, VALUES, VALUES),
}


@pytest.mark.parametrize("middle", [nn.Tanh, nn.Softplus], ids=["fused", "vmap"])
@pytest.mark.parametrize("name", CASES)
def test_equals_a_loop_on_the_clean_target(name, middle):
    outputs, loss_fn, given, clean = CASES[name]
    particles, x = Particles(partial(network, outputs, middle), 4), torch.randn(5, 4)
    close(particles.loss_and_grad(loss_fn, x, given), loop(modules(particles), loss_fn, x, clean))


def test_a_lambda_written_in_a_loop_uses_its_own_values():
    particles, x = Particles(partial(network, 1, nn.ReLU), 3), torch.randn(5, 4)
    plain = particles.loss_and_grad(F.l1_loss, x, VALUES)[1]
    for scale in (2.0, 3.0):
        actual = particles.loss_and_grad(lambda f, y, s=scale: s * F.l1_loss(f, y), x, VALUES)
        close(actual[1], scale * plain)


def test_nll_after_a_log_softmax():
    particles, x = (
        Particles(partial(network, 3, nn.ReLU, partial(nn.LogSoftmax, 1)), 3),
        torch.randn(5, 4),
    )
    close(
        particles.loss_and_grad(F.nll_loss, x, LABELS),
        loop(modules(particles), F.nll_loss, x, LABELS),
    )


@pytest.mark.parametrize(
    ("outputs", "loss_fn", "target", "message"),
    [
        (3, F.cross_entropy, LABELS + 2, r"labels must be in 0\.\.2"),
        (3, F.cross_entropy, LABELS - 1, r"labels must be in 0\.\.2"),
        (3, F.cross_entropy, LABELS + 0.5, "whole numbers"),
        (3, F.cross_entropy, LABELS[:4], "shape"),
        (1, F.cross_entropy, LABELS, "BCEWithLogitsLoss"),
        (1, nn.BCEWithLogitsLoss(), 2 * LABELS - 1, r"in \[0, 1\]"),
        (3, F.mse_loss, VALUES, "shape"),
        (5, F.mse_loss, VALUES[:, 0], "shape"),
        (1, nn.MSELoss(reduction="sum"), VALUES, "mean over rows"),
        (1, nn.MSELoss(reduction="none"), VALUES, "mean over rows"),
        (1, lambda f, y: (f - y).square().sum(), VALUES, "got a sum"),
        (1, lambda f, y: (f - y).square(), VALUES, "mean over rows"),
        (1, lambda f, y: (f - y).mean().detach(), VALUES, "differentiable"),
    ],
)
def test_refuses(outputs, loss_fn, target, message):
    particles = Particles(partial(network, outputs, nn.ReLU), 2)
    with pytest.raises(ValueError, match=message):
        particles.loss_and_grad(loss_fn, torch.randn(5, 4), target)
