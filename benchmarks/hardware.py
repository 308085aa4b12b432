"""This machine's measured ceilings, from which a case's floor follows."""

import ctypes
import platform
import time
from functools import cache
from importlib.metadata import distributions
from itertools import islice

import torch

import fastbdl
from fastbdl.backends import native
from tests.memory import peak_growth


def waiting(call, device):
    """The call, made to return only when the device has finished it."""
    if device.type != "cuda":
        return call

    def call_and_wait():
        result = call()
        torch.cuda.synchronize(device)
        return result

    return call_and_wait


def _best_time(call, device):
    call, times = waiting(call, device), []
    # Long enough for the scheduler to spread new threads over the cores, or a GPU's clock to rise.
    while len(times) < 60 and sum(times) < 3:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


@cache
def peak_flops(device):
    """Float32 operations a second: multiply-adds in registers, or else a large plain product."""
    if device.type == "cpu" and native.isas():

        def burn():
            return native.run("burn_fma", 10**7)

        return burn() / _best_time(burn, device)
    size = 8192 if device.type == "cuda" else 1024
    a, b, out = torch.randn(3, size, size, device=device)
    return 2 * size**3 / _best_time(lambda: torch.mm(a, b, out=out), device)


@cache
def bandwidth(device):
    """Bytes read and written a second, in a copy that no cache holds."""
    source, target = torch.ones(2, 2**29 if device.type == "cuda" else 2**25, device=device)
    return 2 * source.nbytes / _best_time(lambda: target.copy_(source), device)


def floor(operations, nbytes, device):
    """The least seconds that this much arithmetic and memory traffic can take."""
    return max(operations / peak_flops(device), nbytes / bandwidth(device))


def peak_memory(call, device):
    """The most bytes that a call adds to the GPU's memory, or else to the process's."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    if platform.libc_ver()[0] != "glibc":
        return None
    ctypes.CDLL(None).malloc_trim(0)  # Pages that were freed and kept would hide the growth.
    with peak_growth() as growth:
        call()
    return growth()


def _name(device):
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    import cpuinfo

    brand = cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
    isa = native.isa() if native.isas() else "no native module"
    return f"{brand}, {torch.get_num_threads()} threads, {isa}"


def versions():
    names = ["torch", "triton", "jax", "blackjax", "pyro-ppl", "pykeops"]
    found = [each for name in names for each in islice(distributions(name=name), 1)]
    return ", ".join(f"{each.name} {each.version}" for each in found)


def describe(device):
    return (
        f"{_name(device)}, {peak_flops(device) / 1e9:,.0f} GFLOP/s, "
        f"{bandwidth(device) / 1e9:,.0f} GB/s; fastbdl {fastbdl.__version__}, {versions()}"
    )
