"""A sharded run resumes on any number of ranks, whenever a rank was stopped."""

import os
import signal
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import count
from unittest.mock import patch

import pytest
import torch

from fastbdl import sample_svgd
from fastbdl.distributed import Ranks, checkpoints
from fastbdl.models.storage import Checkpoint
from fastbdl.svgd import pieces
from fastbdl.svgd.resuming import Resumer
from fastbdl.svgd.stepper import Stepper
from tests.distributed.pool import DEVICE, SIZES, Died
from tests.distributed.runs import assert_alike, log_prob, outcome, own, train


class Stop(Exception):
    pass


@contextmanager
def saving_always(steps_allowed=99):
    """Gives the steps that were taken. The step after those allowed raises."""
    advance, taken = Stepper.advance, []

    def limited(self, score):
        if self.kernel.name is None:  # the trial of the optimizer, which is no step of the run
            return advance(self, score)
        if len(taken) == steps_allowed:
            raise Stop
        taken.append(self.step)
        advance(self, score)

    with ExitStack() as stack:
        stack.enter_context(patch.object(Stepper, "advance", limited))
        stack.enter_context(patch.object(Checkpoint, "due", lambda _: True))
        stack.enter_context(patch.object(Resumer, "_SPACING", 0))
        stack.enter_context(patch.object(pieces, "_MOST_BYTES", 100))
        yield taken


def _train_some(group, device, name, path, steps):
    with saving_always(steps) as taken, pytest.raises(Stop):
        train(group, device, name, checkpoint=path)
    return taken


def _finish(group, device, name, path, **changes):
    with saving_always() as taken, patch.object(Checkpoint, "due", lambda _: False):
        return taken, outcome(train(group, device, name, checkpoint=path, **changes))


@pytest.mark.parametrize(
    "name",
    [
        *("fewer particles than ranks", "torch's optimizer"),
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("learnt precisions", "state", "one each")
        ),
    ],
)
def test_a_run_moves_between_numbers_of_ranks(pools, name, tmp_path):
    path, small, large = tmp_path / "run.pt", pools(SIZES[0]), pools(SIZES[-1])
    assert _train_some(None, DEVICE, name, path, 2) == [0, 1]
    assert large.run(_train_some, name, path, 2)[0] == [2, 3]
    assert _train_some(None, DEVICE, name, path, 5) == [4, 5, 6, 7, 8]
    assert list(tmp_path.iterdir()) == [path]
    assert large.run(_train_some, name, path, 1)[0] == [9]
    taken, result = small.run(_finish, name, path)[-1]
    assert taken == [10, 11]
    assert_alike(result, outcome(train(None, DEVICE, name)))
    longer = large.run(_finish, name, path, epochs=4)[-1][1]
    assert_alike(longer, outcome(train(None, DEVICE, name, epochs=4)))
    assert len(list((tmp_path / "run.pt.fastbdl-shards").iterdir())) <= 2


def _sample(group, device, path, steps, sizes=(1, 0, 2), shift=0):
    x0 = own(group, torch.arange(14.0, device=device).view(7, 2).sin() + shift, sizes)
    x = sample_svgd(log_prob, x0, steps, checkpoint=path, group=group, optimizer=torch.optim.Adam)
    return Ranks(group).gather(x).cpu()


def test_a_sampler_is_extended_in_other_shards(pools, largest, tmp_path):
    path = tmp_path / "run.pt"
    largest.run(_sample, path, 6)
    pools(SIZES[0]).run(_sample, path, 9, (1, 1))
    assert_alike(largest.run(_sample, path, 12, (3, 1, 0))[0], _sample(None, DEVICE, None, 12))
    for error in largest.errors(_sample, path, 12, shift=1e-5):
        assert "belongs to another run: x0" in error.message


def _be_killed(group, device, path, victim, moment):
    """A rank dies part way through a file of the fourth save, or else after the first epoch."""
    owner, name = {"shard": (checkpoints, "write"), "file": (Checkpoint, "save")}.get(
        moment, (Stepper, "end_period")
    )
    original, calls = getattr(owner, name), count(1)

    def fatal(*args):
        if Ranks(group).rank == victim and next(calls) == (1 if moment == "step" else 4):
            os.fsync = lambda file: [os.ftruncate(file, 9), os.kill(os.getpid(), signal.SIGKILL)]
            if moment == "step":
                os.kill(os.getpid(), signal.SIGKILL)
        return original(*args)

    with saving_always(), patch.object(owner, name, fatal):
        train(group, device, checkpoint=path, seed=None)


@pytest.mark.parametrize(
    ("victim", "moment", "step"), [(1, "shard", 2), (0, "file", 2), (2, "step", 3)]
)
def test_a_killed_rank_leaves_a_whole_checkpoint(mortal, pools, victim, moment, step, tmp_path):
    path = tmp_path / "run.pt"
    outcomes = mortal.outcomes(_be_killed, path, victim, moment)
    assert outcomes.pop(victim) == Died(-signal.SIGKILL)
    assert all("lost contact" in error.message for error in outcomes)
    seed = torch.load(path, weights_only=True)["settings"]["seed"]
    taken, result = pools(2).run(_finish, "fused", path, seed=None)[0]
    assert taken[0] == step
    assert_alike(result, outcome(train(None, DEVICE, seed=seed)))


def _files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _flip_a_weight(path):
    place, entry = torch.load(path, weights_only=True)["state"]["latest"]["pieces"]["x"][-1][2]
    folder = path.with_name("run.pt.fastbdl-shards") / place
    (file,) = folder.glob("*.distcp")
    row = checkpoints.read(folder, entry)[0].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(row, bytes(4) + row[4:]))


def _truncate(path):
    for file in path.parent.rglob("0/*.distcp"):
        file.write_bytes(file.read_bytes()[:500])


def _next_version(path):
    torch.save(torch.load(path, weights_only=True) | {"version": 2}, path)


@pytest.mark.parametrize(
    ("damage", "changes", "message"),
    [
        (_flip_a_weight, {}, "wrong checksum"),
        (_truncate, {}, "truncated"),
        (_next_version, {}, "format version 2"),
        (lambda _: None, {"num_particles": 6}, "num_particles was 5"),
    ],
)
def test_a_bad_checkpoint_is_refused_on_every_rank_and_kept(
    largest, damage, changes, message, tmp_path
):
    path = tmp_path / "run.pt"
    largest.run(_finish, "fused", path)
    damage(path)
    before = _files(tmp_path)
    for error in largest.errors(_finish, "fused", path, **changes):
        assert "ValueError" in error.kinds
        assert message in error.message
    assert _files(tmp_path) == before


def _apart(group, device, folder):
    train(group, device, checkpoint=folder / f"{Ranks(group).rank}.pt")


def test_ranks_must_share_the_path(pools, tmp_path):
    for error in pools(2).errors(_apart, tmp_path):
        assert "a file system that all ranks share" in error.message


def _start_beside_old_shards(group, device, path):
    with pytest.warns(match="leaves alone") if Ranks(group).rank == 0 else nullcontext():
        _finish(group, device, "fused", path, lr=0.1)


def test_a_run_removes_no_files_but_its_own(pools, tmp_path):
    pool, path, kept = pools(SIZES[0]), tmp_path / "run.pt", tmp_path / "kept.pt"
    folder = tmp_path / "run.pt.fastbdl-shards"
    result = pool.run(_finish, "fused", path)[0][1]
    (folder / "notes.txt").write_text("lr 0.01")
    path.rename(kept)
    before = _files(folder)
    for error in pool.errors(_finish, "fused", kept):
        assert "copy that folder with the file" in error.message
    pool.run(_start_beside_old_shards, path)
    _finish(None, DEVICE, "fused", path, lr=0.1)
    assert _files(folder) == before
    folder.rename(tmp_path / "kept.pt.fastbdl-shards")
    taken, resumed = pool.run(_finish, "fused", kept)[0]
    assert taken == []
    assert_alike(resumed, result)
