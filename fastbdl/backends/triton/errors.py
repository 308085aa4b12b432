"""Both error estimators in Triton. `reference/errors.py` defines them.

Every tile of rows would redraw the same weights, so they are drawn once, a few networks at a time.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fastbdl.backends.chain import Activation, Chain
from fastbdl.backends.noise import Noise
from fastbdl.backends.reference.errors import mistakes
from fastbdl.backends.triton.launching import WORKSPACE, ceil_div
from fastbdl.backends.triton.network import VECTOR, Head, Sweep, plan
from fastbdl.backends.triton.sampling import fill


@torch.no_grad()
def count_errors(
    mean: Tensor, std: Tensor, x: Tensor, labels: Tensor, chain: Chain, draws: int, noise: Noise
) -> Tensor:
    layout, counts, d = plan(chain, x.device), labels.new_zeros(draws), len(mean)
    step = min(draws, max(1, WORKSPACE // (2 * d)))
    space = mean.new_empty(step, VECTOR * ceil_div(d, VECTOR))
    for k in range(0, draws, step):
        weights = fill(space[: draws - k, :d], mean, std, noise.shift(k))
        for networks, rows in layout.blocks(weights, len(x), False):
            head = Head("errors", labels[rows], counts=counts[k : k + step][networks])
            Sweep(layout, weights[networks], x[rows], head)
    return counts


@torch.no_grad()
def count_row_errors(
    mean: Tensor, std: Tensor, x: Tensor, labels: Tensor, chain: Chain, passes: int, noise: Noise
) -> Tensor:
    total, variance = labels.new_zeros(()), std.square()
    first, *others = chain.layers
    sums = plan(Chain((replace(first, activation=Activation.IDENTITY),)), x.device)
    rest = plan(Chain(tuple(others)), x.device) if others else None
    units = sum(layer.outputs for layer in chain.layers)
    # The noise, the first layer's sums and outputs and the other layers' are held at once.
    room = max(1, WORKSPACE // (2 * units))
    height = min(len(x), room, max(1, WORKSPACE // chain.inputs))
    step = room // height
    for row in range(0, len(x), height):
        rows, targets = x[row : row + height], labels[row : row + height]
        center = Sweep(sums, mean[None], rows).outputs
        spread = Sweep(sums, variance[None], rows.square()).outputs.sqrt_()
        for done in range(0, passes, step):
            count = min(step, passes - done)
            e = fill(
                x.new_empty(count * units, len(rows)), None, None, noise.shift(done * units, row)
            )
            e = e.view(count, units, len(rows))
            h = x.new_empty(count, len(rows), first.outputs)
            h = first.activate(torch.addcmul(center, spread, e[:, : first.outputs].mT, out=h))
            if rest is None:
                total += mistakes(h, targets).sum()
            else:
                head = Head("errors", targets, counts=total.expand(count))
                Sweep(rest, mean.expand(count, -1), h, head, variance, e[:, first.outputs :])
    return total
