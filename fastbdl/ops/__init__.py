"""Drop-in PyTorch ops."""

from fastbdl.ops.matrices import rbf_kernel, rbf_kernel_and_grad, squared_distances
from fastbdl.ops.particles import median_lengthscale
from fastbdl.ops.sampling import sample_gaussian, sampled_linear
from fastbdl.ops.stein import kernel_stein_discrepancy, svgd_direction

__all__ = [
    "kernel_stein_discrepancy",
    "median_lengthscale",
    "rbf_kernel",
    "rbf_kernel_and_grad",
    "sample_gaussian",
    "sampled_linear",
    "squared_distances",
    "svgd_direction",
]
