"""Replay from CUDA graphs. With no GPU, a stand-in keeps a graph's rule: it writes where it did."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import fastbdl
from fastbdl.backends import graphs
from tests.gpu.pretend import DEVICE, Accelerator


@pytest.fixture
def captures(monkeypatch):
    """The calls that have been captured."""
    found, on_gpu, capture = [], torch.cuda.is_available(), graphs._capture

    def stand_in(call, _device):
        result = call()
        tensors = [result] if torch.is_tensor(result) else result
        for tensor in tensors:
            tensor.fill_(torch.nan)  # Capturing runs nothing.

        def replay():
            fresh = call()
            torch._foreach_copy_(tensors, [fresh] if torch.is_tensor(fresh) else fresh)

        return replay, result

    def recorded(call, device):
        found.append(call)
        return (capture if on_gpu else stand_in)(call, device)

    monkeypatch.setattr(graphs, "_capture", recorded)
    if not on_gpu:
        monkeypatch.setattr(graphs, "_can_capture", lambda _: True)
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
    monkeypatch.setattr(graphs, "_MOST_BYTES", 100)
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


def train(x):
    arguments = (x, x[:, :1]), nn.MSELoss(), 5, 4, nn.Linear, 3, 1
    return fastbdl.train_svgd(*arguments, batch_size=10, seed=0, progress=False).particles.flat


def test_train_svgd_replays_and_changes_no_bit(captures, where, monkeypatch):
    on_gpu = where.type == "cuda"
    backend = fastbdl.use_backend("triton" if on_gpu else "reference")
    with backend, nullcontext() if on_gpu else Accelerator():
        x = torch.randn(20, 3, device=where if on_gpu else DEVICE)
        replayed = train(x)
        assert len(captures) == 2  # the gradient and the direction
        monkeypatch.setattr(graphs, "_can_capture", lambda _: False)
        assert torch.equal(train(x), replayed)
