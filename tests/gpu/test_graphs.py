"""Replay from CUDA graphs. With no GPU, a stand-in keeps a graph's rule: it writes where it did."""

import math
import warnings
from contextlib import contextmanager, nullcontext
from itertools import count

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import fastbdl
from fastbdl.backends import graphs
from fastbdl.svgd import NonFiniteError, sprint
from fastbdl.svgd.stepper import Stepper
from tests.gpu.pretend import DEVICE, Accelerator
from tests.gpu.test_cuda import sync_debug_mode


@pytest.fixture
def captures(monkeypatch):
    """The calls that have been captured."""
    found, on_gpu, capture = [], torch.cuda.is_available(), graphs._capture

    def stand_in(call, _device):
        # Capturing runs nothing, and the first replay follows at once.
        result, replays = call(), count()
        tensors = [result] if torch.is_tensor(result) else result

        def replay():
            if next(replays):
                fresh = call()
                torch._foreach_copy_(tensors, [fresh] if torch.is_tensor(fresh) else fresh)

        return replay, result

    def recorded(call, device):
        found.append(call)
        return (capture if on_gpu else stand_in)(call, device)

    monkeypatch.setattr(graphs, "_capture", recorded)
    if not on_gpu:
        monkeypatch.setattr(graphs, "can_capture", lambda _: True)
    return found


@pytest.fixture
def where():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def scaled(x, factor):
    return x * factor, x + factor


def test_each_kind_of_call_has_a_graph_and_results_are_kept(captures, where):
    kinds = [(3, 2), (4, 2), (3, 5)] * 6
    calls = [(torch.randn(size, device=where), factor) for size, factor in kinds]
    with graphs.replaying():
        results = [graphs.replayed(scaled, *call) for call in calls]
    torch.testing.assert_close(results, [scaled(*call) for call in calls], rtol=0, atol=0)
    assert len(captures) == 3


def test_what_is_not_captured(captures, where, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_BYTES", 100)
    small, large = torch.ones(3, device=where), torch.ones(30, device=where)
    for _ in range(6):
        graphs.replayed(scaled, small, 2)
    with graphs.replaying():
        for _ in range(6):
            graphs.replayed(scaled, large, 2)
        assert not captures
        for factor in list(range(20)) * 6:
            graphs.replayed(scaled, small, factor)
    assert len(captures) == graphs._MOST_GRAPHS


@contextmanager
def accelerator():
    """Gives a GPU or a pretended one, and the pretended one's list of waits."""
    on_gpu = torch.cuda.is_available()
    with (
        fastbdl.use_backend("triton" if on_gpu else "reference"),
        nullcontext() if on_gpu else Accelerator() as pretence,
    ):
        yield (torch.device("cuda"), []) if on_gpu else (DEVICE, pretence.waits)


def network(outputs):
    return nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, outputs))


def train(data, loss_fn=None, epochs=8, outputs=1, **options):
    options = {"seed": 0, "progress": False, "lr": 0.01} | options
    fit = fastbdl.train_svgd(data, loss_fn or nn.MSELoss(), epochs, 4, network, outputs, **options)
    return fit.particles.flat.cpu(), fit.noise_std is None or fit.noise_std.cpu(), fit.history


def assert_as_step_by_step(monkeypatch, run):
    replayed = run()
    with monkeypatch.context() as patch:
        patch.setattr(graphs, "can_capture", lambda _: False)
        torch.testing.assert_close(replayed, run(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 7},
        {"batch_size": 10, "lengthscale": 3.0, "kernel": "imq"},
        {"batch_size": 20, "kernel": None},
        {
            "batch_size": 5,
            "loss_fn": fastbdl.GaussianLikelihood(),
            "prior": fastbdl.HierarchicalPrior(),
        },
        {"batch_size": 10, "optimizer": torch.optim.RMSprop},
        {"batch_size": 10, "loss_fn": nn.L1Loss()},
    ],
    ids=["odd", "fixed", "whole", "learnt precisions", "own optimizer", "no kernel for the loss"],
)
def test_train_svgd_replays_and_changes_no_bit(captures, monkeypatch, options):
    monkeypatch.setattr(sprint, "_GRAPH_STEPS", 3)
    monkeypatch.setattr(sprint, "_SPRINT_STEPS", 10)
    with accelerator() as (device, _):
        x = torch.randn(20, 3, device=device)
        assert_as_step_by_step(monkeypatch, lambda: train((x, x[:, 0]), **options))
    assert captures


def test_a_loader_on_the_host_with_its_own_generator(captures, monkeypatch):
    rows = TensorDataset(torch.randn(20, 3).double(), torch.randint(3, (20,), dtype=torch.uint8))
    loader = DataLoader(rows, 8, shuffle=True, generator=torch.Generator().manual_seed(1))
    with accelerator() as (device, _):
        assert_as_step_by_step(
            monkeypatch, lambda: train(loader, nn.CrossEntropyLoss(), outputs=3, device=device)
        )


def test_a_subset_of_rows_on_the_device(captures, monkeypatch):
    with accelerator() as (device, _):
        x = torch.randn(20, 3, device=device)
        rows = Subset(TensorDataset(x, x[:, 0]), range(3, 20, 2))
        assert_as_step_by_step(monkeypatch, lambda: train(rows, batch_size=3))


def test_more_steps_add_no_waits(captures, where):
    counts = []
    for epochs in (4, 20):
        with accelerator() as (device, waits), warnings.catch_warnings(record=True) as stalls:
            warnings.simplefilter("always")
            x = torch.randn(20, 3, device=device)
            with sync_debug_mode("warn") if where.type == "cuda" else nullcontext():
                # The reference backend, which stands in for Triton, waits within its SVGD kernel.
                kernel = "rbf" if where.type == "cuda" else None
                train((x, x[:, 0]), epochs=epochs, batch_size=10, kernel=kernel)
            counts.append(len(waits) + len(stalls))
    assert 0 < counts[1] <= counts[0]


def test_a_fault_within_a_sprint_is_named_and_the_last_good_state_kept(captures, monkeypatch):
    factors = Stepper.factors
    monkeypatch.setattr(
        Stepper,
        "factors",
        lambda self, step: (math.inf, 1.0) if step == 10 else factors(self, step),
    )

    def fail():
        with pytest.raises(NonFiniteError) as caught:
            train((x, x[:, 0]), batch_size=7)
        assert caught.value.step == 11
        return caught.value.last_good.particles.flat.cpu(), caught.value.last_good.history

    with accelerator() as (device, _):
        x = torch.randn(20, 3, device=device)
        assert_as_step_by_step(monkeypatch, fail)


def test_a_run_that_sprints_is_extended_from_its_checkpoint(captures, tmp_path):
    with accelerator() as (device, _):
        x = torch.randn(20, 3, device=device)
        data, path = (x, x[:, 0]), tmp_path / "run.pt"
        train(data, epochs=7, batch_size=7, checkpoint=path)
        resumed = train(data, epochs=12, batch_size=7, checkpoint=path)
        torch.testing.assert_close(resumed, train(data, epochs=12, batch_size=7), rtol=0, atol=0)
