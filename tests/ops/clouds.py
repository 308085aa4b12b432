"""Particle clouds on which |x|^2 + |y|^2 - 2 x.y goes wrong. Each is (n, d), of width about 1."""

import torch


def gaussian(n, d):
    return torch.randn(n, d) / d**0.5


def offset(n, d, ratio=5e3):
    """As around one pretrained model."""
    return gaussian(n, d) + ratio * gaussian(1, d)


def clusters(n, d, ratio=1e4, count=2):
    return gaussian(n, d) + ratio * gaussian(count, d)[torch.arange(n) % count]


def uneven_clusters(n, d, ratio=1e3):
    """Ten particles here for every two there."""
    return gaussian(n, d) + ratio * gaussian(2, d)[(torch.arange(n) % 12 >= 10).long()]


def twins(n, d):
    """A few close pairs in an ordinary cloud."""
    x = gaussian(n, d)
    x[: n // 8] = x[n - n // 8 :] + 1e-4 * gaussian(n // 8, d)
    return x


def outlier(n, d):
    x = gaussian(n, d)
    x[n // 2] *= 1e4
    return x


def heavy_tails(n, d):
    return gaussian(n, d) / torch.rand(n, d).clamp_min(1e-6)


def duplicates(n, d):
    return offset(n, d, 10)[torch.randint(max(n // 3, 1), (n,))]


def line(n, d):
    """Equal columns, whose rounding errors add up instead of averaging out."""
    return (torch.randn(n, 1) / d**0.5).repeat(1, d)


ALL = (gaussian, offset, clusters, uneven_clusters, twins, outlier, heavy_tails, duplicates, line)
