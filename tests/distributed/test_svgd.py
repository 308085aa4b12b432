"""`group=` on the optimizer, the sampler and the trainer gives what one process does."""

import math
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from fastbdl import SVGD, Fit, NonFiniteError, sample_svgd
from fastbdl.distributed import Ranks
from fastbdl.svgd import IdentityKernelWarning, gathering, prediction
from fastbdl.svgd.agreement import check_row_by_row
from tests.distributed.runs import RUNS, assert_alike, log_prob, outcome, own, train
from tests.distributed.test_direction import small_limits
from tests.memory import peak_growth
from tests.svgd.problems import linear_data, small_net

SLOW = ("random data", "torch's optimizer")


def _optimize(group, device, n, d):
    torch.manual_seed(0)
    whole = torch.randn(n, d, device=device), torch.randn(n, 2, 2, device=device)
    a, b = (own(group, tensor).clone().requires_grad_() for tensor in whole)
    optimizer = SVGD(torch.optim.Adam([a, b], lr=0.1), group=group)
    with small_limits():
        for _ in range(5):
            optimizer.zero_grad()
            if len(a):
                (b.square().sum() - log_prob(a).sum()).backward()
            optimizer.step()
    assert optimizer.state[a]["exp_avg"].shape == a.shape
    return [Ranks(group).gather(tensor.detach()).cpu() for tensor in (a, b)]


def _sample(group, device, n, d):
    torch.manual_seed(0)
    with small_limits():
        x = sample_svgd(log_prob, own(group, torch.randn(n, d, device=device)), 6, group=group)
    return Ranks(group).gather(x).cpu()


def _matches_one_process(group, device, function, *args):
    assert_alike(function(group, device, *args), function(None, device, *args))


@pytest.mark.parametrize("function", [_optimize, _sample])
@pytest.mark.parametrize("shape", [(300, 2), (6, 200)])
def test_the_optimizer_and_the_sampler(pool, function, shape):
    pool.run(_matches_one_process, function, *shape)


def _train(group, device, name, folder):
    with small_limits():
        fit = train(group, device, name)
    alone = train(None, device, name)
    assert len(fit.particles) == max(1, len(Ranks(group).share(len(alone.particles))))
    fit.save(folder / "fit.pt")
    loaded = Fit.load(folder / "fit.pt", RUNS[name]().get("nn", small_net), device=device)
    assert len(loaded.particles.model.layouts) == len(alone.particles.model.layouts)
    expected = outcome(alone)
    assert_alike(outcome(fit), expected)
    assert_alike(outcome(loaded), expected)
    assert_alike(fit.weight_precision, alone.weight_precision)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in RUNS]
)
def test_the_trainer_and_its_saved_fit(largest, name, tmp_path):
    largest.run(_train, name, tmp_path)


def _predict(group, device):
    torch.manual_seed(0)
    x, labels = torch.randn(300, 2), torch.randint(3, (300,))
    options = {"dataloader": (x, labels), "loss_fn": nn.CrossEntropyLoss(), "epochs": 1}
    fit = train(group, device, nn=partial(nn.Linear, 2, 3), seed=None, **options)
    # The ranks then take blocks of different sizes, and several make up one that is gathered.
    with (
        patch.object(prediction, "_BLOCK_VALUES", 100),
        patch.object(gathering, "_GATHERED_VALUES", 2000),
    ):
        modes = fit.posterior_pred(x, f_reg=False, mode=["logits", "mode", "std"])
        return modes, fit.evaluate(DataLoader(TensorDataset(x[:4], labels[:4]), 1))


def test_predictions_in_blocks_with_a_drawn_seed(pool):
    pool.run(_matches_one_process, _predict)


def _dropout_masks(group, device):
    def make():
        return nn.Sequential(nn.Dropout(), nn.Linear(64, 1, bias=False))

    data = torch.ones(1, 64), torch.full((1,), 99.0)
    options = {"dataloader": data, "nn": make, "kernel": None, "prior": None}
    flats = [train(group, device, epochs=epochs, **options) for epochs in (0, 1)]
    return flats[0].shards.gather(flats[0].particles.flat != flats[1].particles.flat).cpu()


def test_particles_on_different_ranks_have_their_own_dropout_masks(largest):
    assert len(largest.run(_dropout_masks)[0].unique(dim=0)) == 5


def _warnings(group, device):
    with small_limits(), pytest.warns(IdentityKernelWarning, match="would give") as caught:
        train(group, device, lengthscale=1e-3, epochs=1)
    return str(caught[0].message)


def test_the_identity_kernel_warning_knows_all_the_particles(largest):
    assert largest.run(_warnings) == [_warnings(None, "cpu")] * largest.size


def test_several_devices_are_pointed_to_a_group():
    with pytest.warns(UserWarning, match="group="):
        train(None, "cpu", num_devices=2, epochs=0)


def _not_finite(group, device):
    class Fragile(nn.Linear):
        def __init__(self):
            super().__init__(2, 1)
            self.left = next(lives)

        def forward(self, x):
            self.left -= self.training
            return super().forward(x) * (math.nan if self.left < 0 else 1)

    lives = iter([99, 99, 99, 6, 99])
    with pytest.raises(NonFiniteError, match="the loss of particle 3") as caught:
        train(group, device, nn=Fragile)
    error = caught.value
    flat = Ranks(group).gather(error.last_good.particles.flat.detach())
    return error.particle, error.step, flat.cpu()


def test_a_loss_that_is_not_finite_stops_all_ranks_and_names_the_particle(pool):
    pool.run(_matches_one_process, _not_finite)


class Normalised(torch.optim.SGD):
    def step(self):
        (x,) = self.param_groups[0]["params"]
        x.grad /= x.grad.norm()
        super().step()


def _bad_calls(group, device):
    rank = Ranks(group).rank
    x, y = linear_data()
    particles = torch.randn(4, 2, device=device)
    torch.manual_seed(0)
    one_seed = torch.randn([34, 0, 33][rank], 2, device=device)
    activation = [nn.Tanh, nn.ReLU][rank % 2]

    losses = iter(range(999))

    def fails_later(output, target):
        if next(losses) > 9 and rank == 1:
            raise KeyError("no such row")
        return (output - target).abs().mean()

    def optimize(x, lr=0.1, kind=torch.optim.SGD):
        x = x.clone().requires_grad_()
        x.grad = torch.ones_like(x)
        SVGD(kind([x], lr=lr), group=group).step()

    sampler = DistributedSampler(range(40), Ranks(group).size, rank)
    generator = torch.Generator().manual_seed(rank)
    run = partial(train, group, device)
    calls = {
        "lr must be positive": lambda: run(lr=1 - rank % 2),
        "lr must be the same": lambda: run(lr=1 + rank % 2),
        "seed must be the same": lambda: run(seed=rank),
        "num_particles must be the same": lambda: run(num_particles=5 + rank),
        "nn must be the same": lambda: run(nn=partial(nn.Linear, 2, 1, bias=rank != 1)),
        "the hash of the data must be the same": lambda: run(dataloader=(x + rank, y)),
        "data must be the same": lambda: run(
            dataloader=DataLoader(TensorDataset(x, y), 4, sampler=sampler)
        ),
        "generator must be the same": lambda: run(
            dataloader=DataLoader(TensorDataset(x, y), 4, True, generator=generator)
        ),
        "no such row": lambda: run(loss_fn=fails_later),
        "3 identical particles": lambda: run(
            nn=lambda: [torch.manual_seed(0), small_net()][1], num_particles=3
        ),
        "hash of the data must be": lambda: run(epochs=0).posterior_pred(x + rank),
        "mode must be among": lambda: run(epochs=0).posterior_pred(x, mode=["std", "?"][rank % 2]),
        "x0 must hold each rank's own": lambda: sample_svgd(log_prob, particles, 1, group=group),
        "steps must be the same": lambda: sample_svgd(
            log_prob, particles + rank, rank, group=group
        ),
        "tensors must hold each rank's own": lambda: optimize(particles),
        "optimizer must be the same": lambda: optimize(particles + rank, lr=1 + rank),
        "x0 must .* ranks 0 and 2": lambda: sample_svgd(log_prob, one_seed, 1, group=group),
        "tensors must .* ranks 0 and 2": lambda: optimize(one_seed),
        "loss_fn must be the same.* rank 1": lambda: run(
            nn=lambda: nn.Sequential(nn.Linear(2, 3), activation(), nn.Linear(3, 1))
        ),
        "loss_fn must be the same.* rank 2": lambda: run(
            loss_fn=lambda output, target: (output - target - rank // 2).abs().mean()
        ),
        "prior must be the same": lambda: run(prior=torch.distributions.Normal(0.0, 1.0 + rank)),
        "depends on the other particles": lambda: run(optimizer=Normalised),
        "step depends on": lambda: sample_svgd(
            log_prob, particles + rank, 1, optimizer=Normalised, group=group
        ),
        "got Adafactor": lambda: optimize(particles + rank, kind=torch.optim.Adafactor),
    }
    for fault, call in calls.items():
        with pytest.raises(Exception, match=fault) as caught:
            call()
        caught.match("rank")


def test_a_bad_call_raises_on_every_rank(pools):
    pools(3).run(_bad_calls)


def _growth(group, device):
    """Peak memory over the size of all the particles."""
    data, make = (torch.randn(8, 1000), torch.randn(8, 1000)), partial(nn.Linear, 1000, 1000)
    with peak_growth() as growth:
        train(group, "cpu", dataloader=data, nn=make, num_particles=48, epochs=2)
    return growth() / (4 * 48 * 1000**2)


@pytest.mark.slow
def test_the_trainers_memory_falls_with_the_ranks(pools):
    for size in (2, 6):
        assert max(pools(size).run(_growth)) <= 9 / size + 0.5
        pools(size).close()


def _try_optimizers(group, device):
    x = torch.empty(0, device=device)
    for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "Rprop", "SGD"):
        for lr in (1e-7, 1.0):
            check_row_by_row(getattr(torch.optim, name), lr, x, Ranks(group))
    with pytest.raises(ValueError, match="depends on the other particles"):
        check_row_by_row(torch.optim.Adafactor, 0.01, x, Ranks(group))


def test_the_trial_of_an_optimizer_passes_those_that_are_elementwise(pools):
    pools(2).run(_try_optimizers)
