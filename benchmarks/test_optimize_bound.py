"""`optimize_bound`, set-up included, against the same steps in torch."""

from functools import partial

import pytest
import torch

from benchmarks.gaussian_peers import bound_steps, layer_means
from benchmarks.networks import mlp
from fastbdl import pacbayes

ROWS, BATCH = 2048, 256
CASES = [((784, 20, 20, 20, 2), 400), ((784, 600, 600, 600, 10), 48), ((13, 50, 2), 800)]
PEERS = {"eager": lambda f: f, "compile": torch.compile}


@pytest.mark.parametrize("name", ["fastbdl", *PEERS])
@pytest.mark.parametrize(("widths", "steps"), CASES, ids=str)
def test_optimize_bound(measure, widths, steps, name):
    prior = pacbayes.Prior.at_init(partial(mlp, *widths), seed=0)
    x = torch.randn(ROWS, widths[0])
    y = x[:, : widths[-1]].argmax(1)
    options = {"epochs": steps * BATCH // ROWS, "batch_size": BATCH, "seed": 0, "progress": False}
    call = partial(pacbayes.optimize_bound, prior, (x, y), **options)
    if name in PEERS:
        call = bound_steps(prior.module(), x, y, steps, BATCH, PEERS[name])
    # Means and variances each take three products a layer; the input needs no gradient.
    sizes = [weight.numel() for weight, _ in layer_means(prior.module())]
    operations = 4 * steps * BATCH * (3 * sum(sizes) - sizes[0])
    case = f"optimize_bound {'-'.join(map(str, widths))}, {steps} steps of {BATCH} rows"
    measure(case, name, call, operations=operations)
