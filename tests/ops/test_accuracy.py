"""The accuracy contract of the kernel ops, on every backend and instruction set."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastbdl import ops
from tests.ops import clouds, truth


def column(device, *values):
    return torch.tensor(values, dtype=torch.float32, device=device)[:, None]


def cloud_and_score(cloud, n, d, device):
    return cloud(n, d).to(device), clouds.gaussian(n, d).to(device)


def test_particles_move_apart(device):
    x = column(device, 0, 1)
    result = ops.svgd_direction(x, torch.zeros_like(x), lengthscale=1)
    assert result.flatten().tolist() == pytest.approx([-0.30327, 0.30327], abs=1e-5)


def test_median_rule_gives_two_particles_a_half(device):
    assert ops.rbf_kernel(column(device, 0, 1))[0, 1].item() == pytest.approx(0.5, abs=1e-6)


def test_distance_far_from_the_origin(device):
    assert ops.squared_distances(column(device, 700001, 700090)).tolist() == [[0, 7921], [7921, 0]]


@pytest.mark.parametrize("kernel", ["rbf", "imq"])
@pytest.mark.parametrize("d", [1, 20, 100])
def test_one_particle_follows_its_score(device, kernel, d):
    x, score = cloud_and_score(clouds.offset, 1, d, device)
    assert torch.equal(ops.svgd_direction(x, score, kernel=kernel), score)


@pytest.mark.parametrize("d", [2, 20, 100])
def test_equal_rows_exert_no_force(device, d):
    x = clouds.offset(1, d).repeat(12, 1).to(device)
    assert not ops.svgd_direction(x, torch.zeros_like(x)).any()
    x[9:] += 1
    truth.assert_contract(x, torch.ones_like(x), kernels=["rbf"])


@pytest.mark.parametrize("cloud", clouds.ALL)
@pytest.mark.parametrize(("n", "d"), [(12, 300), (70, 3), (61, 45)])
def test_small_clouds(device, cloud, n, d):
    lengthscale = 0.7 if cloud is clouds.clusters else "median"
    kernels = ["imq" if clouds.ALL.index(cloud) % 2 else "rbf"]
    truth.assert_contract(*cloud_and_score(cloud, n, d, device), lengthscale, kernels=kernels)


@pytest.mark.parametrize("cloud", clouds.ALL)
@pytest.mark.parametrize(("n", "d"), [(12, 9000), (67, 601), (270, 71), (275, 2), (263, 13)])
def test_clouds_of_several_tiles(fast_device, cloud, n, d):
    lengthscale = 0.7 if cloud in (clouds.clusters, clouds.twins) else "median"
    truth.assert_contract(*cloud_and_score(cloud, n, d, fast_device), lengthscale)


@pytest.mark.parametrize("noise", [1e-3, 1e-5])
def test_particles_near_one_pretrained_model(fast_device, noise):
    x = (0.05 * torch.randn(10**5) + noise * torch.randn(8, 10**5)).to(fast_device)
    truth.assert_contract(x, torch.randn_like(x), kernels=["rbf"])


@pytest.mark.parametrize("exponent", [20, 40])
@pytest.mark.parametrize(("n", "d"), [(200, 256), (140, 1100), (20, 20_000)])
def test_a_far_particle_whose_score_outweighs_the_near_ones(isa, n, d, exponent):
    # The kernel multiplies its distance's relative error by the exponent.
    x = clouds.line(n, d)
    squared = truth.distances(x)
    errors = (truth.wide(ops.squared_distances(x)) / squared - 1).abs().nan_to_num()
    i, j = divmod(int(errors.argmax()), n)
    lengthscale = math.sqrt(squared[i, j] / (2 * exponent))
    score = torch.zeros_like(x)
    score[j] = 100 * math.exp(exponent) / lengthscale
    result = ops.svgd_direction(x, score, lengthscale=lengthscale)
    assert truth.direction_error(result, x, score, lengthscale, rows=[i]) <= 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("cloud", clouds.ALL)
@pytest.mark.parametrize(("n", "d"), [(12, 2 * 10**6), (64, 10**5), (1100, 300), (1500, 33)])
def test_large_clouds(fast_device, cloud, n, d):
    lengthscale = 0.7 if cloud is clouds.clusters else "median"
    truth.assert_contract(*cloud_and_score(cloud, n, d, fast_device), lengthscale, kernels=["rbf"])


@pytest.mark.parametrize(("n", "d"), [(9, 5000), (100, 753), (300, 40), (300, 2)])
def test_ordinary_input_is_accurate_to_rounding(fast_device, n, d):
    truth.assert_contract(*cloud_and_score(clouds.gaussian, n, d, fast_device), tolerance=4e-6)


@pytest.mark.parametrize("cloud", [clouds.gaussian, clouds.clusters, clouds.outlier])
@pytest.mark.parametrize(("n", "d"), [(20, 70), (800, 5)])
def test_float64_keeps_its_digits(cloud, n, d):
    x, score = cloud(n, d).double(), clouds.gaussian(n, d).double()
    truth.assert_contract(x, score, 0.7, tolerance=1e-12)


@given(
    n=st.integers(1, 140),
    d=st.one_of(st.integers(1, 20), st.integers(1, 400)),
    cloud=st.sampled_from(clouds.ALL),
    exponent=st.integers(-8, 8),
    width=st.sampled_from(["median", 0.03, 1.0, 300.0]),
    score_size=st.sampled_from([0, 1, 1e3]),
    transposed=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_any_cloud(fast_device, n, d, cloud, exponent, width, score_size, transposed, seed):
    torch.manual_seed(seed)
    x, score = cloud_and_score(cloud, n, d, fast_device)
    scale = 10.0**exponent
    x, score = x * scale, score * (score_size / scale)
    x = x.T.contiguous().T if transposed else x
    truth.assert_contract(x, score, width if width == "median" else width * scale)


@given(
    n=st.one_of(st.integers(1, 6), st.integers(1, 300)),
    m=st.one_of(st.integers(1, 30), st.integers(1, 300)),
    d=st.one_of(st.integers(1, 20), st.integers(1, 600)),
    cloud=st.sampled_from(clouds.ALL),
)
def test_any_two_sets(fast_device, n, m, d, cloud):
    x, y = cloud(n + m, d).to(fast_device).split([n, m])
    y[-1] = x[0]
    squared = truth.distances(x, y)
    assert ((truth.wide(ops.squared_distances(x, y)) - squared).abs() <= 1e-4 * squared).all()
    expected = truth.kernel_and_slope(squared, truth.median_lengthscale(x), "rbf")[0]
    assert (truth.wide(ops.rbf_kernel(x, y)) - expected).abs().max() <= 1e-4


@pytest.mark.parametrize("kernel", ["rbf", "imq"])
def test_truth_follows_from_the_kernel_by_autograd(kernel):
    x, score = torch.randn(2, 5, 3, dtype=torch.float64)

    def k(a, b):
        squared = (a - b).square().sum() / 1.3**2
        return torch.exp(-squared / 2) if kernel == "rbf" else (1 + squared) ** -0.5

    first, second = torch.func.grad(k, 0), torch.func.grad(k, 1)
    mixed = torch.func.jacrev(first, 1)
    rows = list(zip(x, score, strict=True))
    direction = torch.stack([sum(k(b, a) * t + first(b, a) for b, t in rows) for a in x]) / 5
    total = sum(
        k(a, b) * s @ t + s @ second(a, b) + t @ first(a, b) + mixed(a, b).trace()
        for a, s in rows
        for b, t in rows
    )
    torch.testing.assert_close(truth.direction(x, score, 1.3, kernel)[0], direction)
    torch.testing.assert_close(truth.stein_discrepancy(x, score, 1.3, kernel), total.sqrt() / 5)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(("n", "d", "row"), [(1, 3, 0), (9, 2, 8), (7, 80, 0), (60, 30, 30)])
def test_a_particle_that_is_not_finite_gives_nan(device, bad, n, d, row):
    x, score = cloud_and_score(clouds.gaussian, n, d, device)
    x[row, d // 2] = bad
    touched = torch.zeros(n, n, dtype=torch.bool, device=device)
    touched[row] = touched[:, row] = True
    assert torch.equal(ops.squared_distances(x).isnan(), touched)
    matrix, repulsion = ops.rbf_kernel_and_grad(x, lengthscale=1)
    assert torch.equal(matrix.isnan(), touched)
    assert repulsion.isnan().all()
    assert ops.median_lengthscale(x).isnan()
    for options in ({"kernel": "rbf", "lengthscale": 1}, {"kernel": "imq"}):
        assert ops.svgd_direction(x, score, **options).isnan().all()
        assert ops.kernel_stein_discrepancy(x, score, **options).isnan()


@pytest.mark.parametrize("d", [2, 30])
def test_distances_past_float32_are_nan(device, d):
    x = 1e21 * clouds.gaussian(60, d).to(device)
    assert ops.squared_distances(x)[0, 1:].isnan().all()
    assert ops.svgd_direction(x, x).isnan().all()
