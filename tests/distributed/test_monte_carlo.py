"""Error counts and certificates on several ranks equal one process's exactly."""

from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastbdl import GaussianPosterior
from fastbdl.models import estimators
from fastbdl.models.storage import Checkpoint
from fastbdl.pacbayes import Prior, certification
from tests.models.zoo import Net
from tests.pacbayes.problems import certify, halfspace, mlp, normalised

MODELS = {
    "chain": mlp,
    "not a chain": normalised,
    "draws its own noise": lambda: Net(lambda m, x: F.dropout(m.a(x)), a=nn.Linear(5, 2)),
}


def _problem(device, name="chain"):
    prior = Prior.at_init(lambda: MODELS[name]().to(device), seed=0)
    return GaussianPosterior(prior.module(), 0.3), prior, halfspace(50)


def _small_pieces():
    budgets = {"_PIECE_WORK": {}, "_ACCELERATOR_PIECE_WORK": 20_000, "_LEAST_ROWS": 16}
    return patch.multiple(estimators, **budgets)


def _everything(group, device, name):
    q, prior, data = _problem(device, name)
    with _small_pieces(), patch.object(certification, "_SLACK", 0.1):
        with patch.object(certification, "_PILOT", 100):
            certificate = certify(q, prior, data, passes=None, group=group)
        return (
            q.count_errors(data, 17, seed=1, first_draw=3, group=group).tolist(),
            q.count_errors(data, 0, seed=1, group=group).tolist(),
            q.estimate_error(data, 15, seed=1, group=group),
            q.estimate_error(data, 3, seed=1, block_rows=30, group=group),
            certificate,
        )


def _alone_and_together(group, device, name):
    return _everything(None, device, name), _everything(group, device, name)


@pytest.mark.parametrize("name", MODELS)
def test_every_rank_gets_the_result_of_one_process(largest, name):
    for alone, together in largest.run(_alone_and_together, name):
        assert together == alone


def _scored(group, device, kernel, block_rows):
    q, _, data = _problem(device)
    estimate = partial(q.estimate_error, data, 40, seed=1, block_rows=block_rows)
    whole = estimate(), estimate(group=group)
    count = getattr(estimators.errors, kernel)
    with _small_pieces(), patch.object(estimators.errors, kernel, wraps=count) as spy:
        assert estimate(group=group) == whole[0] == whole[1]
    return sum(len(call.args[2]) * call.args[5] for call in spy.call_args_list)


@pytest.mark.parametrize(("kernel", "block_rows"), [("count_row_errors", 1), ("count_errors", 50)])
def test_each_sample_is_scored_on_one_rank(pool, kernel, block_rows):
    samples = pool.run(_scored, kernel, block_rows)
    assert sum(samples) == 50 * 40
    assert min(samples) > 0.7 * max(samples)


def _cut_differently(group, device):
    q, _, data = _problem(device)
    with _small_pieces() if group.rank() else nullcontext():
        q.estimate_error(data, 40, seed=1, group=group)


def test_ranks_that_divide_the_work_differently_are_refused(largest):
    if largest.size == 1:
        pytest.skip("one rank agrees with itself")
    assert all("kind of device" in error.message for error in largest.errors(_cut_differently))


def _unseeded(group, device):
    q, prior, data = _problem(device)
    results = []
    for seed, each in ((group.rank(), group), (0, None)):
        torch.manual_seed(seed)
        counts = q.count_errors(data, 5, group=each).tolist()
        error = q.estimate_error(data, group=each)
        results.append((counts, error, certify(q, prior, data, seed=None, group=each)))
    return results


def test_without_a_seed_rank_0_draws_it(pool):
    for together, alone in pool.run(_unseeded):
        assert together == alone


def _last_rank_differs(group, device, call, what):
    q, prior, (x, y) = _problem(device)
    options = {"seed": 0, "group": group} | {"draws" if call == "count_errors" else "passes": 3}
    if group.rank() == group.size() - 1:
        {
            "posterior": lambda: q.log_std.data[7].add_(1e-3),
            "data": lambda: x[49, 4].add_(1e-3),
            "labels": lambda: y[49].fill_(2),
            "seed": lambda: options.update(seed=None),
            "at least": lambda: options.update({key: -1 for key in options if key[-1] == "s"}),
        }[what]()
    if call == "certify":
        return certify(q, prior, (x, y), **options)
    return getattr(q, call)((x, y), **options)


@pytest.mark.parametrize("call", ["count_errors", "estimate_error", "certify"])
def test_one_rank_with_other_or_bad_input_stops_all(largest, call):
    if largest.size == 1:
        pytest.skip("one rank agrees with itself")
    for what in ("posterior", "data", "labels", "seed", "at least"):
        for error in largest.errors(_last_rank_differs, call, what):
            assert ("data" if what == "labels" else what) in error.message


def _stopped(group, device, path):
    save, saves = Checkpoint.save, []

    def save_twice(self, state):
        save(self, state)
        saves.append(state)
        if len(saves) == 2:
            raise OSError("stopped")

    with _small_pieces(), patch.multiple(Checkpoint, save=save_twice, due=lambda _: True):
        certify(*_problem(device), passes=40, seed=None, checkpoint=path, group=group)


def _resumed(group, device, path):
    with _small_pieces():
        resumed = certify(*_problem(device), passes=40, seed=None, checkpoint=path, group=group)
        return resumed, certify(*_problem(device), passes=40, seed=resumed.seed)


def test_a_checkpoint_resumes_on_fewer_ranks(largest, pools, tmp_path):
    assert all("stopped" in error.message for error in largest.errors(_stopped, tmp_path / "run"))
    state = Checkpoint(tmp_path / "run", "certificate checkpoint").state
    assert state["done"] == 2 * largest.size
    for resumed, unbroken in pools(min(2, largest.size)).run(_resumed, tmp_path / "run"):
        assert resumed == unbroken
