"""PAC-Bayes certificates for classifiers with Gaussian weights."""

from fastbdl.pacbayes.bounds import (
    binary_kl,
    binomial_bound,
    classic_bound,
    gaussian_kl,
    kl_inverse,
    lambda_bound,
    quadratic_bound,
)
from fastbdl.pacbayes.certificate import Certificate
from fastbdl.pacbayes.certification import certify, held_out_bound
from fastbdl.pacbayes.optimize import optimize_bound, train_certified
from fastbdl.pacbayes.priors import Prior

__all__ = [
    "Certificate",
    "Prior",
    "binary_kl",
    "binomial_bound",
    "certify",
    "classic_bound",
    "gaussian_kl",
    "held_out_bound",
    "kl_inverse",
    "lambda_bound",
    "optimize_bound",
    "quadratic_bound",
    "train_certified",
]
