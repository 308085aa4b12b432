"""The kernel ops name what is wrong before a kernel runs."""

import math
from types import SimpleNamespace

import pytest
import torch

from fastbdl import ops

X = torch.arange(12.0).view(4, 3)
BUFFER = torch.arange(40.0)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X.numpy()}, TypeError, "x must be a torch.Tensor, got ndarray"),
        ({"x": X.long()}, TypeError, "x must be float16.*got torch.int64"),
        ({"x": X.to_sparse()}, TypeError, "x must be a dense tensor"),
        ({"x": X[0]}, ValueError, r"x must have shape \(n, d\), got \(3,\)"),
        ({"x": X[:0], "score": X[:0]}, ValueError, "x must have a row"),
        ({"x": X * 1e-30}, ValueError, "median rule's lengthscale must be between"),
        ({"score": X[:3]}, ValueError, r"score must have x's shape, \(4, 3\), got \(3, 3\)"),
        ({"score": X.double()}, TypeError, "score must have x's dtype"),
        ({"score": X.to("meta")}, ValueError, "score must be on x's device"),
        ({"kernel": "laplace"}, ValueError, "kernel must be one of.*'laplace'"),
        ({"lengthscale": "mean"}, ValueError, "lengthscale must be.*'mean'"),
        ({"lengthscale": None}, TypeError, "lengthscale must be a number"),
        ({"lengthscale": True}, TypeError, "lengthscale must be a number"),
        ({"lengthscale": 0}, ValueError, "lengthscale must be positive"),
        ({"lengthscale": math.nan}, ValueError, "lengthscale must be positive"),
        ({"lengthscale": math.inf}, ValueError, "lengthscale must be positive"),
        ({"lengthscale": 1e-30}, ValueError, "lengthscale must be between"),
        ({"lengthscale": torch.tensor(-1.0)}, ValueError, "lengthscale must be positive"),
        ({"lengthscale": torch.ones(3)}, ValueError, "lengthscale must hold one number"),
    ],
)
@pytest.mark.parametrize("op", [ops.svgd_direction, ops.kernel_stein_discrepancy])
def test_bad_arguments(op, changes, error, message):
    with pytest.raises(error, match=message):
        op(**({"x": X, "score": -X} | changes))


@pytest.mark.parametrize(
    ("y", "error", "message"),
    [
        (X[:, :2], ValueError, "y must have x's 3 columns"),
        (X.half(), TypeError, "y must have x's dtype"),
        (X[None], ValueError, r"y must have shape \(m, d\)"),
    ],
)
@pytest.mark.parametrize("op", [ops.squared_distances, ops.rbf_kernel])
def test_bad_second_set(op, y, error, message):
    with pytest.raises(error, match=message):
        op(X, y)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (BUFFER[:12].view(4, 3), "share memory with x"),
        (BUFFER[23:35].view(4, 3), "share memory with score"),
        (BUFFER[11:35:2].view(3, 4).T, "share memory with x"),
        (torch.empty(3, 4), "out must have x's shape"),
    ],
)
def test_bad_out_leaves_the_inputs_alone(out, message):
    x, score = BUFFER[:24].view(2, 4, 3)
    with pytest.raises(ValueError, match=message):
        ops.svgd_direction(x, score, out=out)
    assert torch.equal(BUFFER, torch.arange(40.0))


@pytest.mark.parametrize("op", [ops.squared_distances, ops.rbf_kernel, ops.rbf_kernel_and_grad])
def test_a_matrix_that_cannot_fit_is_refused(op):
    with pytest.raises(ValueError, match=r"3,000,000 x 3,000,000 .*svgd_direction"):
        op(torch.zeros(3 * 10**6, 1))


def test_a_backward_pass_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**8))
    x = torch.randn(2000, 1, requires_grad=True)
    discrepancy = ops.kernel_stein_discrepancy(x, -x)
    with pytest.raises(ValueError, match="need no gradient"):
        discrepancy.backward()


@pytest.mark.parametrize(
    ("listing", "folder", "name", "usage"),
    [
        ("0::/\n", "", "memory.max", "anon"),
        ("0::/job/step\n", "job", "memory.max", "anon"),
        ("5:cpu:/\n4:memory:/docker/abc\n0::/\n", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_containers_memory_limit_counts(monkeypatch, tmp_path, listing, folder, name, usage):
    monkeypatch.setattr("fastbdl.ops.memory._OWN_GROUPS", tmp_path / "listing")
    monkeypatch.setattr("fastbdl.ops.memory._GROUPS", tmp_path)
    (tmp_path / "listing").write_text(listing)
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / folder).mkdir(exist_ok=True)
    (tmp_path / folder / name).write_text("500000000\n")
    (tmp_path / folder / "memory.stat").write_text(f"file 100000000\n{usage} 300000000\n")
    with pytest.raises(ValueError, match=r"needs 0\.4 GB .* 0\.2 GB are free"):
        ops.squared_distances(torch.zeros(10_000, 1))
