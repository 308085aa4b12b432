"""Fast kernels for Stein variational gradient descent and PAC-Bayes certificates."""

from fastbdl import ops
from fastbdl.backends import use_backend
from fastbdl.models.particles import Particles

__all__ = ["Particles", "ops", "use_backend"]
