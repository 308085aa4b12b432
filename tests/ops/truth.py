"""The kernel ops' definitions in float64 from direct differences, and the accuracy contract."""

import math

import numpy as np
import torch

from fastbdl import ops


def wide(tensor):
    return tensor.detach().cpu().double()


def distances(x, y=None):
    x, y = wide(x), wide(x if y is None else y)
    return torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist").square()


def median_lengthscale(x):
    values = torch.pdist(wide(x)).numpy()
    if not values.any():
        return 1.0
    return (np.median(values) or np.median(values[values > 0])) / math.sqrt(2 * math.log(len(x)))


def kernel_and_slope(squared, lengthscale, kernel):
    """k(D) and -2 k'(D)."""
    if kernel == "rbf":
        k = torch.exp(-squared / (2 * lengthscale**2))
        return k, k / lengthscale**2
    base = 1 + squared / lengthscale**2
    return base**-0.5, base**-1.5 / lengthscale**2


def weighted_differences(weights, x, y):
    """sum_j weights[i, j] (x[i] - y[j])."""
    y = wide(y)
    return torch.stack([w @ (row - y) for w, row in zip(weights, wide(x), strict=True)])


def direction(x, score, lengthscale, kernel="rbf", rows=slice(None)):
    """Some rows of the direction, and the size that the contract measures each one's error by."""
    squared, score = distances(x[rows], x), wide(score)
    k, slope = kernel_and_slope(squared, lengthscale, kernel)
    size = 1 / lengthscale + k @ score.norm(dim=1) + (slope * squared.sqrt()).sum(1)
    return (k @ score + weighted_differences(slope, x[rows], x)) / len(x), size / len(x)


def direction_error(result, x, score, lengthscale, kernel="rbf", rows=slice(None)):
    expected, size = direction(x, score, lengthscale, kernel, rows)
    return ((wide(result[rows]) - expected).norm(dim=1) / size).max()


def stein_discrepancy(x, score, lengthscale, kernel="imq"):
    squared, score = distances(x), wide(score)
    k, slope = kernel_and_slope(squared, lengthscale, kernel)
    curvature = (k if kernel == "rbf" else 3 * k**5) / lengthscale**4
    trace = (x.shape[1] * slope - curvature * squared).sum()
    forces = k @ score + 2 * weighted_differences(slope, x, x)
    return ((score * forces).sum() + trace).sqrt() / len(x)


def assert_contract(x, score, lengthscale="median", tolerance=1e-4, kernels=("rbf", "imq")):
    """Every op on one cloud."""
    squared = distances(x)
    result = wide(ops.squared_distances(x))
    assert torch.equal(result, result.T)
    assert ((result - squared).abs() <= tolerance * squared).all()

    scale = lengthscale
    if lengthscale == "median":
        scale = median_lengthscale(x)
        assert math.isclose(ops.median_lengthscale(x), scale, rel_tol=tolerance / 2)

    matrix, repulsion = ops.rbf_kernel_and_grad(x, lengthscale=lengthscale)
    assert (wide(matrix) - kernel_and_slope(squared, scale, "rbf")[0]).abs().max() <= tolerance
    assert (wide(matrix)[squared == 0] == 1).all()
    assert direction_error(repulsion / len(x), x, 0 * score, scale) <= tolerance

    for kernel in kernels:
        options = {"lengthscale": lengthscale, "kernel": kernel}
        result = ops.svgd_direction(x, score, **options)
        assert direction_error(result, x, score, scale, kernel) <= tolerance
        result = ops.kernel_stein_discrepancy(x, score, **options)
        assert math.isclose(result, stein_discrepancy(x, score, scale, kernel), rel_tol=tolerance)
