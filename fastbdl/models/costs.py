"""Estimates from a trace whether vmap beats a loop, and how many particles it should take."""

from torch import Tensor

from fastbdl.models.tracing import Trace

# The values that one vmap call may write: this bounds memory whatever the number of particles.
_CHUNK_VALUES = {"cpu": 2**22}
_ACCELERATOR_CHUNK_VALUES = 2**27


def vmap_chunk(trace: Trace, particles: int, flat: Tensor) -> int:
    """The particles for one vmap call; below 2 if a loop is faster."""
    sizes = trace.sizes()
    budget = _CHUNK_VALUES.get(flat.device.type, _ACCELERATOR_CHUNK_VALUES)
    chunk = min(particles, budget // (sum(sizes) + len(flat)))
    if flat.device.type == "cpu" and (chunk < 4 or sum(sizes) > 20_000 * len(sizes)):
        return 1
    return chunk
