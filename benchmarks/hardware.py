"""This machine's measured ceilings, from which a case's floor follows."""

import timeit
from functools import cache

import cpuinfo
import torch

from fastbdl.backends import native


def _best_time(call):
    # Long enough for the scheduler to spread new threads over the cores.
    return min(timeit.repeat(call, number=1, repeat=60))


@cache
def peak_flops():
    """Float32 operations a second, from multiply-adds in registers on the ISA in use."""

    def burn():
        return native.run("burn_fma", 10**7)

    return burn() / _best_time(burn)


@cache
def bandwidth():
    """Bytes read and written a second, in a copy that no cache holds."""
    source, target = torch.ones(2, 2**25)
    return 2 * source.nbytes / _best_time(lambda: target.copy_(source))


def floor(operations, nbytes):
    """The least seconds that this much arithmetic and memory traffic can take."""
    return max(operations / peak_flops(), nbytes / bandwidth())


def describe():
    return (
        f"{cpuinfo.get_cpu_info()['brand_raw']}, {torch.get_num_threads()} threads, "
        f"{native.isa()}, {peak_flops() / 1e9:.0f} GFLOP/s, {bandwidth() / 1e9:.0f} GB/s, "
        f"torch {torch.__version__}"
    )
