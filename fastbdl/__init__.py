"""Fast kernels for Stein variational gradient descent and PAC-Bayes certificates."""

from fastbdl import distributed, ops, pacbayes
from fastbdl.backends import use_backend
from fastbdl.models.particles import Particles
from fastbdl.models.posterior import GaussianPosterior
from fastbdl.svgd import (
    SVGD,
    Fit,
    GaussianLikelihood,
    GaussianPrior,
    HierarchicalPrior,
    NonFiniteError,
    sample_svgd,
    train_svgd,
)

__version__ = "0.1.0"

__all__ = [
    "SVGD",
    "Fit",
    "GaussianLikelihood",
    "GaussianPosterior",
    "GaussianPrior",
    "HierarchicalPrior",
    "NonFiniteError",
    "Particles",
    "distributed",
    "ops",
    "pacbayes",
    "sample_svgd",
    "train_svgd",
    "use_backend",
]
