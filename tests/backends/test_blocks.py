"""The primitives over two blocks of particles, and the use of stored distances by columns."""

import math

import pytest
import torch

from fastbdl.backends import blocks, pairwise
from tests.ops import clouds, truth


def _cross_error(x, score, split, lengthscale, kernel):
    """That of the forces between x[:split] and x[split:], added to the true ones within each."""
    n, scale = len(x), x.new_tensor(lengthscale)
    out = torch.empty_like(x)
    for part in (slice(split), slice(split, n)):
        within = truth.direction(x[part], score[part], lengthscale, kernel)[0]
        out[part] = within * len(within) / n
    operands = x[:split], score[:split], x[split:], score[split:]
    blocks.cross_forces(*operands, scale, kernel, 1 / n, out[:split], out[split:])
    return truth.direction_error(out, x, score, lengthscale, kernel)


@pytest.mark.parametrize(("d", "kernel"), [(2, "rbf"), (3, "imq"), (37, "rbf"), (70, "imq")])
def test_cross_forces_on_clusters(device, d, kernel):
    x = clouds.clusters(41, d).to(device)
    assert _cross_error(x, torch.randn_like(x), 13, 1.0, kernel) <= 1e-5


@pytest.mark.parametrize(("split", "d"), [(1, 2), (450, 2), (150, 11), (599, 30)])
def test_cross_forces_over_many_tiles(fast_device, split, d):
    x = clouds.twins(600, d).to(fast_device)
    assert _cross_error(x, torch.randn_like(x), split, 0.5, "rbf") <= 1e-5


def test_cross_forces_of_a_long_block(fast_device):
    x, y = torch.randn(3, 2, device=fast_device), torch.randn(40_000, 2, device=fast_device)
    on_x, on_y = torch.zeros_like(x), torch.zeros_like(y)
    blocks.cross_forces(x, -x, y, -y, x.new_ones(()), "rbf", 1.0, on_x, on_y)
    k = torch.exp(-truth.distances(x, y) / 2)
    x, y = truth.wide(x), truth.wide(y)
    assert torch.allclose(truth.wide(on_x), k.sum(1, True) * x - 2 * k @ y, rtol=1e-5, atol=0.01)
    assert torch.allclose(truth.wide(on_y), k.T.sum(1, True) * y - 2 * k.T @ x, atol=0.01)


@pytest.mark.parametrize(("m", "d"), [(None, 2), (150, 3), (None, 40), (7, 40)])
def test_a_bracket_counts_and_keeps_exactly(device, m, d):
    x = torch.randint(4, (140, d), device=device).float()  # Whole numbers: many ties, no rounding.
    y = None if m is None else torch.randint(4, (m, d), device=device).float()
    exact = torch.pdist(truth.wide(x)).square() if y is None else truth.distances(x, y).flatten()
    exact, low, high = exact.round(), 2.0 * d, 2.5 * d + 1
    below, inside = blocks.bracket_distances(x, y, low, high)
    assert below == (exact < low).sum()
    assert torch.equal(
        truth.wide(inside).sort()[0], exact[(exact >= low) & (exact <= high)].sort()[0]
    )
    x[5, 0] = math.inf
    assert blocks.bracket_distances(x, y, 0.0, 0.0)[1].isnan().sum() == (m or 139)


@pytest.mark.parametrize("n", [5, 70])
def test_stored_distances_may_come_from_more_columns(device, n):
    """The ranks rely on this, for blocks of 64 columns and more."""
    x = clouds.uneven_clusters(n, 150).to(device)
    score, distances = torch.randn_like(x), pairwise.pair_matrix(x, None, None)
    parts = []
    for columns in (slice(64), slice(64, None)):
        block, out = x[:, columns].contiguous(), torch.empty_like(x[:, columns]).contiguous()
        median = pairwise.median_distance(block, distances).item()
        assert math.isclose(median, torch.pdist(truth.wide(x)).quantile(0.5), rel_tol=1e-5)
        pairwise.direction(
            block, score[:, columns].contiguous(), x.new_ones(()), "rbf", distances, out
        )
        parts.append(out)
    assert truth.direction_error(torch.cat(parts, 1), x, score, 1.0) <= 1e-5
