"""This machine's measured ceilings, from which a case's floor follows."""

import platform
import time
from functools import cache

import torch

from fastbdl.backends import native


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


def _name(device):
    if device.type == "cuda":
        import triton

        return f"{torch.cuda.get_device_name(device)}, Triton {triton.__version__}"
    import cpuinfo

    brand = cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
    isa = native.isa() if native.isas() else "no native module"
    return f"{brand}, {torch.get_num_threads()} threads, {isa}"


def describe(device):
    return (
        f"{_name(device)}, {peak_flops(device) / 1e9:.0f} GFLOP/s, "
        f"{bandwidth(device) / 1e9:.0f} GB/s, torch {torch.__version__}"
    )
