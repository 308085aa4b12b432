"""The bound's ingredients against mpmath, SciPy and closed forms."""

import math

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from fastbdl import pacbayes
from fastbdl.pacbayes import kl_inverse, scales


def exact_kl(q, p):
    q, p = mpmath.mpf(q), mpmath.mpf(p)
    if p >= 1 and q < 1:
        return mpmath.inf
    return sum(a * mpmath.log(a / b) for a, b in [(q, p), (1 - q, 1 - p)] if a)


def assert_just_above_the_root(q, c, p):
    with mpmath.workdps(400):
        assert q <= p <= 1
        assert p == 1 or exact_kl(q, p) >= c
        assert p - 1e-12 <= q or exact_kl(q, p - 1e-12) <= c


@pytest.mark.parametrize(
    ("q", "c", "expected"),
    [
        (0, math.log(100) / 50, 0.087989),
        (0, 5, 0.993262),
        (0.5, 0.6, 0.917973),
        (0.3, 0, 0.3),
        (1, 0.1, 1),
        (0.2, math.inf, 1),
    ],
)
def test_known_inverses(q, c, expected):
    assert type(kl_inverse(q, c)) is float
    assert kl_inverse(q, c) == pytest.approx(expected, abs=1e-6)


def test_the_inverse_is_never_below_the_root_on_a_dense_grid():
    q = np.array([0, 5e-324, *np.geomspace(1e-30, 0.02, 8), *np.linspace(0.05, 1, 20)])
    q = np.concatenate([q, 1 - np.geomspace(1e-16, 1e-2, 8)])
    c = np.array([0, 1e-300, *np.geomspace(1e-40, 1e-4, 19), *np.geomspace(1e-3, 50, 20), 1e300])
    for (i, j), p in np.ndenumerate(kl_inverse(q[:, None], c)):
        assert_just_above_the_root(q[i], c[j], p)


@given(st.floats(0, 1), st.floats(0, 40))
def test_the_inverse_is_tighter_than_its_relaxations(q, c):
    p = kl_inverse(q, c)
    assert_just_above_the_root(q, c, p)
    best = 2 / (1 + math.sqrt(1 + 2 * q / c)) if c > 1e-9 else 1.0
    others = pacbayes.classic_bound(q, c), pacbayes.quadratic_bound(q, c)
    assert p <= min(*others, pacbayes.lambda_bound(q, c, 0.7)) + 1e-12
    if c > 1e-9:
        assert pacbayes.lambda_bound(q, c, best) == pytest.approx(pacbayes.lambda_bound(q, c))


def test_tensors_come_back_in_float64_so_rounding_cannot_lower_them():
    result = kl_inverse(torch.tensor([0.25, 0.5]), 0.1)
    assert result.dtype == torch.float64
    assert result.tolist() == [kl_inverse(0.25, 0.1), kl_inverse(0.5, 0.1)]


@pytest.mark.parametrize(
    ("q", "c", "message"),
    [
        (-0.1, 1, "q must be in"),
        (1.5, 1, "q must be in"),
        (math.nan, 1, "q must be in"),
        (0.5, -1e-9, "c must be in"),
        (0.5, [0.1, math.nan], "c must be in"),
        ("0.5", 1, "q must be a number"),
        (torch.ones(1, requires_grad=True), 1, "no derivative"),
    ],
)
def test_bad_arguments_of_the_inverse(q, c, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kl_inverse(q, c)


def test_binary_kl():
    q, p = np.meshgrid(*[[0, 1e-200, 1e-9, 0.1, 0.5, 0.5 + 1e-9, 1 - 1e-9, 1]] * 2)
    expected = special.rel_entr(q, p) + special.rel_entr(1 - q, 1 - p)
    np.testing.assert_allclose(pacbayes.binary_kl(q, p), expected, rtol=1e-7, atol=1e-16)


@pytest.mark.parametrize(("errors", "n"), [(0, 1), (0, 50), (63, 1000), (1729, 18000), (9, 10)])
def test_binomial_bound_is_clopper_pearson(errors, n):
    expected = stats.beta.ppf(0.97, errors + 1, n - errors)
    assert pacbayes.binomial_bound(errors, n, 0.03) == pytest.approx(expected, abs=1e-9)
    assert pacbayes.binomial_bound(n, n, 0.03) == 1


def test_gaussian_kl():
    assert pacbayes.gaussian_kl(torch.ones(6), 1.0, 0.0, 1.0) == 3
    assert float(pacbayes.gaussian_kl(torch.tensor(50.0), 0.1, 0.0, 0.1)) == pytest.approx(125_000)
    parts, normal = torch.rand(4, 9, dtype=torch.float64), torch.distributions.Normal
    expected = torch.distributions.kl_divergence(normal(*parts[:2]), normal(*parts[2:])).sum()
    torch.testing.assert_close(pacbayes.gaussian_kl(*parts), expected)
    # Each term is below float32's rounding of 1.
    std = torch.full((10**6,), 1 + 2**-16)
    assert float(pacbayes.gaussian_kl(0 * std, std, 0, 1)) == pytest.approx(1e6 * 2**-32, rel=1e-4)


def test_the_costs_of_all_indices_make_a_union_bound():
    assert 0.9999 < sum(math.exp(-scales.index_cost(j)) for j in range(1, 10**5)) < 1


@given(st.floats(scales.BOTTOM, scales.TOP))
def test_the_grid_comes_close_to_any_scale_in_its_range(scale):
    gaps = [abs(math.log(scales.grid_scale(j) / scale)) for j in scales.nearby_indices(scale)]
    assert min(gaps) < 3e-4
