"""`sample_svgd` and the `SVGD` optimizer: whole runs of Adam under the median rule.

The target is a Gaussian whose scales differ by column. Pyro's kernel has a bandwidth for each
column, so it takes other steps, and is only checked to move towards the target.
"""

from functools import partial

import pytest
import torch

import fastbdl
from benchmarks import networks
from benchmarks import pairwise_peers as peers

LR = 0.05
CASES = [(100, 753, 20), (50, 2, 200), (1000, 10, 20), (32, 20_000, 10), (4000, 2, 3)]


def log_prob(scales, x):
    return -((x * scales) ** 2).sum(-1) / 2


def own_loop(make_optimizer, x0, scales, steps):
    x = x0.clone().requires_grad_()
    optimizer = make_optimizer([x])
    for _ in range(steps):
        optimizer.zero_grad()
        log_prob(scales, x).sum().neg().backward()
        optimizer.step()
    return x.detach()


def torch_run(direction, x0, scales, steps):
    x = x0.clone()
    adam = torch.optim.Adam([x], LR, (0.9, 0.98), maximize=True, fused=True)
    for _ in range(steps):
        leaf = x.detach().requires_grad_()
        (score,) = torch.autograd.grad(log_prob(scales, leaf).sum(), leaf)
        x.grad = direction(torch, x, score, "median")
        adam.step()
    return x


def jax_run(x0, scales, steps):
    jax, optax = map(pytest.importorskip, ["jax", "optax"])
    adam = optax.adam(LR, b2=0.98)

    def run(x0, scales):
        def step(_, state):
            score = jax.grad(lambda x: log_prob(scales, x).sum())(state[0])
            direction = peers.svgd_direction(jax.numpy, state[0], score, "median")
            update, moments = adam.update(-direction, state[1])
            return state[0] + update, moments

        return jax.lax.fori_loop(0, steps, step, (x0, adam.init(x0)))[0]

    return networks.jitted(run, x0, scales)


def blackjax_run(x0, scales, steps):
    jax, optax, blackjax = map(pytest.importorskip, ["jax", "optax", "blackjax"])

    def run(x0, scales):
        svgd = blackjax.svgd(jax.grad(partial(log_prob, scales)), optax.adam(LR, b2=0.98))
        state = blackjax.vi.svgd.update_median_heuristic(svgd.init(x0, {"length_scale": 1.0}))
        return jax.lax.fori_loop(0, steps, lambda _, state: svgd.step(state), state).particles

    return networks.jitted(run, x0, scales)


def pyro_run(x0, scales, steps):
    pyro = pytest.importorskip("pyro")

    def model():
        pyro.sample("x", pyro.distributions.Normal(0 * scales, 1 / scales).to_event(1))

    def run():
        pyro.clear_param_store()
        pyro.param("svgd_particles", x0.flatten().clone())
        adam, kernel = pyro.optim.Adam({"lr": LR}), pyro.infer.RBFSteinKernel()
        svgd = pyro.infer.SVGD(model, kernel, adam, len(x0), 0, mode="univariate")
        for _ in range(steps):
            svgd.step()
        return svgd.get_named_particles()["x"].detach()

    return run


def sampled(x0, scales, steps):
    return fastbdl.sample_svgd(partial(log_prob, scales), x0, steps, lr=LR, schedule="constant")


def stein_adam(tensors):
    return fastbdl.SVGD(torch.optim.Adam(tensors, LR, (0.9, 0.98), fused=True))


def compare(measure, case, name, call, problem):
    x0, scales, steps = problem
    expected = sampled(x0.double(), scales.double(), steps)

    def error(result):
        return (torch.from_dlpack(result) - expected).norm() / (x0 - expected).norm()

    if name == "pyro":
        assert log_prob(scales, call()).mean() > log_prob(scales, x0).mean()
    else:  # torch's median is the lower middle value, not the mean of the two.
        assert error(call()) < 0.02
    label = f"{case} {len(x0)} x {len(scales)}, {steps} steps"
    measure(label, name, call, error=None if name == "pyro" else error, goal=2)


def make_problem(n, d, steps):
    return 2 + torch.randn(n, d), torch.linspace(1, 2, d), steps


@pytest.mark.parametrize("name", ["fastbdl", "eager", "compile", "jax", "blackjax", "pyro"])
@pytest.mark.parametrize(("n", "d", "steps"), CASES)
def test_sample_svgd(measure, name, n, d, steps):
    if name in ("jax", "blackjax", "pyro") and n > 2000:
        pytest.skip("their medians sort, which takes several times torch's")
    problem = make_problem(n, d, steps)
    build = {"jax": jax_run, "blackjax": blackjax_run, "pyro": pyro_run}.get(name)
    if build:
        call = build(*problem)
    elif name == "fastbdl":
        call = partial(sampled, *problem)
    else:
        direction = peers.svgd_direction
        direction = torch.compile(direction, dynamic=False) if name == "compile" else direction
        call = partial(torch_run, direction, *problem)
    compare(measure, "sample_svgd", name, call, problem)


@pytest.mark.parametrize("name", ["fastbdl", "eager", "compile"])
@pytest.mark.parametrize(("n", "d", "steps"), CASES[:4])
def test_svgd_optimizer(measure, name, n, d, steps):
    problem, direction = make_problem(n, d, steps), peers.svgd_direction
    direction = torch.compile(direction, dynamic=False) if name == "compile" else direction
    run = partial(own_loop, stein_adam) if name == "fastbdl" else partial(torch_run, direction)
    compare(measure, "SVGD optimizer", name, partial(run, *problem), problem)
