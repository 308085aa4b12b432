"""Indexing the tensors directly gives exactly the batches of the loader."""

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

from fastbdl.svgd.batches import Batches

ROWS = TensorDataset(torch.randn(23, 2), torch.arange(23))


class Doubled(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return 2 * x, y


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def negate(items):
    return [-column for column in data.default_collate(items)]


# name: (the loader, whether it can be indexed directly)
LOADERS = {
    "in order": (lambda: DataLoader(ROWS, 5), True),
    "shuffled": (lambda: DataLoader(ROWS, 5, shuffle=True), True),
    "drop_last": (lambda: DataLoader(ROWS, 5, shuffle=True, drop_last=True), True),
    "own generator": (
        lambda: DataLoader(ROWS, 5, True, generator=torch.Generator().manual_seed(1)),
        True,
    ),
    "some of the rows": (
        lambda: DataLoader(ROWS, 5, sampler=data.RandomSampler(ROWS, num_samples=12)),
        True,
    ),
    "subset": (lambda: DataLoader(data.Subset(ROWS, [9, 3, -1, 4, 0]), 2, shuffle=True), True),
    "subset sampler": (
        lambda: DataLoader(ROWS, 2, sampler=data.SubsetRandomSampler([7, 1, 5])),
        True,
    ),
    "batch sampler": (lambda: DataLoader(ROWS, batch_sampler=[[4, 2], [9], [0, 1, 3]]), True),
    "transform": (lambda: DataLoader(Doubled(*ROWS.tensors), 5, shuffle=True), False),
    "collate_fn": (lambda: DataLoader(ROWS, 5, collate_fn=negate), False),
    "stream": (lambda: DataLoader(Stream(), 5), False),
    "ready batches": (lambda: DataLoader([ROWS[:20], ROWS[20:]], batch_size=None), False),
}


@pytest.mark.parametrize("name", LOADERS)
def test_gives_the_batches_of_the_loader(name):
    make, is_direct = LOADERS[name]
    batches, epochs = Batches(make(), None), []
    for source in (batches, make()):
        torch.manual_seed(3)
        epochs.append([[tuple(batch) for batch in source] for _ in range(2)])
    torch.testing.assert_close(*epochs, rtol=0, atol=0)
    assert (len(batches), batches.is_in_memory) == (len(epochs[0][0]), is_direct)


def test_a_pair_is_shuffled_into_even_batches():
    labels = [y for _, y in Batches(ROWS.tensors, 11)]
    assert list(map(len, labels)) == [8, 8, 7]
    assert sorted(torch.cat(labels).tolist()) == list(range(23)) != torch.cat(labels).tolist()
