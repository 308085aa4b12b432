"""Training runs that the ranks and one process both make."""

import itertools
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fastbdl import GaussianLikelihood, HierarchicalPrior, train_svgd
from fastbdl.distributed import Ranks
from tests.models.zoo import Net, counts_calls
from tests.svgd.problems import linear_data, small_net
from tests.svgd.test_resuming import Augmented


def wide_net():
    return nn.Sequential(nn.Linear(2, 60), nn.Tanh(), nn.Linear(60, 1))


def stateful_net():
    """With buffers, frozen weights that differ between particles, and some that do not."""
    net = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
    net[0].bias.requires_grad_(False)
    net[1].weight.requires_grad_(False)
    return net


def lazy_net():
    return nn.Sequential(nn.LazyLinear(4), nn.Tanh(), nn.Linear(4, 1))


def counting_net():
    return Net(counts_calls, a=nn.Linear(2, 1), calls=int(torch.randint(5, ())))


class RefusesNaN(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def forward(self, x):
        return torch.distributions.Normal(super().forward(x), 1.0).mean


def plateau(optimizer):
    return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.3)


RUNS = {
    "fused": lambda: {},
    "wide": lambda: {"nn": wide_net, "kernel": "imq", "num_particles": 7},
    "learnt precisions": lambda: {"loss_fn": GaussianLikelihood(), "prior": HierarchicalPrior()},
    "fewer particles than ranks": lambda: {"nn": stateful_net, "num_particles": 2},
    "an idle rank": lambda: {"nn": RefusesNaN, "num_particles": 2, "temperature": 3.0},
    "one each": lambda: {"nn": counting_net, "num_particles": 3},
    "state": lambda: {"nn": stateful_net, "lengthscale": 3.0},
    "lazy": lambda: {"nn": lazy_net, "kernel": None},
    "random data": lambda: {"dataloader": DataLoader(Augmented(*linear_data()), 12, True)},
    "torch's optimizer": lambda: {
        "optimizer": partial(torch.optim.RMSprop, momentum=0.5),
        "schedule": plateau,
    },
}


def train(group, device, name="fused", **changes):
    loader = DataLoader(TensorDataset(*linear_data()), 12, shuffle=True)
    common = {"dataloader": loader, "loss_fn": nn.MSELoss(), "epochs": 3, "num_particles": 5}
    options = common | {"nn": small_net, "lr": 0.01, "seed": 0} | RUNS[name]() | changes
    return train_svgd(**options, device=device, group=group, progress=False)


def outcome(fit):
    """All that a fit says, on the CPU."""
    x, y = linear_data(9)
    flat = fit.particles.flat.detach()
    return {
        "flat": (flat if fit.shards is None else fit.shards.gather(flat)).cpu(),
        "history": torch.tensor([*fit.history.values()]),
        "noise": fit.noise_std.cpu(),
        "predictions": fit.posterior_pred(x, mode=["pred", "median", "std"]),
        "log-likelihood": fit.evaluate((x, y))["log_likelihood"],
    }


def assert_alike(first, second):
    torch.testing.assert_close(first, second, rtol=1e-4, atol=2e-5, equal_nan=True)


def own(group, whole, sizes=(1, 0, 2)):
    """This rank's rows, in uneven shares of which one may be empty."""
    ranks = Ranks(group)
    ends = [0, *itertools.accumulate(sizes[: ranks.size])]
    start, stop = (len(whole) * end // ends[-1] for end in ends[ranks.rank : ranks.rank + 2])
    return whole[start:stop]


def log_prob(x):
    assert len(x), "never called without particles"
    return -((x - 3) ** 2).sum(1) / 2
