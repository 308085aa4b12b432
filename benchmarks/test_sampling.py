"""The sampling ops."""

import pytest
import torch

from fastbdl import ops


@pytest.mark.parametrize("name", ["fastbdl", "randn alone", "eager"])
@pytest.mark.parametrize(("draws", "d"), [(64, 4096), (8, 1_200_000)])
def test_sample_gaussian(measure, draws, d, name):
    (mean, std), out = torch.rand(2, d), torch.empty(draws, d)
    calls = {
        "fastbdl": lambda: ops.sample_gaussian(mean, std, draws, seed=0),
        "randn alone": out.normal_,
        "eager": lambda: torch.addcmul(mean, std, torch.randn_like(out)),
    }
    measure(
        f"sample_gaussian {draws} x {d}",
        name,
        calls[name],
        nbytes=out.nbytes,
        goal=10 if d < 10**4 else None,
    )


def plain_linear(x, mean, std, bias_mean, bias_std, *, draws, seed):
    weight = torch.addcmul(mean, std, torch.randn(draws, *mean.shape, device=x.device))
    bias = torch.addcmul(bias_mean, bias_std, torch.randn(draws, 1, len(mean), device=x.device))
    return x @ weight.mT + bias


@pytest.mark.parametrize("name", ["fastbdl", "eager", "compile"])
@pytest.mark.parametrize(
    ("batch", "inputs", "outputs", "draws"),
    [(16, 784, 600, 16), (256, 784, 600, 8), (500, 64, 64, 64)],
)
def test_sampled_linear(measure, batch, inputs, outputs, draws, name):
    tensors = torch.randn(batch, inputs), *torch.rand(2, outputs, inputs), *torch.rand(2, outputs)
    linear = {"fastbdl": ops.sampled_linear, "eager": plain_linear}.get(name)
    linear = linear or torch.compile(plain_linear)
    measure(
        f"sampled_linear {batch} x {inputs} to {outputs}, {draws} draws",
        name,
        lambda: linear(*tensors, draws=draws, seed=0),
        operations=2 * batch * inputs * outputs * draws,
        nbytes=4 * batch * outputs * draws,
    )
