"""The kernel ops and their backward passes against their peers and their floors."""

from functools import lru_cache

import pytest
import torch

from benchmarks import pairwise_peers as peers
from fastbdl import ops

SHAPES = [
    (8, 16_833),
    (32, 100_000),
    (16, 2_000_000),
    (100, 753),
    (256, 16_833),
    (1024, 4096),
    (4096, 64),
    (8192, 2),
]
ODD_SHAPES = [(2, 33_473), (4, 33_473), (8, 33_473), (61, 5003), (517, 301), (1501, 11)]
PEERS = ["fastbdl", "eager", "compile", "jax"]
LENGTHSCALE = 0.5


def shapes(values):
    return pytest.mark.parametrize(("n", "d"), values, ids=[f"{n}x{d}" for n, d in values])


@lru_cache(1)
def inputs(n, d, clustered=False):
    """Particles about 1 apart, or two such clusters 1,000 apart, and scores."""
    generator = torch.Generator().manual_seed(0)
    x, score = torch.randn(2, n, d, generator=generator, device="cpu") / d**0.5
    if clustered:
        x[::2] += 1000 * score[0]
    return x.to(torch.get_default_device()), score.to(torch.get_default_device())


@lru_cache(1)
def exact(op, n, d, clustered=False):
    result = op(*(tensor.double() for tensor in inputs(n, d, clustered)))
    return (result[-1] if isinstance(result, tuple) else result).cpu()


def run(measure, case, peer, n, d, ours, formula, *, operations, nbytes, clustered=False):
    x, score = inputs(n, d, clustered)
    calls = {
        "fastbdl": lambda: ours(x, score),
        "keops": lambda: peers.keops_direction(x, score, LENGTHSCALE),
    }
    measure(
        f"{case} {n} x {d}",
        peer,
        calls.get(peer) or peers.prepare(peer, formula, x, score),
        operations=operations,
        nbytes=nbytes,
        error=peers.error_against_float64(lambda: exact(ours, n, d, clustered)),
    )


def direction(x, score):
    return ops.svgd_direction(x, score, lengthscale=LENGTHSCALE)


def median_direction(x, score):
    # The float64 result takes its lengthscale from float32, whose exactness the tests cover.
    lengthscale = "median" if x.dtype == torch.float32 else ops.median_lengthscale(x.float())
    return ops.svgd_direction(x, score, lengthscale=lengthscale)


@pytest.mark.parametrize("peer", [*PEERS, "keops"])
@shapes([*SHAPES, (32_768, 2), *ODD_SHAPES])
def test_svgd_direction(measure, peer, n, d):
    if peer == "keops" and d > 64:
        pytest.skip("KeOps unrolls the columns")
    if peer in PEERS[1:] and n > 20_000:
        pytest.skip("the peer would hold several n x n matrices")

    def formula(xp, x, score):
        return peers.svgd_direction(xp, x, score, LENGTHSCALE)

    work = {"operations": 3 * n * n * d, "nbytes": 16 * n * d}
    run(measure, "svgd_direction", peer, n, d, direction, formula, **work)


@pytest.mark.parametrize("variant", ["median", "clustered"])
@shapes([*SHAPES, (32_768, 2), *ODD_SHAPES])
def test_svgd_direction_variants(measure, variant, n, d):
    ours = median_direction if variant == "median" else direction
    work = {"operations": 3 * n * n * d, "nbytes": 16 * n * d, "clustered": variant == "clustered"}
    run(measure, f"svgd_direction, {variant}", "fastbdl", n, d, ours, None, **work)


# Our call, the peers' formula, operations / (n^2 d), (n, d) arrays moved, (n, n) arrays moved.
OTHERS = {
    "squared_distances": (
        lambda x, _: ops.squared_distances(x),
        lambda xp, x, _: peers.squared_distances(xp, x),
        *(1, 1, 1),
    ),
    "squared_distances_xy": (ops.squared_distances, peers.squared_distances, 2, 2, 1),
    "median_lengthscale": (
        lambda x, _: ops.median_lengthscale(x),
        lambda xp, x, _: peers.median_lengthscale(xp, x),
        *(1, 1, 0),
    ),
    "rbf_kernel": (
        lambda x, _: ops.rbf_kernel(x, lengthscale=LENGTHSCALE),
        lambda xp, x, _: peers.rbf_kernel(xp, x, LENGTHSCALE)[0],
        *(1, 1, 1),
    ),
    "rbf_kernel_and_grad": (
        lambda x, _: ops.rbf_kernel_and_grad(x, lengthscale=LENGTHSCALE),
        lambda xp, x, _: peers.rbf_kernel_and_grad(xp, x, LENGTHSCALE),
        *(3, 3, 1),
    ),
    "kernel_stein_discrepancy": (
        lambda x, score: ops.kernel_stein_discrepancy(x, score, lengthscale=LENGTHSCALE),
        lambda xp, x, score: peers.kernel_stein_discrepancy(xp, x, score, LENGTHSCALE),
        *(4, 3, 0),
    ),
}
CDIST = {
    "squared_distances": lambda xp, x, _: torch.cdist(x, x).square_(),
    "squared_distances_xy": lambda xp, x, y: torch.cdist(x, y).square_(),
}
OTHER_CASES = [(name, peer) for name in OTHERS for peer in PEERS + ["cdist"] * (name in CDIST)]


@pytest.mark.parametrize(("name", "peer"), OTHER_CASES)
@shapes(SHAPES)
def test_other_ops(measure, name, peer, n, d):
    if (name, peer) == ("median_lengthscale", "jax") and n > 2000:
        pytest.skip("JAX's median sorts, which takes several times torch's")
    ours, formula, products, rows, matrices = OTHERS[name]
    work = {"operations": products * n * n * d, "nbytes": 4 * n * (rows * d + matrices * n)}
    run(measure, name, peer, n, d, ours, CDIST[name] if peer == "cdist" else formula, **work)


@lru_cache(1)
def upstream(n):
    return torch.randn(n, n)


@lru_cache(1)
def exact_gradient(op, n, d):
    x = inputs(n, d)[0].double().requires_grad_()
    return torch.autograd.grad(op(x, None), x, upstream(n).double())[0]


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize("name", ["squared_distances", "rbf_kernel"])
@shapes(SHAPES)
def test_backward(measure, name, peer, n, d):
    ours, formula, *_ = OTHERS[name]
    x, grad = inputs(n, d)[0], upstream(n)
    if peer == "fastbdl":
        call = peers.prepare_backward("eager", lambda _, x: ours(x, None), x, grad)
    else:
        call = peers.prepare_backward(peer, lambda xp, x: formula(xp, x, None), x, grad)
    measure(
        f"{name} backward {n} x {d}",
        peer,
        call,
        operations=2 * n * n * d,
        nbytes=4 * n * (2 * d + (2 if name == "rbf_kernel" else 1) * n),
        error=peers.error_against_float64(lambda: exact_gradient(ours, n, d)),
    )
