"""The Gaussian likelihood with learnt noise, and what a loss says about a network's outputs."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fastbdl.models import losses
from fastbdl.models.data import fit_shape
from fastbdl.svgd.priors import LearntPrecision

REGRESSION, SOFTMAX, SIGMOID = "regression", "softmax", "sigmoid"
# Outputs that are already probabilities: each of its own label, or together of one label.
PROBABILITY, NORMALISED = "probability", "normalised"


class GaussianLikelihood(LearntPrecision):
    """As the `loss_fn` of `train_svgd`: y is N(f(x), 1 / precision), and each particle learns that.

    The precision is Gamma(shape, rate). It starts at one over the first batch's mean squared error
    and moves as a log u, with the Jacobian. For m target values in all:

        log p(y, u | w) = (m / 2 + shape) u - (|y - f(x)|^2 / 2 + rate) exp(u) + constant

    Called as an ordinary loss, it gives the mean negative log-likelihood of a row at precision 1.

    >>> import torch
    >>> GaussianLikelihood()(torch.zeros(5, 1), torch.ones(5))
    tensor(1.4189)
    """

    def __call__(self, output: Tensor, target: Tensor) -> Tensor:
        error = F.mse_loss(output, fit_shape(target, output.shape))
        return (error + math.log(2 * math.pi)) * output[0].numel() / 2


def link_of(loss_fn: Any) -> str | None:
    """What the outputs are, if the loss tells: means, or class scores of one of three kinds."""
    if isinstance(loss_fn, nn.BCELoss) or loss_fn is F.binary_cross_entropy:
        return PROBABILITY
    if isinstance(loss_fn, GaussianLikelihood):
        return REGRESSION
    links = {
        losses.SQUARED_ERROR: REGRESSION,
        losses.ELEMENTWISE: REGRESSION,
        losses.CROSS_ENTROPY: SOFTMAX,
        losses.NEGATIVE_LOG: SOFTMAX,
        losses.BINARY: SIGMOID,
    }
    return links.get(losses.stock_kind(loss_fn) or "")
