"""The paths of the Triton pairwise kernels that the shared cases are too small to reach."""

import math

import pytest
import torch

from fastbdl import ops
from fastbdl.backends import pairwise as primitives
from fastbdl.backends.triton import median, pairwise
from tests.ops import clouds, truth
from tests.ops.test_drop_in import assert_gradients
from tests.ops.test_median import gap, integers, lattice, mostly_equal


def assert_distances(x, y=None):
    squared, result = truth.distances(x, y), truth.wide(ops.squared_distances(x, y))
    assert ((result - squared).abs() <= 1e-4 * squared).all()
    assert y is not None or torch.equal(result, result.T)


@pytest.mark.parametrize("cloud", [clouds.uneven_clusters, clouds.twins, clouds.outlier])
def test_several_tiles_of_products(gpu, cloud):
    x, score = cloud(134, 19).to(gpu), clouds.gaussian(134, 19).to(gpu)
    kernel = "imq" if cloud is clouds.twins else "rbf"
    assert_distances(x)
    result = ops.svgd_direction(x, score, lengthscale=0.7, kernel=kernel)
    assert truth.direction_error(result, x, score, 0.7, kernel) <= 1e-4


def test_two_sets_that_share_rows(gpu):
    x = clouds.twins(70, 66).to(gpu)
    assert_distances(x, x.clone())
    assert_gradients(x[:20].clone(), x.clone(), 0.7, torch.randn(20, 70, device=gpu))


def test_several_segments_in_each_of_several_splits(gpu, monkeypatch):
    monkeypatch.setattr("fastbdl.backends.triton.launching.PROGRAMS", 2)
    x = clouds.gaussian(5, 2400)
    x[1, :1030] = x[2, :1030]  # a pair may cancel in one segment and not in the next
    x[3:, 1024:] += 100
    assert_distances(x.to(gpu))


def test_panels_of_rows_and_spans_of_columns(gpu, monkeypatch):
    monkeypatch.setattr(pairwise, "WORKSPACE", 1)
    monkeypatch.setattr(pairwise, "_LEAST_SPAN", 48)
    x, score = clouds.clusters(75, 10).to(gpu), clouds.gaussian(75, 10).to(gpu)
    result = ops.svgd_direction(x, score, lengthscale=0.7)
    assert truth.direction_error(result, x, score, 0.7) <= 1e-4
    result = ops.kernel_stein_discrepancy(x, score, lengthscale=0.7)
    assert math.isclose(result, truth.stein_discrepancy(x, score, 0.7), rel_tol=1e-4)


def test_a_particle_that_is_not_finite_among_many(counted):
    x = clouds.gaussian(130, 9).to(counted)
    x[129, 4] = math.inf
    assert ops.svgd_direction(x[60:], x[60:], lengthscale=1.0).isnan().all()
    assert ops.median_lengthscale(x).isnan()


@pytest.fixture
def counted(gpu, monkeypatch):
    """Has the median counted in passes at sizes that the interpreter can afford."""
    monkeypatch.setattr(median, "_FEW", 128)
    return gpu


def assert_median(x):
    assert ops.median_lengthscale(x).item() == pytest.approx(truth.median_lengthscale(x), rel=2e-7)


@pytest.mark.parametrize("cloud", [integers, lattice, mostly_equal, gap])
def test_counted_median_among_ties_and_gaps(counted, cloud):
    assert_median(cloud(144).to(counted))


def test_counted_median_between_the_last_zero_and_the_first_positive(counted):
    # 78 * 77 / 2 + 66 * 65 / 2 of the pairs are equal rows: exactly half.
    assert_median((torch.arange(144, device=counted) < 78).float()[:, None] * 3)


@pytest.mark.parametrize("d", [5, 12, 64], ids=["differences", "products", "stored"])
def test_counted_median_from_each_source(counted, d):
    assert_median(torch.randint(30, (131, d), device=counted).float())


def test_counted_median_in_the_older_chips_tiles(counted, monkeypatch):
    monkeypatch.setattr("fastbdl.backends.triton.launching.is_hopper", lambda _: False)
    assert_median(torch.randint(30, (129, 9), device=counted).float())


@pytest.mark.parametrize("guess", [0.0, 3e38], ids=["too low", "too high"])
def test_a_bracket_that_misses_costs_only_passes(counted, monkeypatch, guess):
    launch = median.launch

    def misled(kernel, grid, *args, **constants):
        if kernel is median._bracket:
            args[0].fill_(guess)
        launch(kernel, grid, *args, **constants)

    monkeypatch.setattr(median, "launch", misled)
    assert_median(integers(130).to(counted))


def test_a_draft_is_redone_where_it_left_pairs_out(gpu, monkeypatch):
    monkeypatch.setattr(pairwise, "_LEAST_DRAFT", 0)
    x, score = clouds.gaussian(70, 35).to(gpu), clouds.gaussian(70, 35).to(gpu)
    x[69] = x[66] + 1e-3 * x[69]  # Only the second tile of rows has a close pair.
    assert (
        truth.direction_error(ops.svgd_direction(x, score, lengthscale=1.0), x, score, 1.0) <= 1e-5
    )


@pytest.mark.parametrize(
    ("value", "expected"), [(3, 1.5), (0, 7), (-1, math.nan), (30, math.nan), (math.nan, math.nan)]
)
def test_a_lengthscale_out_of_range_becomes_nan(device, value, expected):
    value = torch.tensor(float(value), device=device)
    result = primitives.usable_lengthscale(value, 0.5, 7.0, 0.1, 10.0)
    assert result.item() == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("n", [2, 3, 32, 33, 65, 129, 181])
def test_median_of_few(gpu, n):
    assert_median(torch.randn(n, 2, device=gpu))
