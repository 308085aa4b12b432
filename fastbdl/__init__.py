"""Fast kernels for Stein variational gradient descent and PAC-Bayes certificates."""

from fastbdl import ops
from fastbdl.backends import use_backend

__all__ = ["ops", "use_backend"]
