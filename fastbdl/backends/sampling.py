"""Gaussian draws, and the product with their noise that a backward pass needs."""

from fastbdl.backends import dispatch
from fastbdl.backends.reference import sampling as reference

sample = dispatch(reference.sample)
noise_dot = dispatch(reference.noise_dot)
