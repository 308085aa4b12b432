"""The calls as users really make them: other types, strides, data and models, files, a cold start.

Nothing was tuned on these sizes. The peer is plain torch, and the aim is never to be slower.
"""

import subprocess
import sys
from collections import deque
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import fastbdl
from benchmarks import networks
from benchmarks import pairwise_peers as peers
from benchmarks.networks import mlp
from benchmarks.test_particles import convolutional
from fastbdl import ops, pacbayes

both = pytest.mark.parametrize("name", ["fastbdl", "eager"])
FORMS = {
    "float64": lambda x: x.double(),
    "float16": lambda x: x.half(),
    "bfloat16": lambda x: x.bfloat16(),
    "transposed": lambda x: x.T.contiguous().T,
    "every other column": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "one thread": lambda x: x,
}


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@both
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("n", "d"), [(37, 1009), (5, 3), (701, 173), (3001, 3), (11, 400_003)])
def test_forms_of_particles(measure, threads, n, d, form, name):
    """The peer computes half precision in float32 too: its Gram form has no digits to spare."""
    x, score = map(FORMS[form], torch.randn(2, n, d))
    if form == "one thread":
        threads(1)

    def eager():
        wide = torch.promote_types(x.dtype, torch.float32)
        return peers.svgd_direction(torch, x.to(wide), score.to(wide), "median").to(x.dtype)

    call = partial(ops.svgd_direction, x, score) if name == "fastbdl" else eager
    error = peers.error_against_float64(lambda: ops.svgd_direction(x.double(), score.double()))
    measure(f"svgd_direction {n} x {d}, {form}", name, call, error=error, goal=1)


@pytest.mark.parametrize("name", ["fastbdl", "loop", "vmap"])
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_networks(measure, threads, form, name):
    x = FORMS[form](torch.randn(173, 29))
    if form == "one thread":
        threads(1)
    particles = fastbdl.Particles(lambda: mlp(29, 83, 47, 3).to(x.dtype), 13, seed=0)
    models, loss_fn = networks.modules(particles), nn.CrossEntropyLoss()
    gradients = {
        "fastbdl": partial(particles.loss_and_grad, loss_fn),
        "loop": partial(networks.loop_gradients, models, loss_fn),
        "vmap": networks.vmap_gradients(models, loss_fn),
    }[name]
    call = partial(gradients, x, torch.randint(3, (173,)))
    measure(f"loss_and_grad 29-83-47-3, batch 173, 13 particles, {form}", name, call, goal=1)


class Items(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i], self.y[i]


HOLDERS = {
    "tensors": lambda x, y: (x, y),
    "NumPy float64": lambda x, y: (x.double().cpu().numpy(), y.cpu().numpy()),
    "TensorDataset loader": lambda x, y: DataLoader(TensorDataset(x, y), 100),
    "Dataset": Items,
    "Dataset loader": lambda x, y: DataLoader(Items(x, y), 100),
}
MODELS = {
    "MLP": (partial(mlp, 29, 83, 10), (3000, 29)),
    "CNN": (partial(convolutional, 12), (600, 1, 20, 20)),
}


def batches(data, device):
    """What a plain loop would iterate over."""
    if isinstance(data, tuple):
        x, y = (torch.as_tensor(part, device=device) for part in data)
        return zip(x.float().split(100), y.split(100), strict=True)
    return data if isinstance(data, DataLoader) else DataLoader(data, 100)


def plain_training(make_model, data, device):
    models = [make_model().to(device) for _ in range(6)]
    adam = torch.optim.Adam([p for model in models for p in model.parameters()], fused=True)
    for _ in range(3):
        for x, y in batches(data, device):
            adam.zero_grad()
            sum(nn.functional.cross_entropy(model(x), y) for model in models).backward()
            adam.step()


@torch.no_grad()
def plain_prediction(models, data, device):
    outputs = [torch.stack([model(x) for model in models]) for x, _ in batches(data, device)]
    return torch.cat(outputs, 1).softmax(2).mean(0)


@torch.no_grad()
def plain_counts(model, data, device, draws):
    means = {name: weight.detach() for name, weight in model.named_parameters()}
    drawn = [{k: w + 0.01 * torch.randn_like(w) for k, w in means.items()} for _ in range(draws)]
    run = partial(torch.func.functional_call, model)
    return sum(
        torch.stack([(run(weights, x).argmax(1) != y).sum() for weights in drawn])
        for x, y in batches(data, device)
    )


@both
@pytest.mark.parametrize("call", ["train_svgd", "posterior_pred", "count_errors"])
@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("model", MODELS)
def test_forms_of_data(measure, device, model, holder, call, name):
    """The trainer's peer is a plain ensemble, which has no kernel to pay for."""
    make_model, shape = MODELS[model]
    data = HOLDERS[holder](torch.randn(shape), torch.randint(10, shape[:1]))
    particles = fastbdl.Particles(make_model, 6, seed=0)
    fit, models = fastbdl.Fit(particles), networks.modules(particles)
    options = {"seed": 0, "progress": False, "device": device}
    options["batch_size"] = None if isinstance(data, DataLoader) else 100
    ours, plain = {
        "train_svgd": (
            partial(fastbdl.train_svgd, data, nn.CrossEntropyLoss(), 3, 6, make_model, **options),
            partial(plain_training, make_model, data, device),
        ),
        "posterior_pred": (
            partial(fit.posterior_pred, data, f_reg=False, mode=["mean_prob"]),
            partial(plain_prediction, models, data, device),
        ),
        "count_errors": (
            partial(fastbdl.GaussianPosterior(models[0], 0.01).count_errors, data, 6, seed=0),
            partial(plain_counts, models[0], data, device, 6),
        ),
    }[call]
    measure(f"{call}, {model}, {holder}", name, ours if name == "fastbdl" else plain, goal=1)


@both
@pytest.mark.parametrize("n", [8, 800])
def test_save_and_load(measure, tmp_path, n, name):
    """We also wait for the disk and rename, so that a crash loses nothing; the peer does not."""
    make_model, path = partial(mlp, 101, 211, 7), tmp_path / "particles.pt"
    particles = fastbdl.Particles(make_model, n, seed=0)
    models = networks.modules(particles)

    def ours():
        particles.save(path)
        return fastbdl.Particles.load(path, make_model)

    def plain():
        torch.save([model.state_dict() for model in models], path)
        return [make_model().load_state_dict(state) for state in torch.load(path)]

    measure(f"save and load {n} particles", name, ours if name == "fastbdl" else plain, goal=1)


def growing(call, scale):
    """A call whose work is proportional to `scale`."""
    make_model, quiet = partial(mlp, 29, 83, 3), {"seed": 0, "progress": False}
    rows = 500 if call.endswith(("draws", "particles")) else 20_000 * scale
    data = torch.randn(rows, 29), torch.randint(3, (rows,))
    prior = pacbayes.Prior.at_init(make_model, seed=0)
    posterior = prior.as_posterior()
    fit = fastbdl.Fit(fastbdl.Particles(make_model, 8, seed=0))
    train = partial(fastbdl.train_svgd, data, nn.CrossEntropyLoss(), nn=make_model, **quiet)
    return {
        "train_svgd, rows": partial(train, 1, 8),
        "an ensemble, particles": partial(train, 5, 50 * scale, kernel=None),
        "posterior_pred, rows": partial(fit.posterior_pred, data, f_reg=False, mode=["mean_prob"]),
        "count_errors, draws": partial(posterior.count_errors, data, 500 * scale, seed=0),
        "optimize_bound, rows": partial(pacbayes.optimize_bound, prior, data, epochs=1, **quiet),
        "certify, rows": partial(pacbayes.certify, posterior, prior, data, passes=2, **quiet),
    }[call]


@pytest.mark.parametrize("name", ["fastbdl", "ten tenths"])
@pytest.mark.parametrize(
    "call",
    [
        "train_svgd, rows",
        "an ensemble, particles",
        "posterior_pred, rows",
        "count_errors, draws",
        "optimize_bound, rows",
        "certify, rows",
    ],
)
def test_growth(measure, call, name):
    """Ten times the size should take no longer than ten calls at the usual size."""
    run, repeats = (growing(call, 10), 1) if name == "fastbdl" else (growing(call, 1), 10)
    measure(f"{call} x 10", name, lambda: deque((run() for _ in range(repeats)), 1), goal=0.8)


@both
def test_cold_start(measure, device, name):
    """A new process that imports and takes one direction. Most of it is importing torch."""
    module, call = {
        "fastbdl": ("fastbdl", "fastbdl.ops.svgd_direction(x, -x)"),
        "eager": ("torch", "torch.cdist(x, x).square().neg().exp().mm(x)"),
    }[name]
    code = f"import torch, {module}; x = torch.randn(50, 9, device='{device}'); {call}.sum().item()"
    run = partial(subprocess.run, [sys.executable, "-c", code], check=True)
    measure("import and first call", name, run, goal=0.9)
