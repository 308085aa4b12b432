import os
import subprocess
import sys
from functools import partial
from itertools import count

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fastbdl import GaussianLikelihood, HierarchicalPrior
from fastbdl.models.storage import Checkpoint
from fastbdl.svgd.batches import LONGER_HASH
from fastbdl.svgd.stepper import Stepper
from tests.models.zoo import Net, counts_calls
from tests.svgd.problems import linear_data, noisy_net, small_net, train


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(2), y


def arguments(kind=TensorDataset, generator=None, **changes):
    loader = DataLoader(kind(*linear_data()), 12, shuffle=True, generator=generator)
    common = {"dataloader": loader, "loss_fn": nn.MSELoss(), "epochs": 3, "num_particles": 4}
    return common | {"nn": small_net, "lr": 0.01, "seed": 0} | changes


def assert_same(first, second):
    assert first.history == second.history
    tensors = [(fit.particles.state_dict(), fit.noise_std) for fit in (first, second)]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


RUNS = {
    "fused": arguments,
    "learnt precisions": partial(
        arguments, loss_fn=GaussianLikelihood(), prior=HierarchicalPrior()
    ),
    "random data and layers": partial(arguments, Augmented, nn=noisy_net),
    "the loader's generator": lambda: arguments(generator=torch.Generator().manual_seed(4)),
    "attributes": partial(arguments, nn=lambda: Net(counts_calls, a=nn.Linear(2, 1), calls=0)),
    "torch's optimizer and scheduler": partial(
        arguments,
        optimizer=partial(torch.optim.RMSprop, momentum=0.5),
        schedule=partial(torch.optim.lr_scheduler.MultiStepLR, milestones=[1, 2]),
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_stopped_every_few_steps_ends_as_an_unbroken_one(name, tmp_path, monkeypatch):
    expected = train(**RUNS[name]())
    advance, calls = Stepper.advance, count(1)

    def interrupted(self, score):
        if next(calls) % 4 == 0:
            raise KeyboardInterrupt
        advance(self, score)

    monkeypatch.setattr(Stepper, "advance", interrupted)
    monkeypatch.setattr(Checkpoint, "due", lambda _: True)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            train(**RUNS[name](), checkpoint=tmp_path / "run.pt")
    assert_same(train(**RUNS[name](), checkpoint=tmp_path / "run.pt"), expected)
    assert_same(train(**RUNS[name](), checkpoint=tmp_path / "run.pt"), expected)
    assert next(calls) == 16, "only the interrupted steps are repeated"


KILLED_WHILE_SAVING = """
import itertools, os, signal, sys
from fastbdl.models.storage import Checkpoint
from tests.svgd.test_resuming import arguments, train

def fsync(descriptor, calls=itertools.count()):
    if next(calls) == 6:
        os.ftruncate(descriptor, 100)
        os.kill(os.getpid(), signal.SIGKILL)

os.fsync, Checkpoint.due = fsync, lambda _: True
train(**arguments(seed=None), checkpoint=sys.argv[1])
"""


def test_a_process_killed_while_it_saves_resumes_with_the_seed_it_drew(tmp_path, request):
    path = tmp_path / "run.pt"
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, path]
    assert subprocess.run(command, cwd=request.config.rootpath, check=False).returncode == -9
    saved = torch.load(path, weights_only=True)
    assert saved["state"]["latest"]["step"] == 5
    (abandoned,) = set(tmp_path.iterdir()) - {path}
    os.utime(abandoned, (0, 0))
    resumed = train(**arguments(seed=None), checkpoint=path)
    assert_same(resumed, train(**arguments(seed=saved["settings"]["seed"])))
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("schedule", ["cooldown", "constant", "cosine"])
def test_more_epochs_extend_a_finished_run(schedule, tmp_path):
    for epochs in (2, 3, 7):
        fit = train(
            **arguments(nn=noisy_net, epochs=epochs, schedule=schedule), checkpoint=tmp_path / "c"
        )
    assert_same(fit, train(**arguments(nn=noisy_net, epochs=7, schedule=schedule)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"num_particles": 5}, "num_particles"),
        ({"lr": 0.1}, "lr was"),
        ({"lengthscale": 2.0}, "lengthscale"),
        ({"temperature": 2.0}, "temperature"),
        ({"prior": None}, "prior"),
        ({"optimizer": torch.optim.SGD}, "optimizer"),
        ({"loss_fn": nn.L1Loss()}, "loss_fn"),
        ({"nn": noisy_net}, "the model"),
        ({"dataloader": DataLoader(TensorDataset(*linear_data(noise=1)), 12, True)}, "the data"),
        ({"dataloader": DataLoader(TensorDataset(*linear_data()), 13, True)}, "batching"),
        ({"epochs": 1}, "too far along"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(change, message, tmp_path):
    path = tmp_path / "run.pt"
    train(**arguments(), checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        train(**arguments(**change), checkpoint=path)
    assert path.read_bytes() == before


def test_a_truncated_checkpoint_is_refused_and_kept(tmp_path):
    path = tmp_path / "run.pt"
    train(**arguments(), checkpoint=path)
    path.write_bytes(half := path.read_bytes()[:3000])
    with pytest.raises(ValueError, match="truncated"):
        train(**arguments(), checkpoint=path)
    assert path.read_bytes() == half


class Items(torch.utils.data.Dataset):
    def __init__(self, odd_one=0):
        self.x = torch.zeros(2100, 2).index_fill_(0, torch.tensor(odd_one), 1)
        self.x[0] = 1

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.x[index, 0]


def test_a_dataset_is_known_by_all_its_items_unless_the_file_has_only_a_sample(tmp_path):
    path = tmp_path / "run.pt"
    run = partial(train, **arguments(epochs=0), checkpoint=path)
    run(dataloader=Items())
    with pytest.raises(ValueError, match="the rest of the data"):
        run(dataloader=Items(odd_one=1001))
    saved = torch.load(path, weights_only=True)
    del saved["settings"][LONGER_HASH]
    torch.save(saved, path)
    run(dataloader=Items())
