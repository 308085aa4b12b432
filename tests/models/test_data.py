import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, Subset, TensorDataset

from fastbdl.models.data import as_rows, class_labels

X, Y = torch.randn(10, 3), torch.arange(10)
ROWS = TensorDataset(X, Y)
ALL, SOME = list(range(10)), [7, 2, 5]


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class Shuffling(data.Sampler):
    def __iter__(self):
        return iter((torch.randperm(9) + 1).tolist())


class Negating(DataLoader):
    def __iter__(self):
        return ((-x, y) for x, y in super().__iter__())


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((X, Y), ALL),
        ([X.numpy()[::-1], Y.numpy()[::-1]], ALL[::-1]),
        ((X.numpy().astype(">f4"), Y.numpy()), ALL),
        (ROWS, ALL),
        (Subset(Subset(ROWS, SOME), [2, 0]), [5, 7]),
        (Subset(ROWS, SOME) + Subset(ROWS, [0]), [*SOME, 0]),
        (DataLoader(ROWS, 4, shuffle=True, drop_last=True), ALL),
        (DataLoader(ROWS, 2, sampler=data.SubsetRandomSampler(SOME), drop_last=True), SOME),
        (DataLoader(ROWS, 2, sampler=Shuffling()), ALL[1:]),
        (DataLoader(ROWS, batch_sampler=[[7], [2, 5]]), SOME),
        (DataLoader(list(ROWS), 3, shuffle=True), ALL),
        (DataLoader(Stream(), 4, drop_last=True), ALL),
        (Negating(TensorDataset(-X, Y), 4), ALL),
    ],
)
def test_gives_each_row_once_in_a_fixed_order(given, expected):
    state = torch.get_rng_state()
    rows = as_rows(given)
    assert torch.equal(state, torch.get_rng_state())
    assert len(rows) == len(expected)
    torch.testing.assert_close(rows.take(), ROWS[expected])
    assert torch.cat([y for _, y in rows.batches(4)]).tolist() == expected
    assert rows.subset(torch.tensor([1, 0])).take()[1].tolist() == expected[1::-1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (DataLoader(ROWS, sampler=data.RandomSampler(ROWS, replacement=True)), "replacement"),
        (DataLoader(ROWS, sampler=data.WeightedRandomSampler([1] * 10, 2)), "replacement"),
        (DataLoader(ROWS, sampler=data.RandomSampler(ROWS, num_samples=11)), "each row once"),
        (Subset(ROWS, [9, -1]), "index 9 2 times"),
        (ROWS + ROWS, "each row once"),
        (Subset(ROWS, []), "at least one row"),
        ((X, Y[:9]), "same number of rows"),
        ((X, np.array(["a"] * 10)), "numbers"),
        (list(ROWS), "rows or batches"),
        (iter(ROWS), "a Dataset or a DataLoader"),
        ("table.csv", "a Dataset or a DataLoader"),
    ],
)
def test_refuses(given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        as_rows(given)


def test_one_output_takes_either_coding_of_its_labels():
    for labels in ([0, 1, 1], [-1, 1, 1]):
        assert class_labels(torch.tensor(labels).float()[:, None], 1).tolist() == [0, 1, 1]
    with pytest.raises(ValueError, match="0/1 or -1/"):
        class_labels(torch.tensor([-1, 0, 1]), 1)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            (list(torch.ones(500, 3)), torch.ones(500)),
            r"3, \.\.\.\]\. A list of tensors is read as",
        ),
        (([[1, 2], [3]], [0, 1]), "equally long lists"),
        ((torch.ones(2, 3), ["cat", "dog"]), "must hold plain numbers"),
    ],
)
def test_a_list_that_is_no_column_is_refused_with_the_cause(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        as_rows(data)
