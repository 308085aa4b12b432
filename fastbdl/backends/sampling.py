"""Gaussian draws, products with them, and the product with their noise for a backward pass."""

from fastbdl.backends import dispatch
from fastbdl.backends.reference import sampling as reference

sample = dispatch(reference.sample)
noise_dot = dispatch(reference.noise_dot)
sampled_product = dispatch(reference.sampled_product)
weight_blocks = reference.weight_blocks
