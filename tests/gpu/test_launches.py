"""What the launchers ask of a GPU, seen on meta tensors, and whether it compiles."""

import math
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from triton.runtime.jit import KernelInterface

from fastbdl.backends.triton import pairwise
from fastbdl.backends.triton.launching import PORTABLE, SETTINGS
from tests.gpu import launches
from tests.gpu.launches import meta


@pytest.fixture(scope="module")
def found():
    # A meta tensor has no values, so a launcher that waited for one would raise here.
    return [each for chip in (80, 90) for each in launches.record(launches.every_kind(), chip)]


def test_every_setting_is_among_those_compiled(found):
    for settings in [*SETTINGS.values(), *PORTABLE.values()]:
        for setting in settings.values():
            assert any(setting.items() <= named.items() for *_, named in found), setting


def test_every_kernel_is_among_those_compiled(found):
    """A kernel is a Triton function that no other calls."""
    modules = [m for name, m in sys.modules.items() if name.startswith("fastbdl.backends.triton.")]
    functions = {v for m in modules for v in vars(m).values() if isinstance(v, KernelInterface)}
    called = {name for function in functions for name in function.fn.__code__.co_names}
    kernels = {function for function in functions if function.fn.__name__ not in called}
    assert kernels == {kernel for kernel, *_ in found}


def test_kernels_get_tensors_of_one_device_only(found):
    assert all(arg.is_meta for _, _, args, _ in found for arg in args if torch.is_tensor(arg))


@pytest.mark.parametrize(
    ("n", "d"), [(2, 2**33), (16, 2 * 10**7), (64, 2 * 10**7), (4096, 10**5), (10**6, 2)]
)
def test_large_clouds_fill_the_chip_within_the_limits_of_a_grid(n, d):
    x = meta(n, d)
    call = partial(pairwise.direction, x, x, meta(), "rbf", None, x)
    for kernel, grid, *_ in launches.record([call]):
        assert grid[0] < 2**31
        assert all(size < 2**16 for size in grid[1:])
        assert math.prod(grid) >= 512 or kernel.fn.__name__ == "_add_splits"


@pytest.mark.parametrize(("n", "d"), [(200_000, 2), (20_000, 40), (16, 2 * 10**7)])
def test_buffers_stay_small(n, d):
    x = meta(n, d)
    calls = [
        partial(pairwise.median_distance, x, None),
        partial(pairwise.direction, x, x, meta(), "imq", None, x),
    ]
    for _, _, args, _ in launches.record(calls):
        buffers = {arg.untyped_storage() for arg in args if torch.is_tensor(arg)}
        assert sum(buffer.nbytes() for buffer in buffers) - x.nbytes < 2**28


def test_products_compile_with_no_spill_and_no_plain_tf32():
    """One launch of each kernel that has a product. `make gpu-compile` checks everything."""
    options = ["--chips", "90", "--quick", "--jobs", "1", "--kernels", "gram|_forces|sweep|weight"]
    # A process that has loaded the interpreter cannot compile.
    command = [sys.executable, "-m", "tests.gpu.compiling", *options]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
