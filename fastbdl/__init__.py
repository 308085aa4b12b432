"""Fast kernels for Stein variational gradient descent and PAC-Bayes certificates."""

import importlib
from types import ModuleType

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


def __getattr__(name: str) -> ModuleType:
    if name not in ("datasets", "plots"):  # These wait until asked for: matplotlib is slow to load.
        raise AttributeError(f"module 'fastbdl' has no attribute {name!r}")
    return importlib.import_module(f"fastbdl.{name}")
