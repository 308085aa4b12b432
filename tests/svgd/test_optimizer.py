import copy
import warnings

import pytest
import torch
from torch.optim import SGD, Adam

from fastbdl import SVGD, NonFiniteError, Particles


def test_two_particles_move_apart():
    x = torch.tensor([[0.0], [1.0]], requires_grad=True)
    x.grad = torch.zeros_like(x)
    SVGD(SGD([x], lr=1.0), lengthscale=1.0).step()
    assert x.flatten().tolist() == pytest.approx([-0.30327, 1.30327], abs=1e-5)
    assert not x.grad.any()


def test_one_kernel_spans_tensors_of_any_shape_and_group():
    a, b = torch.randn(6, 3, 2).mT.requires_grad_(), torch.randn(6, requires_grad=True)
    frozen = torch.randn(6, 4)
    x = torch.cat([a.flatten(1), b[:, None]], 1).detach().double()
    differences = x[:, None] - x
    k = (-differences.square().sum(2) / (2 * 2.0**2)).exp()
    expected = x + 0.1 * (k @ -(x**3) + (k[..., None] * differences).sum(1) / 2.0**2) / 6

    def closure():
        loss = ((a**4).sum() + (b**4).sum()) / 4
        loss.backward()
        return loss

    groups = [{"params": [a, frozen]}, {"params": [b]}]
    assert SVGD(SGD(groups, lr=0.1, fused=True), lengthscale=2.0).step(closure) > 0
    torch.testing.assert_close(torch.cat([a.flatten(1), b[:, None]], 1), expected.float())


def run(opt, steps, scheduler=None):
    (x,) = opt.param_groups[0]["params"]
    for _ in range(steps):
        opt.zero_grad()
        x.square().sum().backward()
        opt.step()
        if scheduler:
            scheduler.step()
    return x


@pytest.mark.parametrize("on_inner", [False, True])
def test_a_scheduler_takes_either_optimizer(on_inner):
    inner = Adam([torch.randn(5, 2, requires_grad=True)], lr=0.1)
    opt = SVGD(inner)
    opt.load_state_dict(opt.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run(opt, 3, torch.optim.lr_scheduler.StepLR(inner if on_inner else opt, 1, gamma=0.5))
    assert inner.param_groups[0]["lr"] == opt.param_groups[0]["lr"] == 0.0125


def test_a_state_dict_and_a_copy_continue_the_run():
    opt = SVGD(Adam([torch.randn(5, 2, requires_grad=True)], lr=0.1))
    loaded = SVGD(Adam([run(opt, 3).detach().clone().requires_grad_()]))
    loaded.load_state_dict(copy.deepcopy(opt.state_dict()))
    twin = copy.deepcopy(opt)
    expected = run(opt, 3)
    assert torch.equal(run(loaded, 3), expected)
    assert torch.equal(run(twin, 3), expected)


def test_trains_particles_in_a_loop_of_ones_own():
    particles = Particles(lambda: torch.nn.Linear(1, 1), 20, seed=0)
    opt, x = SVGD(Adam(particles.parameters(), lr=0.05)), torch.linspace(-1, 1, 200)[:, None]
    for _ in range(200):
        opt.zero_grad()
        (particles(x) - 2 * x).square().sum().backward()
        opt.step()
    assert particles.flat.mean(0).tolist() == pytest.approx([2, 0], abs=0.03)


def test_a_gradient_that_is_not_finite_moves_nothing():
    opt = SVGD(SGD([torch.randn(4, 2, requires_grad=True)], lr=0.1))
    x = run(opt, 2)
    before = x.detach().clone()
    x.grad[3, 1] = torch.inf
    with pytest.raises(NonFiniteError, match="gradient of particle 3 is not finite at step 2"):
        opt.step()
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: Adam([x], weight_decay=0.1), "weight_decay"),
        (lambda x: torch.optim.AdamW([x]), "weight_decay"),
        (lambda x: torch.optim.ASGD([x]), "lambd"),
        (lambda x: Adam([x], maximize=True), "maximize"),
        (lambda x: torch.optim.LBFGS([x]), "first-order"),
        (lambda x: [x], "torch optimizer"),
        (lambda x: Adam([x, torch.ones(3, requires_grad=True)]), "one particle a row"),
        (lambda x: Adam([torch.zeros_like(x, requires_grad=True)]), "identical"),
    ],
)
def test_refuses(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(SVGD(make(torch.randn(4, 2, requires_grad=True))), 1)
