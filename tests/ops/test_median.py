"""The median rule is exact at every size."""

import math

import pytest
import torch

from fastbdl import ops
from tests.ops import clouds, truth


def median(x):
    return ops.median_lengthscale(x).item() * math.sqrt(2 * math.log(len(x)))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 1, 3, 7], 3.5),
        ([0, 1, 3], 2),
        ([0, 0, 0, 4], 2),  # half of the distances are 0, so the median is not
        ([5] * 9 + [6, 7, 9], 2),
        ([5] * 10 + [6, 9], 3),  # most are 0: the positive ones decide
    ],
)
def test_known_medians(device, values, expected):
    x = torch.tensor(values, dtype=torch.float32, device=device)[:, None]
    assert median(x) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("n", "d"), [(1, 3), (5, 3), (5, 70), (150, 2)])
def test_no_positive_distance_gives_one(device, n, d):
    assert ops.median_lengthscale(torch.full((n, d), 0.3, device=device)) == 1


def integers(n):
    """Distinct distances that float32 holds exactly, so that a neighbouring rank would show."""
    return torch.randint(2800, (n, 2)).float()


def lattice(n):
    return torch.randint(3, (n, 2)).float()


def mostly_equal(n):
    return integers(n) * (torch.rand(n, 1) < 0.2)


def gap(n):
    """Exactly half of the pairs lie within a cluster, for n a square."""
    x = torch.randint(40, (n, 2)).float()
    x[: (n + math.isqrt(n)) // 2] += 2000
    return x


@pytest.mark.parametrize("cloud", [integers, lattice, mostly_equal, gap])
@pytest.mark.parametrize("n", [121, 144, 729, 2116, pytest.param(4225, marks=pytest.mark.slow)])
def test_exact_among_ties_and_gaps(fast_device, cloud, n):
    x = cloud(n)
    result = ops.median_lengthscale(x.to(fast_device)).item()
    assert result == pytest.approx(truth.median_lengthscale(x), rel=2e-7)


@pytest.mark.parametrize("n", [4200, 14000])
def test_exact_past_two_to_the_24_entries(isa, n):
    # Among the points 0, ..., n - 1, the distance k occurs n - k times.
    k = torch.arange(1, n)
    pairs = n * (n - 1) // 2
    middle = k[
        torch.searchsorted((n - k).cumsum(0), torch.tensor([(pairs + 1) // 2, pairs // 2 + 1]))
    ]
    assert median(torch.randperm(n).float()[:, None]) == pytest.approx(
        middle.double().mean().item(), rel=2e-7
    )


def test_float64_is_exact_when_streamed():
    x = clouds.gaussian(2100, 2).double()
    assert ops.median_lengthscale(x).item() == pytest.approx(truth.median_lengthscale(x), rel=1e-14)


def test_is_taken_over_x_and_carries_no_gradient():
    x, y = torch.randn(6, 3, requires_grad=True), 9 * torch.randn(4, 3)
    lengthscale = ops.median_lengthscale(x)
    assert not lengthscale.requires_grad
    by_rule, by_value = ops.rbf_kernel(x, y), ops.rbf_kernel(x, y, lengthscale=lengthscale.item())
    torch.testing.assert_close(by_rule, by_value)
    torch.testing.assert_close(*(torch.autograd.grad(k.sum(), x) for k in (by_rule, by_value)))
