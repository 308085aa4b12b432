import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastbdl import Particles
from fastbdl.models import routes
from tests.models.zoo import Net, mlp

close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def modules(particles):
    return [particles.module(i) for i in range(len(particles))]


def loop(models, loss_fn, x, y):
    losses = [loss_fn(model(x), y) for model in models]
    grads = [
        torch.autograd.grad(loss, list(m.parameters()))
        for loss, m in zip(losses, models, strict=True)
    ]
    return torch.stack(losses), torch.stack(
        [torch.cat([g.flatten() for g in row]) for row in grads]
    )


def normed():
    return mlp(nn.LayerNorm(6))


def test_a_seed_fixes_the_weights_and_leaves_the_generator_alone():
    state = torch.get_rng_state()
    first, again, other = (Particles(mlp, 3, seed=seed).flat for seed in (1, 1, 1 + 2**32))
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert not torch.equal(Particles(mlp, 3).flat, Particles(mlp, 3).flat)


def seeds_itself():
    torch.manual_seed(0)
    return mlp()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Particles(seeds_itself, 3), "identical"),
        (lambda: Particles(partial(lambda model: model, mlp()), 2), "identical"),
        (lambda: Particles.from_modules([mlp()] * 2), "identical"),
        (lambda: Particles(mlp(), 2), "returns a new module"),
        (lambda: Particles(lambda: None, 2), "must return an nn.Module"),
        (lambda: Particles(nn.ReLU, 2), "trainable parameter"),
        (lambda: Particles(mlp, 2)(torch.ones(3, 5)), r"x must be .* got \(3, 5\)"),
        (lambda: Particles(mlp, 0), "n must be"),
        (lambda: Particles(mlp, 2, seed=-1), "seed"),
        (lambda: Particles(lambda: nn.Sequential(mlp(), mlp().double()), 2), "one real dtype"),
        (lambda: Particles.from_modules([mlp(), normed()]), "model 1 must have"),
        (lambda: Particles.from_flat(mlp(), torch.zeros(2, 50)), r"shape \(n, 51\)"),
    ],
)
def test_refuses(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_the_route_is_named_with_its_reason_and_follows_the_mode():
    particles, x = Particles(lambda: mlp(nn.Dropout()), 8), torch.ones(5, 4)
    assert particles.route == "vmap"
    assert "vmap: its " in str(particles.route)
    particles.eval()(x)
    assert str(particles.route) == "fused: a chain of 2 Linear layers"


def test_a_global_hook_registered_later_is_obeyed():
    particles, x, y = Particles(mlp, 5), torch.randn(5, 4), torch.randn(5, 3)
    plain = particles(x)
    with nn.modules.module.register_module_forward_hook(lambda _, __, output: 2 * output):
        close(particles(x), torch.stack([model(x) for model in modules(particles)]))
        close(
            particles.loss_and_grad(nn.MSELoss(), x, y),
            loop(modules(particles), nn.MSELoss(), x, y),
        )
    close(particles(x), plain)


def test_a_hook_that_collects_activations_gets_ordinary_tensors():
    seen = []

    def make():
        model = mlp()
        model[2].register_forward_hook(lambda _, __, output: seen.append(output))
        return model

    close(Particles(make, 8)(torch.randn(5, 4)), torch.stack(seen[-8:]))


@pytest.mark.parametrize("n", [2, 40])
def test_each_particle_has_its_own_dropout_mask(n):
    particles = Particles.from_flat(nn.Sequential(nn.Dropout(), nn.PReLU()), torch.ones(n, 1))
    outputs = particles(torch.ones(1, 200))[:, 0]
    assert len(outputs.unique(dim=0)) == n
    assert outputs.unique().tolist() == [0, 2]


def test_vmap_in_uneven_chunks(monkeypatch):
    monkeypatch.setattr(routes, "vmap_chunk", lambda *_: 3)
    particles = Particles(lambda: mlp(nn.BatchNorm1d(6)), 7)
    models, x, y = modules(particles), torch.randn(5, 4), torch.randn(5, 3)
    close(particles.loss_and_grad(F.mse_loss, x, y), loop(models, F.mse_loss, x, y))
    close(particles(x), torch.stack([model(x) for model in models]))
    assert particles.route == "vmap"
    close([m.state_dict() for m in modules(particles)], [m.state_dict() for m in models])


def test_lazy_layers_get_their_weights_in_the_first_call():
    def make():
        return nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.Linear(6, 3))

    particles, x = Particles(make, 4, seed=0), torch.randn(5, 7)
    optimizer = torch.optim.SGD(particles.parameters(), lr=0.1)
    outputs = particles(x)
    close(outputs, torch.stack([model(x) for model in modules(particles)]))
    close(outputs, Particles(make, 4, seed=0)(x))
    assert optimizer.param_groups[0]["params"][0].shape == (4, 81)
    assert particles.module(0)[1].num_batches_tracked == 1
    restored = Particles.restore(make, particles.record())
    close(restored(x), outputs)
    assert restored.route == particles.route


@pytest.mark.parametrize("make", [partial(mlp, nn.Tanh()), normed], ids=["fused", "vmap"])
def test_gradients_of_every_order_in_weights_and_inputs(make):
    particles, x = Particles(make, 4).double(), torch.randn(2, 4, dtype=torch.float64)

    def call(flat, x):
        return torch.func.functional_call(particles, {"flat": flat}, (x,))

    flat = particles.flat.detach().requires_grad_()
    for inputs in ((flat, x), (flat, x.clone().requires_grad_())):
        assert torch.autograd.gradcheck(call, inputs, fast_mode=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)
    expected = torch.autograd.functional.jacobian(particles, x)
    close(torch.func.jacrev(particles)(x), expected)


@pytest.mark.parametrize("make", [mlp, normed])
def test_other_dtypes_empty_batches_and_inference_mode(make):
    particles, x, y = Particles(make, 4), torch.randn(4, 5).T, torch.randn(5, 3)
    expected = loop(modules(particles), F.mse_loss, x, y)
    with torch.inference_mode():
        close(particles.loss_and_grad(F.mse_loss, x.double().numpy(), y.numpy()), expected)
    assert particles(x[:0]).shape == (4, 0, 3)
    halves = particles.bfloat16().loss_and_grad(F.mse_loss, x, y)
    torch.testing.assert_close(halves, [t.bfloat16() for t in expected], rtol=0.05, atol=0.05)


def test_later_changes_to_the_users_modules_and_to_copies_stay_apart():
    models, x = [mlp(nn.Dropout()).eval() for _ in range(3)], torch.randn(5, 4)
    particles = Particles.from_modules(models)
    expected = particles(x)
    for other in (models[0].train(), particles.module(0), copy.deepcopy(particles)):
        nn.init.zeros_(next(other.parameters()))
    close(particles(x), expected)
    close(pickle.loads(pickle.dumps(particles))(x), expected)


def test_many_rows_are_planned_without_being_traced(monkeypatch, capsys):
    def by_size(model, x):
        print(0 if x.is_meta else len(x))
        return model.b(model.a(x).relu() if len(x) < 6000 else model.a(x).tanh())

    monkeypatch.setattr(routes, "_MOST_TRACED_VALUES", 100)
    particles, x = Particles(lambda: Net(by_size), 2), torch.randn(7000, 4)
    particles(x[:5000])
    assert (set(capsys.readouterr().out.split()), particles.route) == ({"0", "64"}, "fused")
    for rows in (x[:5000], x):
        close(particles(rows), torch.stack([model(rows) for model in modules(particles)]))


def test_threads_do_not_see_each_others_weights():
    particles = Particles(lambda: Net(lambda m, x: m.b(m.a(x)) if x.any() else x), 8)
    x = torch.randn(500, 4)
    with ThreadPoolExecutor(4) as pool:
        close([particles(x)] * 16, list(pool.map(particles, [x] * 16)))


def test_frozen_weights_that_all_particles_share_are_held_once():
    backbone = nn.Linear(4, 6).requires_grad_(False)
    particles = Particles(lambda: nn.Sequential(backbone, nn.Linear(6, 1)), 50)
    assert particles.flat.shape == (50, 7)
    assert particles.model.state["0.weight"].shape == (1, 6, 4)


@pytest.mark.slow
def test_resnet18_equals_a_loop():
    from torchvision.models import resnet18

    models = [resnet18(num_classes=10) for _ in range(3)]
    particles, x, y = Particles.from_modules(models), torch.randn(4, 3, 64, 64), torch.arange(4)
    close(particles.loss_and_grad(F.cross_entropy, x, y), loop(models, F.cross_entropy, x, y))
    close(particles.eval()(x), torch.stack([model.eval()(x) for model in models]))
