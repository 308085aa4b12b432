"""Small problems with known answers."""

from functools import partial

import torch
from torch import nn

import fastbdl

train = partial(fastbdl.train_svgd, progress=False)


def linear_data(rows=40, noise=0.5):
    """Correlated features, so that the posterior's covariance is far from diagonal."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, 2, generator=generator) @ torch.tensor([[1.0, 0.8], [0.0, 0.6]]) + 0.5
    y = x @ torch.tensor([1.5, -1.0]) + 0.3 + noise * torch.randn(rows, generator=generator)
    return x, y


def conjugate_posterior(x, y, noise_variance, prior_std):
    """The mean and covariance of (weights, bias)."""
    design = torch.cat([x, torch.ones(len(x), 1)], 1).double()
    precision = design.T @ design / noise_variance + torch.eye(3) / prior_std**2
    return torch.linalg.solve(
        precision, design.T @ y.double() / noise_variance
    ), precision.inverse()


def assert_moments(particles, mean, covariance, tolerance=0.12):
    """In the posterior's own units, where it has mean 0 and the identity as its covariance."""
    root = torch.linalg.cholesky(covariance)
    whitened = torch.linalg.solve(root, (particles.detach().double() - mean).T)
    assert whitened.mean(1).abs().max() < tolerance / 2
    assert (whitened.cov() - torch.eye(len(mean))).abs().max() < tolerance


def small_net():
    return nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1))


def noisy_net():
    layers = nn.Linear(2, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Linear(5, 1)
    return nn.Sequential(*layers)
