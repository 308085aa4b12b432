"""Fast kernels for Stein variational gradient descent and PAC-Bayes certificates."""

from fastbdl import ops, pacbayes
from fastbdl.backends import use_backend
from fastbdl.models.particles import Particles
from fastbdl.models.posterior import GaussianPosterior

__all__ = ["GaussianPosterior", "Particles", "ops", "pacbayes", "use_backend"]
