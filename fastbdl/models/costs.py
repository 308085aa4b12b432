"""Estimates from a trace whether vmap beats a loop, and how many particles it should take.

A loop pays each operation's fixed cost once a particle. vmap pays it about 2.3 times a call, but on
a CPU its larger tensors leave the cache, so each value costs more. The constants were fitted to
MLPs with normalisation, CNNs and attention on two AVX2 cores.
"""

import math

from torch import Tensor

from fastbdl.models.tracing import Trace

# The values that one vmap call may write: this bounds memory whatever the number of particles.
_CPU_CHUNK_VALUES, _ACCELERATOR_CHUNK_VALUES = 2**23, 2**27
_VMAP_CALL_COST = 2.3
# The values whose extra cost under vmap equals one operation's fixed cost.
_VALUES_PER_OPERATION = 80_000
_EXTRA_OPERATIONS = {"convolution": 2}


def vmap_chunk(trace: Trace, particles: int, flat: Tensor) -> int:
    """The particles for one vmap call; 1 if a loop is faster."""
    sizes = trace.sizes()
    budget = _CPU_CHUNK_VALUES if flat.is_cpu else _ACCELERATOR_CHUNK_VALUES
    calls = math.ceil(particles / max(1, budget // (sum(sizes) + len(flat))))
    chunk = math.ceil(particles / calls)
    operations = len(sizes) + sum(_EXTRA_OPERATIONS.get(op.name, 0) for op in trace.operations)
    saved = operations * (1 - _VMAP_CALL_COST / chunk)
    lost = (sum(sizes) + len(flat) / 2) / _VALUES_PER_OPERATION if flat.is_cpu else 0
    return chunk if saved > lost else 1
