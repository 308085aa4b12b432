"""The sharded direction against float64, by each method and on every kind of shard."""

import math
from contextlib import ExitStack
from itertools import combinations, product
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from fastbdl import distributed, ops
from fastbdl.distributed import Ranks, columns, median, ring, rows, stein
from fastbdl.distributed.shards import Shards
from tests.distributed.pool import SIZES
from tests.memory import peak_growth
from tests.ops import clouds, truth

# The method that each shape gets, once nothing is small enough to be gathered.
SHAPES = {"columns": (23, 700), "rows": (150, 2), "wide rows": (150, 45)}
SPLITS = {"even": (1, 1, 1), "uneven": (1, 9, 4), "empty": (0, 3, 1), "one": (1, 0, 0)}


def own_rows(ranks, n, split="uneven"):
    weights = torch.tensor([0, *(SPLITS[split] * 3)[: ranks.size]]).cumsum(0)
    ends = (weights * n // weights[-1]).tolist() if weights[-1] else [0, n]
    return slice(ends[ranks.rank], ends[ranks.rank + 1])


def small_limits():
    """Makes small inputs take the paths of large ones."""
    stack = ExitStack()
    for module, name, value in (
        (stein, "_GATHERED_ON_CPU", (0, 0)),
        (stein, "_GATHERED_ON_GPU", (0, 0)),
        (columns, "_CHUNK_ON_CPU", 1),
        (columns, "_CHUNK_ON_GPU", 1),
        (columns, "_FLOAT32_TERMS", 3),
        (rows, "_REPEATED_RANKS", 0),
        (ring, "_VISITING", 1),
        (median, "_TILE_BYTES", 4 * 50**2),
    ):
        stack.enter_context(patch.object(module, name, value))
    return stack


def sharded(group, device, x, score, split="uneven", **options):
    """The whole direction, from each rank's call on its own rows."""
    ranks = Ranks(group)
    own = own_rows(ranks, len(x), split)
    result = distributed.svgd_direction(
        x[own].to(device), score[own].to(device), group=group, **options
    )
    assert (result.shape, result.dtype, result.device) == (x[own].shape, x.dtype, device)
    return ranks.gather(result).cpu()


def _contract(group, device, n, d):
    splits = list(SPLITS)
    for i, cloud in enumerate(clouds.ALL):
        x, score = cloud(n, d), torch.randn(n, d)
        for j, (kernel, lengthscale) in enumerate([("rbf", "median"), ("imq", 1.0), ("rbf", 1.0)]):
            options = {"kernel": kernel, "lengthscale": lengthscale}
            with small_limits():
                result = sharded(group, device, x, score, splits[(i + j) % 4], **options)
            scale = truth.median_lengthscale(x) if lengthscale == "median" else lengthscale
            error = truth.direction_error(result, x, score, scale, kernel)
            assert error <= 2e-5, (cloud.__name__, options, error)


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        *(("columns", SIZES[0]), ("rows", SIZES[0]), ("wide rows", SIZES[-1])),
        *(pytest.param(shape, 4, marks=pytest.mark.slow) for shape in SHAPES),
    ],
)
def test_the_accuracy_contract(pools, shape, size):
    pools(size).run(_contract, *SHAPES[shape])


def _as_one_process(group, device):
    for n, d in [(1, 1), (2, 3), (40, 70), (1, 140_000), (2, 70_000), (4200, 3), (1200, 120)]:
        x, score = torch.randn(d, n).T, torch.randn(n, 2 * d)[:, ::2]
        expected = ops.svgd_direction(x, score)
        result = sharded(group, device, x, score)
        assert (result - expected).norm() <= 1e-5 * expected.norm(), (n, d)


def test_results_match_one_process(pool):
    pool.run(_as_one_process)


def _types(group, device, n, d):
    tolerances = {torch.float64: 1e-12, torch.float16: 1e-3, torch.bfloat16: 1e-2}
    for dtype, tolerance in tolerances.items():
        x, score = clouds.offset(n, d, 10).to(dtype), torch.randn(n, d).to(dtype)
        with small_limits(), torch.autocast(device.type, enabled=dtype == torch.bfloat16):
            result = sharded(group, device, x, score, "empty")
        assert truth.direction_error(result, x, score, truth.median_lengthscale(x)) <= tolerance


@pytest.mark.parametrize("shape", SHAPES)
def test_half_and_double_precision(largest, shape):
    largest.run(_types, *SHAPES[shape])


def _degenerate(group, device, n, d):
    score = torch.randn(n, d)
    with small_limits():
        for distinct in (0, n // 4):
            x = torch.ones(n, d)
            x[:distinct] = torch.randn(distinct, d)
            result = sharded(group, device, x, score)
            assert truth.direction_error(result, x, score, truth.median_lengthscale(x)) <= 1e-5
        for bad, lengthscale, m in product((math.nan, math.inf, 1e30), ("median", 1.0), (n, 1)):
            if m == 1 and (bad == 1e30 or d < 64 * 3):
                continue
            x = torch.randn(m, d)
            x[-1, -1] = bad
            assert sharded(group, device, x, score[:m], lengthscale=lengthscale).isnan().all()
        x = torch.zeros(n, d)
        x[:, -1] = torch.arange(n) * 1e-30
        with pytest.raises(ValueError, match="rescale them"):
            sharded(group, device, x, score)


@pytest.mark.parametrize("shape", SHAPES)
def test_equal_rows_and_rows_that_are_not_finite(largest, shape):
    largest.run(_degenerate, *SHAPES[shape])


def _medians(group, device, fault):
    """On whole numbers, whose squared distances have no rounding."""
    ranks = Ranks(group)
    faults = {
        None: ("_MOST_KEPT", median._MOST_KEPT),
        "keys not kept": ("_MOST_KEPT", 10),
        "bracket too low": ("_sample", lambda ring, _: ring.x.new_zeros(100)),
        "bracket too high": ("_sample", lambda ring, _: ring.x.new_full((100,), 1e9)),
    }
    mostly_equal = torch.randint(99, (200, 3)) * (torch.rand(200, 1) < 0.2)
    gap = torch.tensor([[0], [1], [3], [1000]])  # The middle two are far apart.
    inputs = torch.randint(2000, (702, 2)), torch.randint(3, (300, 2)), mostly_equal, gap, gap[:2]
    with small_limits(), patch.object(median, *faults[fault]), ranks.together():
        for whole, dtype in product(inputs, (torch.float32, torch.float64)):
            x = whole[own_rows(ranks, len(whole))].to(device, dtype)
            found = median.median_distance(ring.Ring(Shards.holding(ranks, len(x)), x))
            expected = truth.median_lengthscale(whole) * math.sqrt(2 * math.log(len(whole)))
            assert math.isclose(found, expected, rel_tol=1e-12), (whole.shape, dtype)


@pytest.mark.parametrize("fault", [None, "keys not kept", "bracket too low", "bracket too high"])
def test_the_median_is_exact(pools, largest, fault):
    (largest if fault else pools(min(2, largest.size))).run(_medians, fault)


@pytest.mark.parametrize("counts", [(3,), (2, 3), (2, 0, 5, 1), (3,) * 5, (1, 4, 0, 2, 3, 3)])
def test_the_ring_takes_each_pair_once(counts):
    size = len(counts)
    held = [range(sum(counts[:rank]), sum(counts[: rank + 1])) for rank in range(size)]
    pairs = [pair for own in held for pair in combinations(own, 2)]
    visits = [
        ring.Visit(Shards(SimpleNamespace(rank=rank, size=size), counts), range(1, size // 2 + 1))
        for rank in range(size)
    ]
    for rank, visit in enumerate(visits):
        assert visit._received == [other._sent[rank] for other in visits]
        visitors = [
            i for own, other in zip(held, visits, strict=True) for i in own[other._lent[rank]]
        ]
        for own, theirs in visit.blocks:
            pairs += [tuple(sorted(pair)) for pair in product(held[rank][own], visitors[theirs])]
    assert sorted(pairs) == list(combinations(range(sum(counts)), 2))


def _shapes_in_turn(group, device):
    for n, d in [(3000, 2), (500, 150), (16, 100_000)]:
        x, score = clouds.clusters(n, d), torch.randn(n, d)
        for limits in (ExitStack, small_limits):
            with limits():
                result = sharded(group, device, x, score, "even")
            scale = truth.median_lengthscale(x)
            assert truth.direction_error(result, x, score, scale, rows=slice(0, n, 7)) <= 2e-5


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 5, 6])
def test_longer_rings(pools, size):
    pools(size).run(_shapes_in_turn)
    pools(size).close()


def _bad_input(group, device, change):
    ranks = Ranks(group)
    arguments = {"x": torch.randn(4, 3, device=device), "score": torch.randn(4, 3, device=device)}
    if ranks.rank == 1:
        arguments |= {k: v.to(device) if torch.is_tensor(v) else v for k, v in change.items()}
    distributed.svgd_direction(**arguments)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"score": torch.ones(4, 2)}, "ValueError", "score must have x's shape"),
        ({"x": [1.0]}, "TypeError", "x must be a torch.Tensor"),
        ({"lengthscale": torch.tensor(-1.0)}, "ValueError", "lengthscale must be positive"),
        ({"lengthscale": 2.0}, "ValueError", "lengthscale must be the same"),
        ({"kernel": "imq"}, "ValueError", "kernel must be the same"),
        ({"x": torch.ones(1, 2), "score": torch.ones(1, 2)}, "ValueError", "columns must be the"),
        (dict.fromkeys(["x", "score"], torch.ones(4, 3).half()), "ValueError", "dtype must be"),
    ],
)
def test_bad_input_on_one_rank_raises_on_all(pools, change, kind, message):
    for error in pools(3).errors(_bad_input, change):
        assert kind in error.kinds
        assert message in error.message
        assert "rank 1" in error.message


def _refusals(group, device):
    with pytest.raises(ValueError, match="a row on some rank"):
        distributed.svgd_direction(*torch.ones(2, 0, 3, device=device))
    x = torch.randn(3, 2, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="no derivative"):
        (distributed.svgd_direction(x, -x) + x).sum().backward()


def test_no_particles_and_derivatives_are_refused(largest):
    largest.run(_refusals)


def test_a_forgotten_process_group_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="init_process_group"):
        distributed.svgd_direction(torch.ones(2, 1), torch.ones(2, 1))


def _growth(group, device, n, d):
    """Peak memory, inputs and result included, over the size of the whole x."""
    with peak_growth() as growth:
        x, score = torch.randn(2, len(Ranks(group).share(n)), d)
        distributed.svgd_direction(x, score, group=group)
    return growth() / (4 * n * d)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "d", "copies"), [(24, 4_000_000, 3.1), (6000, 6000, 10)])
def test_memory_falls_with_the_ranks(pools, n, d, copies):
    buffers = 4 * 2 * columns._CHUNK_ON_CPU / (n * d)  # four, each of under two chunks' values
    for size in (2, 6):
        assert max(pools(size).run(_growth, n, d)) <= copies / size + buffers
        pools(size).close()
