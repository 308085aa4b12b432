"""Small models and data that the PAC-Bayes tests share."""

from functools import partial

import torch
from torch import nn

from fastbdl import pacbayes

certify = partial(pacbayes.certify, progress=False, passes=20, seed=0)
learn = partial(pacbayes.Prior.learn, progress=False, epochs=5, seed=0)
optimize = partial(pacbayes.optimize_bound, progress=False, epochs=100, seed=0)


def mlp():
    return nn.Sequential(nn.Linear(5, 12), nn.ReLU(), nn.Linear(12, 2))


def normalised():
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 2))


def halfspace(n=400, seed=0):
    x = torch.randn(n, 5, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, 0] + x[:, 1] > 0).long()
