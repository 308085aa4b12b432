"""Shares, agreement, and failing together."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

from fastbdl.distributed import Ranks
from fastbdl.distributed.ranks import shares
from fastbdl.models.seeds import resolve_seed
from tests.distributed.pool import Died


@pytest.mark.parametrize("count", [0, 1, 2, 7, 2**70 + 1])
@pytest.mark.parametrize("parts", [1, 3, 8])
def test_shares_tile_the_range_evenly(count, parts):
    ranges = shares(count, parts)
    assert [0, *(each.stop for each in ranges)] == [*(each.start for each in ranges), count]
    sizes = [each.stop - each.start for each in ranges]
    assert len(sizes) == parts
    assert max(sizes) - min(sizes) <= 1


def _collectives(group, device):
    ranks = Ranks(group)
    rank, size = ranks.rank, ranks.size
    with ranks.together():
        for where in (device, "cpu"):
            total = ranks.sum(torch.tensor([[2**55 + rank, 1]] * 2, device=where).T)
            assert total[:, 0].tolist() == [2**55 * size + sum(range(size)), size]
            for dtype in (torch.bfloat16, torch.bool, torch.int16, torch.float64):
                rows = ranks.gather(torch.full((rank, 2), rank, device=where).to(dtype))
                expected = torch.arange(size).repeat_interleave(torch.arange(size)).to(dtype)
                assert rows.device.type == torch.device(where).type
                assert torch.equal(rows.cpu(), expected[:, None].expand(-1, 2))
        assert ranks.gather_objects("x" * rank) == ["x" * each for each in range(size)]
        assert ranks.gather_numbers(rank, 0.1) == [[each, 0.1] for each in range(size)]
        ranks.agree(name="a", value=float("nan"))
        torch.manual_seed(rank)
        return ranks.seed(None, resolve_seed), ranks.seed(2**64 - 1, resolve_seed)


def test_collectives_give_every_rank_the_same(pool):
    alone = _collectives(None, "cpu")
    assert pool.run(_collectives) == [alone] * pool.size
    assert alone[1] == 2**64 - 1


def _subgroup(group, device):
    inner = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        with pytest.raises(TypeError, match="that this process belongs to"):
            Ranks(inner)
        return None
    return Ranks(inner).rank, Ranks(inner).gather_objects(dist.get_rank())


def test_ranks_count_within_their_group(pools):
    assert pools(3).run(_subgroup) == [None, (0, [1, 2]), (1, [1, 2])]


def _fail_in_a_subgroup(group, device):
    inner = dist.new_group([1, 2])
    with Ranks(group).together():
        if dist.get_rank():
            with Ranks(inner).together():
                assert dist.get_rank() == 1, "no good"


def test_a_failure_in_a_subgroup_reaches_the_group_around_it(pools):
    assert all("no good" in error.message for error in pools(3).errors(_fail_in_a_subgroup))


def _disagree(group, device):
    ranks = Ranks(group)
    with ranks.together():
        ranks.agree(kernel="rbf", draws=10 + ranks.rank // 2)


def test_a_disagreement_names_the_setting_and_the_rank(pools):
    for error in pools(3).errors(_disagree):
        assert "ValueError" in error.kinds
        assert "draws must be the same on every rank, got 10 on rank 0 and 11 on rank 2" in (
            error.message
        )


def _fail(group, device, kind, place):
    ranks = Ranks(group)

    def reach(here):
        if here == place and ranks.rank == ranks.size - 1:
            raise kind("no good")

    with ranks.together():
        reach("start")
        with ranks.together():
            ranks.sum(torch.ones(3, device=device))
            reach("nested")
            ranks.gather(torch.ones(1000, device=device))
        reach("end")


@pytest.mark.parametrize(
    ("kind", "place"), [(ValueError, "start"), (TypeError, "nested"), (MemoryError, "end")]
)
def test_one_failure_raises_on_every_rank_and_the_group_lives_on(pool, kind, place):
    *others, own = pool.errors(_fail, kind, place)
    assert own.kinds[0] == kind.__name__
    assert f"rank {pool.size - 1}" in own.message
    for error in others:
        assert error.message == f"rank {pool.size - 1} failed with {kind.__name__}: no good"
        assert "RankError" in error.kinds
        assert (kind.__name__ in error.kinds) == (kind is not MemoryError)
    pool.run(_fail, kind, "nowhere")


def _diverge(group, device):
    ranks = Ranks(group)
    with ranks.together():
        (ranks.sum if ranks.rank else ranks.gather)(torch.ones(3, device=device))


def test_ranks_that_make_different_calls_are_told(pools):
    for error in pools(2).errors(_diverge):
        assert "the same calls in the same order" in error.message


def _die(group, device):
    ranks = Ranks(group)
    with ranks.together():
        ranks.gather_numbers(0)
        if ranks.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        ranks.sum(torch.ones(3, device=device))


def test_a_killed_rank_stops_the_others(mortal):
    first, killed, last = mortal.outcomes(_die)
    assert killed == Died(-signal.SIGKILL)
    assert "lost contact" in first.message
    assert "lost contact" in last.message
