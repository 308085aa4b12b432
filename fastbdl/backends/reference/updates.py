"""The two elementwise passes of an SVGD training step. Each works in place on (n, d) matrices."""

import math

from torch import Tensor

# A Gamma prior's shape and rate.
Gamma = tuple[float, float]


def posterior_score(
    x: Tensor,
    grad: Tensor,
    loss: Tensor,
    weight: float,
    outputs: int,
    precision: float,
    noise: Gamma | None,
    hierarchy: Gamma | None,
) -> None:
    """Turns `grad`, the gradient of a mean `loss` (n,), into that of -weight * loss + log prior.

    A row of x holds weights w, then u if `noise` is given, then v if `hierarchy` is. The prior on w
    is N(0, 1 / precision), flat for precision 0, or with `hierarchy` N(0, exp(-v)). With `noise`,
    `loss` is a mean squared error over rows of `outputs` values, and is replaced by the mean
    negative log-likelihood of a row under N(0, exp(-u)). exp(u) and exp(v) have the Gamma priors.
    """
    size = x.shape[1] - (noise is not None) - (hierarchy is not None)
    w, score = x[:, :size], grad[:, :size]
    if noise is None:
        score.mul_(-weight)
    else:
        u, half = x[:, size], weight * outputs / 2
        noise_precision = u.exp()
        score.mul_(noise_precision[:, None] * -half)
        grad[:, size] = half + noise[0] - (half * loss + noise[1]) * noise_precision
        loss.mul_(noise_precision).sub_(u).add_(math.log(2 * math.pi)).mul_(outputs / 2)
    if hierarchy is None:
        score.sub_(w, alpha=precision)
    else:
        weight_precision = x[:, -1].exp()
        score.addcmul_(w, weight_precision[:, None], value=-1)
        energy = w.square().sum(1) / 2 + hierarchy[1]
        grad[:, -1] = size / 2 + hierarchy[0] - energy * weight_precision


def adam_ascent(
    x: Tensor,
    direction: Tensor,
    mean: Tensor,
    square: Tensor,
    beta1: float,
    beta2: float,
    rate: float,
    correction: float,
    out: Tensor,
) -> None:
    """Adam's step along `direction`, with eps = 1e-8, from x to `out`.

    Updates the moments `mean` and `square`. At step t >= 1 the caller gives
    rate = lr / (1 - beta1^t) and correction = (1 - beta2^t)^(-1/2). On a GPU both may be 0-d
    tensors, which a CUDA graph can change between its replays.
    """
    mean.lerp_(direction, 1 - beta1)
    square.mul_(beta2).addcmul_(direction, direction, value=1 - beta2)
    out.copy_(square).sqrt_().mul_(correction).add_(1e-8).reciprocal_().mul_(mean).mul_(rate).add_(
        x
    )
