"""Stein variational gradient descent: an optimizer, a sampler and a trainer for networks."""

from fastbdl.svgd.faults import NonFiniteError
from fastbdl.svgd.fit import Fit
from fastbdl.svgd.kernels import IdentityKernelWarning
from fastbdl.svgd.likelihoods import GaussianLikelihood
from fastbdl.svgd.optimizer import SVGD
from fastbdl.svgd.predictive import CategoricalMixture, GaussianMixture
from fastbdl.svgd.priors import CollapseWarning, GaussianPrior, HierarchicalPrior
from fastbdl.svgd.sampler import sample_svgd
from fastbdl.svgd.trainer import train_svgd

__all__ = [
    "SVGD",
    "CategoricalMixture",
    "CollapseWarning",
    "Fit",
    "GaussianLikelihood",
    "GaussianMixture",
    "GaussianPrior",
    "HierarchicalPrior",
    "IdentityKernelWarning",
    "NonFiniteError",
    "sample_svgd",
    "train_svgd",
]
