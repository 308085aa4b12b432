"""The kernel ops at large sizes, on several threads, and when interrupted."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fastbdl
from fastbdl import ops
from fastbdl.backends import native
from tests.memory import peak_growth
from tests.ops import clouds, truth

MB = 2**20
slow = pytest.mark.slow
needs_native = pytest.mark.skipif(not native.isas(), reason="the native module is not built")


def everything(x, score):
    x = x.clone().requires_grad_()
    matrix = ops.rbf_kernel(x)
    return [
        matrix,
        *torch.autograd.grad(matrix, x, matrix.detach()),
        ops.svgd_direction(x, score),
        ops.kernel_stein_discrepancy(x, score),
    ]


def same_bits(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(("n", "d"), [(9, 40_000), (300, 700), (700, 2), (600, 20), (150, 100)])
def test_same_bits_on_any_number_of_threads(isa, set_threads, n, d):
    x, score = clouds.twins(n, d), torch.randn(n, d)
    expected = everything(x, score)
    for threads in (1, 3):
        set_threads(threads)
        assert same_bits(everything(x, score), expected)


@pytest.mark.parametrize("d", [3, 30])
def test_a_matrix_larger_than_the_cache_is_written_whole(isa, d):
    x = torch.randint(-9, 10, (2101, d)).float()  # Whole numbers, so every step is exact.
    norms = x.square().sum(1)
    expected = norms[:, None] + norms - 2 * x @ x.T
    assert torch.equal(ops.squared_distances(x), expected)
    assert torch.equal(ops.squared_distances(x[7:], x[:-2]), expected[7:, :-2])


@needs_native
def test_python_threads_do_not_disturb_each_other():
    inputs = [torch.randn(2, n, d) for n, d in [(9, 9000), (300, 100), (700, 2), (80, 9)]]
    expected = [everything(*pair) for pair in inputs]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda pair: everything(*pair), inputs * 4)
        assert all(map(same_bits, results, expected * 4))


@needs_native
@pytest.mark.parametrize("lengthscale", ["median", 1.0])
def test_ctrl_c_stops_a_call_of_many_minutes(lengthscale):
    x = torch.randn(3 * 10**6, 2)
    main = threading.get_ident()

    def interrupt_inside_the_kernel():
        # This thread only gets to run if the kernel has released the GIL.
        time.sleep(0.3)
        signal.pthread_kill(main, signal.SIGINT)

    # A process that was started in the background ignores SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_inside_the_kernel).start()
    with pytest.raises(KeyboardInterrupt):
        ops.svgd_direction(x, x, lengthscale=lengthscale)
    signal.signal(signal.SIGINT, before)
    truth.assert_contract(x[:20], x[20:40])


def test_the_floating_point_mode_is_left_as_it_was(isa):
    ops.svgd_direction(*torch.randn(2, 600, 2))
    assert (torch.full((10**6,), 1e-30) * 1e-10 > 0).all()


@pytest.mark.parametrize(
    ("backend", "n", "d"),
    [
        pytest.param("native", 20_000, 2, marks=needs_native),
        pytest.param("native", 200_000, 2, marks=[needs_native, slow]),
        pytest.param("native", 30_000, 40, marks=[needs_native, slow]),
        pytest.param("native", 16, 2 * 10**7, marks=[needs_native, slow]),
        pytest.param("reference", 12_000, 2, marks=slow),
        pytest.param("reference", 16, 2 * 10**7, marks=slow),
    ],
)
def test_large_clouds_are_right_in_bounded_memory(backend, n, d):
    x = torch.randn(n, d)
    score = -x  # Nearly converged, so the long sums almost cancel.
    with fastbdl.use_backend(backend), peak_growth() as growth:
        discrepancy = ops.kernel_stein_discrepancy(x, score)
        lengthscale = ops.median_lengthscale(x).item()
        result = ops.svgd_direction(x, score)
    assert growth() < result.nbytes + 256 * MB
    assert 0.01 * d / n < discrepancy**2 < 20 * d / n
    rows = [0, n - 1]
    assert truth.direction_error(result, x, score, lengthscale, rows=rows) < 1e-5


def test_kernel_backward_stores_no_differences():
    x = clouds.clusters(200, 16_000).requires_grad_()
    with peak_growth() as growth:
        ops.rbf_kernel(x, lengthscale=1.0).sum().backward()
    assert growth() < 128 * MB  # The differences would take 2.5 GB.
    assert x.grad.isfinite().all()


@slow
@needs_native
def test_the_last_row_past_two_to_the_31_values():
    n, d = 9, 2**28
    # Pages of zeros that are never written take no memory.
    x = torch.from_numpy(np.zeros((n, d), np.float32))
    x[:, -4:] = torch.randn(n, 4)
    small = x[:, -4:].clone()
    torch.testing.assert_close(ops.squared_distances(x), ops.squared_distances(small))
    result = ops.svgd_direction(x, x)
    assert (
        truth.direction_error(result[:, -4:], small, small, truth.median_lengthscale(small)) < 1e-5
    )
    assert not result[-1, :-4].any()
