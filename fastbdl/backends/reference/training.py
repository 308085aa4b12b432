"""One step of bound optimisation: a surrogate error's gradient, and Adam on it plus the KL.

`gaussian` is (2, d): the weights' means, then their variances. `grad` is (2, d) too, the gradient
in each. Both primitives write into tensors that the caller keeps from step to step.
"""

import torch
from torch import Tensor

from fastbdl.backends.chain import Chain
from fastbdl.backends.noise import Noise
from fastbdl.backends.reference.errors import mistakes, moments, unit_noise

DECAYS, EPSILON = (0.9, 0.99), 1e-15
LEAST_LOG_RATIO = -12.0


def surrogate(logits: Tensor, labels: Tensor, sharpness: float, exponent: float) -> Tensor:
    """A smooth stand-in for the mean error of (rows, classes) logits. Not a primitive.

    The error ignores the logits' scale, so this does too: each row is centred, and the batch is
    divided by its root mean square. With p the label's softmax of `sharpness` times the result, a
    row's loss is (1 - p^exponent) / exponent: cross-entropy near 0, and the soft error at 1.
    """
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], 1)
    z = logits - logits.mean(1, keepdim=True)
    z = z * (sharpness * (z.square().mean() + 1e-30).rsqrt())
    log_p = z.log_softmax(1).gather(1, labels[:, None])
    return -(exponent * log_p).expm1().mean() / exponent


def surrogate_gradient(
    gaussian: Tensor,
    x: Tensor,
    labels: Tensor,
    chain: Chain,
    noise: Noise,
    sharpness: float,
    exponent: float,
    grad: Tensor,
    errors: Tensor,
) -> None:
    """Writes `surrogate`'s gradient to `grad`, and adds the wrong rows to `errors`, (1,) int64.

    The logits are those of one pass of `errors.count_row_errors`, whose arguments these are.
    Columns of `grad` that no layer uses must hold zeros already. A layer's output has slope 0 in
    its variance where that is below 1e-36.
    """
    with torch.enable_grad(), torch.autocast(x.device.type, enabled=False):
        leaf = gaussian.detach().requires_grad_()
        (mean, variance), h, unit = leaf, x.T, 0
        for layer in chain.layers:
            center, spread = moments(layer, mean, variance, h)
            z = center + spread.clamp_min(1e-36).sqrt() * unit_noise(center, noise.shift(unit))
            h, unit = layer.activate(z), unit + layer.outputs
        grad.copy_(torch.autograd.grad(surrogate(h.T, labels, sharpness, exponent), leaf)[0])
    errors += mistakes(h.detach().T, labels).sum()


def update(
    gaussian: Tensor,
    grad: Tensor,
    state: Tensor,
    center: Tensor,
    sizes: list[int],
    scales: list[float],
    kl_weight: float,
    rates: tuple[float, float],
    totals: Tensor,
) -> None:
    """Moves the posterior one Adam step down the surrogate plus `kl_weight` times its KL.

    The flat vector is a run of groups of these `sizes`, and the prior is N(center, scale^2) with
    each group's scale. `state` is (3, 2, d): the parameters (a, r), then Adam's moments of them.
    The posterior is mean = center + scale a and std = scale exp(r), so a weight's KL is
    (a^2 + exp(2 r) - 1 - 2 r) / 2, whatever the scale. `rates` are the step sizes of a and r, with
    the bias correction in them. After the step, r is at least LEAST_LOG_RATIO.

    `state` and `gaussian` are updated. In `totals`, (groups, 2), column 0 is set to each group's KL
    after the step, and column 1 gains the surrogate's slope in the group's log scale before it.
    """
    parts = (tensor.split(sizes, -1) for tensor in (gaussian, grad, state, center))
    for total, scale, (mean, variance), (by_mean, by_variance), (
        value,
        first,
        second,
    ), origin in zip(totals, scales, *parts, strict=True):
        a, r = value
        by_a, by_r = scale * by_mean, 2 * variance * by_variance
        total[1] += (by_a * a + by_r).sum()
        slope = torch.stack([by_a + kl_weight * a, by_r + kl_weight * (2 * r).expm1()])
        first.lerp_(slope, 1 - DECAYS[0])
        second.lerp_(slope.square(), 1 - DECAYS[1])
        step = first / (second.sqrt() + EPSILON)
        a -= rates[0] * step[0]
        r.sub_(step[1], alpha=rates[1]).clamp_(min=LEAST_LOG_RATIO)
        torch.add(origin, a, alpha=scale, out=mean)
        torch.mul((2 * r).exp(), scale**2, out=variance)
        total[0] = (a.square() + (2 * r).expm1() - 2 * r).sum() / 2
