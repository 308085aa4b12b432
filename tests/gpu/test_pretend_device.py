"""The Python layers on a pretended accelerator, where a stray CPU tensor raises."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastbdl
from fastbdl import ops, pacbayes
from tests.gpu import launches
from tests.gpu.pretend import DEVICE, Accelerator
from tests.ops.test_drop_in import CALLS


@pytest.fixture
def accelerator():
    with fastbdl.use_backend("reference"), Accelerator() as mode:
        yield mode


def chain(outputs=2):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, outputs))


def normed(outputs=2):
    return nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Dropout(0.1), nn.Linear(4, outputs))


def labelled(device=DEVICE):
    x = torch.randn(24, 3, device=device)
    return x, (x[:, 0] > 0).long()


def test_the_pretence_catches_what_a_gpu_would(accelerator):
    x = torch.ones(3, device=DEVICE)
    for fault in (lambda: x + torch.ones(3), x.exp().numpy, lambda: torch.ones(3)[x.long()]):
        with pytest.raises(RuntimeError, match="device"):
            fault()
    assert (x[torch.arange(2)] * torch.tensor(2)).cpu().numpy().tolist() == [2, 2]
    assert accelerator.waits == ["a copy to the host"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_cuda.py does this on the real thing")
@pytest.mark.parametrize(("n", "d"), [(5, 2), (9, 70), (200, 20)])
def test_ops_never_wait_and_launch_on_their_device(accelerator, n, d):
    x, score = torch.randn(2, n, d, device=DEVICE)
    with fastbdl.use_backend("triton"):
        calls = [partial(call, x, score) for call in CALLS.values()]
        calls.append(partial(ops.sample_gaussian, x[0], x[0].abs(), 3, seed=1))
        found = launches.record(calls)
    assert all(accelerator.holds(a) for _, _, args, _ in found for a in args if torch.is_tensor(a))
    assert not accelerator.waits


@pytest.mark.parametrize("make_model", [chain, normed])
@pytest.mark.parametrize("data_device", ["cpu", DEVICE], ids=["host data", "device data"])
def test_train_svgd(accelerator, tmp_path, make_model, data_device):
    x, y = labelled(data_device)
    options = {"device": DEVICE, "seed": 0, "progress": False}
    loader = DataLoader(TensorDataset(x, y), 16, shuffle=True)
    for epochs in (1, 2):
        fit = fastbdl.train_svgd(
            loader,
            nn.CrossEntropyLoss(),
            epochs,
            3,
            make_model,
            checkpoint=tmp_path / "c",
            **options,
        )
    assert accelerator.holds(fit.particles.flat)
    assert fit.posterior_pred(x, f_reg=False, mode=["mode"])["mode"].shape == (24,)

    arguments = (x, x[:, :1]), fastbdl.GaussianLikelihood(), 1, 3, make_model, 1
    fit = fastbdl.train_svgd(*arguments, prior=fastbdl.HierarchicalPrior(), **options)
    assert fit.posterior_pred(x, mode=["median", "std"])["std"].shape == (24, 1)


def test_sample_svgd(accelerator):
    start = torch.randn(6, 2, device=DEVICE)
    result = fastbdl.sample_svgd(lambda x: -x.square().sum(1), start, 3, progress=False)
    assert accelerator.holds(result)


@pytest.mark.parametrize("make_model", [chain, normed])
@pytest.mark.parametrize("data_device", ["cpu", DEVICE], ids=["host data", "device data"])
def test_certificates(accelerator, make_model, data_device):
    data, quiet = labelled(data_device), {"seed": 0, "progress": False}
    prior = pacbayes.Prior.learn(lambda: make_model().to(DEVICE), data, epochs=1, **quiet)
    posterior = pacbayes.optimize_bound(prior, data, epochs=2, **quiet)
    assert accelerator.holds(posterior.mean)
    assert 0 < pacbayes.certify(posterior, prior, data, passes=2, **quiet).bound <= 1
    assert posterior.count_errors(data, 2, seed=0).shape == (2,)
    assert posterior(data[0], 2, seed=0).shape == (2, 24, 2)
