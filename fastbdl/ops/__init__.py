"""Drop-in PyTorch ops."""

from fastbdl.ops.sampling import sample_gaussian, sampled_linear

__all__ = [
    "sample_gaussian",
    "sampled_linear",
]
