"""Reads a pair of tensors or arrays, a Dataset or a DataLoader as rows that have indices."""

import math
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from fastbdl.models.seeds import seeded
from fastbdl.models.storage import digest

# Sparse data is made dense, up to this many values.
_MOST_DENSE_VALUES = 2**30


def _dense(value: Any) -> Any:
    if math.prod(value.shape) > _MOST_DENSE_VALUES:
        raise ValueError(
            f"sparse data may have 2^30 values as a dense table, got shape {tuple(value.shape)}: "
            "give a Dataset that makes each row dense"
        )
    return value.to_dense() if isinstance(value, Tensor) else value.toarray()


def as_tensor(value: Any) -> Any:
    """An array, or a table that converts to one, as a tensor. Anything else is left as it is."""
    if hasattr(value, "toarray"):  # One of SciPy's sparse matrices.
        value = _dense(value)
    if isinstance(value, Tensor | np.generic) or not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"data must hold numbers, got an array of {array.dtype}")
    # torch takes neither negative strides, nor read-only memory, nor the other byte order.
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def as_column(values: Any) -> Any:
    """A list of numbers, or of equally long lists of them, as a tensor. The rest as it is."""
    if not isinstance(values, list | tuple | range) or not values:
        return values
    first = values[0]
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if not isinstance(first, int | float | np.generic):
        return values
    try:
        return as_tensor(np.array(values))
    except ValueError:  # Parts of different shapes.
        return values


def move(values: Any, like: Tensor) -> Any:
    """Nested tensors or arrays on the device of `like`, the floating-point ones in its dtype."""
    if not isinstance(values, Tensor):
        return tree_map_only(Tensor, partial(move, like=like), tree_map(as_tensor, values))
    dtype = like.dtype if values.dtype.is_floating_point else values.dtype
    if values.dtype is dtype and ((values.is_cpu and like.is_cpu) or values.device == like.device):
        return values
    return values.to(like.device, dtype)


def class_labels(target: Tensor, outputs: int, shape: Sequence[int] | None = None) -> Tensor:
    """Labels of any whole-number type as int64 in [0, outputs), of shape (rows,) unless given.

    With one output, which is decided by its sign, labels 0/1 or -1/+1 become 0/1.
    """
    target = fit_shape(target, (len(target),) if shape is None else shape)
    labels = target.long()
    if target.is_floating_point() and not torch.equal(labels.to(target.dtype), target):
        wrong = target[labels != target][0].item()
        raise ValueError(f"labels must be whole numbers, got {wrong}")
    low, high = map(int, labels.aminmax()) if labels.numel() else (0, 0)
    if outputs == 1 and low == -1 and bool((labels.abs() == 1).all()):
        return labels.clamp_min(0)
    if low < 0 or high >= max(outputs, 2):
        expected = "0/1 or -1/+1 for one output" if outputs == 1 else f"in 0..{outputs - 1}"
        raise ValueError(f"labels must be {expected}, got values from {low} to {high}")
    return labels


def fit_shape(target: Tensor, shape: Sequence[int]) -> Tensor:
    """The target in this shape, if only dimensions of size 1 differ. Nothing is broadcast."""
    if target.shape == shape:
        return target
    if [size for size in target.shape if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(
            f"the target must have shape {tuple(shape)} to match the model's output, "
            f"got {tuple(target.shape)}"
        )
    return target.reshape(tuple(shape))


def split_batch(batch: Any) -> tuple[Any, Any]:
    """(x, y) of a batch (x, y), (x1, x2, ..., y), (x,) or x. y is None where there is none."""
    if not isinstance(batch, tuple | list):
        return batch, None
    if len(batch) <= 2:
        return batch[0], batch[1] if len(batch) == 2 else None
    return tuple(batch[:-1]), batch[-1]


def _select(tensor: Tensor, index: Tensor | slice) -> Tensor:
    if isinstance(index, slice):
        return tensor[index]
    return tensor.index_select(0, index.to(tensor.device))


@dataclass(frozen=True)
class Rows:
    """Rows in a fixed order: either `tensors` in memory, or items of a `dataset` read on demand.

    `indices` are the positions of the rows in either; None stands for all the rows of `tensors`.
    """

    count: int
    tensors: Any = None
    dataset: Any = None
    indices: Tensor | None = None
    collate: Callable[[list[Any]], Any] = default_collate
    # The loader's batch size, where a batch may depend on which rows share it, as padding does.
    block: int | None = None

    def __len__(self) -> int:
        return self.count

    def columns(self, index: Tensor | slice = slice(None)) -> Any:
        """The rows at these positions as one batch, in the form that a DataLoader would give."""
        if self.indices is not None:
            index = self.indices[index]
        if self.dataset is None:
            if all(isinstance(column, Tensor) for column in self.tensors):
                return [_select(column, index) for column in self.tensors]
            return tree_map_only(Tensor, lambda column: _select(column, index), self.tensors)
        assert isinstance(index, Tensor)
        return self.collate([self.dataset[i] for i in index.tolist()])

    def take(self, index: Tensor | slice = slice(None)) -> tuple[Any, Any]:
        """(x, y) of the rows at these positions; all of them by default. Do not write to them."""
        return split_batch(self.columns(index))

    def batches(self, size: int) -> Iterator[tuple[Any, Any]]:
        """(x, y) for each run of `size` rows, in order."""
        return (self.take(slice(start, start + size)) for start in range(0, len(self), size))

    def digest(self) -> str:
        """A hash of all the rows, the same in every process."""
        with seeded(0):
            return digest([digest(batch) for batch in self.batches(1024)])

    def subset(self, index: Tensor) -> "Rows":
        """The rows at these positions, without reading them."""
        indices = index if self.indices is None else self.indices[index]
        return replace(self, count=len(index), indices=indices)


def _in_memory(columns: Sequence[Any]) -> Rows:
    tensors = tree_map(as_tensor, list(map(as_column, columns)))
    leaves = tree_leaves(tensors)
    if not leaves or not all(isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves):
        hint = ". A list must hold plain numbers, or equally long lists of them"
        kinds = ", ".join(type(column).__name__ for column in columns[:4])
        raise TypeError(
            f"data must be a pair of tensors or arrays, a Dataset or a DataLoader, got ({kinds})"
            + hint * any(isinstance(column, list) for column in columns)
        )
    counts = [len(leaf) for leaf in leaves]
    if len(set(counts)) > 1:
        hint = ". A list of tensors is read as several inputs: stack one that holds rows"
        raise ValueError(
            f"data's tensors must have the same number of rows, got {reprlib.repr(counts)}"
            + hint * (len(leaves) > len(columns))
        )
    dense = tree_map(lambda t: t if t.layout == torch.strided else _dense(t), tensors)
    return Rows(counts[0], tensors=tree_map(Tensor.detach, dense))


def _streamed(loader: DataLoader[Any]) -> Rows:
    """A stream has no indices, so it is read once and kept."""
    with seeded(0):
        batches = [batch if isinstance(batch, tuple | list) else [batch] for batch in loader]
    if not batches:
        return Rows(0, tensors=[])
    return _in_memory(tree_map(lambda *parts: torch.cat(parts), *batches))


def _sampled_indices(loader: DataLoader[Any]) -> list[int]:
    """The indices that a loader draws from, whatever its shuffling and its `drop_last`."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(sampler) is torch_data.BatchSampler:
        sampler = sampler.sampler
    if getattr(sampler, "replacement", False):
        raise ValueError(
            f"data's sampler must give each row once, got a {type(sampler).__name__} "
            "with replacement"
        )
    if type(sampler) is torch_data.RandomSampler and len(sampler) <= len(sampler.data_source):
        return list(range(len(sampler.data_source)))
    if type(sampler) is torch_data.SubsetRandomSampler:
        return [int(index) for index in sampler.indices]
    first, second = _drawn(sampler, 0), _drawn(sampler, 1)
    # A sampler that shuffles has no order that its user could know, so the dataset's serves.
    return sorted(first) if second and first != second else first


def _drawn(sampler: Any, seed: int) -> list[int]:
    with seeded(seed):
        drawn = list(sampler)
    is_batched = bool(drawn) and np.ndim(drawn[0]) > 0
    return [int(index) for index in (chain.from_iterable(drawn) if is_batched else drawn)]


def _is_plain(dataset: Any, kind: type[Any]) -> bool:
    """Whether a dataset reads its items as this class does: a subclass may transform them."""
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), name, None) is getattr(kind, name, None)
        for name in ("__getitem__", "__getitems__", "__len__")
    )


def _subset_indices(subset: Subset[Any], indices: Tensor) -> Tensor:
    inner = torch.as_tensor(subset.indices, device="cpu").long()[indices]
    return inner.where(inner >= 0, inner + len(subset.dataset))  # type: ignore[arg-type]


def _origins(dataset: Any, indices: Tensor) -> Iterator[tuple[int, Tensor]]:
    """For each underlying dataset, its id and the indices at which these rows lie in it."""
    if isinstance(dataset, Subset):
        yield from _origins(dataset.dataset, _subset_indices(dataset, indices))
    elif isinstance(dataset, torch_data.ConcatDataset):
        ends = dataset.cumulative_sizes
        for part, start, end in zip(dataset.datasets, [0, *ends], ends, strict=False):
            yield from _origins(part, indices[(indices >= start) & (indices < end)] - start)
    else:
        yield id(dataset), indices


def _check_distinct(dataset: Any, indices: Tensor) -> None:
    groups: dict[int, list[Tensor]] = {}
    for origin, positions in _origins(dataset, indices):
        groups.setdefault(origin, []).append(positions)
    for parts in groups.values():
        values, counts = torch.cat(parts).unique(return_counts=True)
        if (counts > 1).any():
            raise ValueError(
                f"data must give each row once, got index {int(values[counts.argmax()])} "
                f"{int(counts.max())} times, as sampling with replacement does"
            )


def indexed_rows(dataset: Any, indices: Tensor, collate: Callable[..., Any]) -> Rows:
    """A dataset's items at these indices. Tensors are indexed directly where that is the same."""
    while _is_plain(dataset, Subset):
        dataset, indices = dataset.dataset, _subset_indices(dataset, indices)
    if collate is not default_collate or not _is_plain(dataset, TensorDataset):
        return Rows(len(indices), dataset=dataset, indices=indices, collate=collate)
    rows = _in_memory(dataset.tensors)
    is_whole = torch.equal(indices, torch.arange(len(rows), device="cpu"))
    return rows if is_whole else rows.subset(indices)


def _loader_rows(loader: DataLoader[Any], distinct: bool) -> Rows:
    # A subclass may change its batches as it gives them out.
    is_plain = type(loader).__iter__ is DataLoader.__iter__ and loader.batch_sampler is not None
    if isinstance(loader.dataset, torch_data.IterableDataset):
        whole = partial(DataLoader, loader.dataset, loader.batch_size, collate_fn=loader.collate_fn)
        return _streamed(whole() if is_plain else loader)
    indices = torch.tensor(_sampled_indices(loader), dtype=torch.int64, device="cpu")
    if distinct:
        _check_distinct(loader.dataset, indices)
    return (
        indexed_rows(loader.dataset, indices, loader.collate_fn) if is_plain else _streamed(loader)
    )


def as_rows(data: Any, *, distinct: bool = True) -> Rows:
    """The rows of `data`, in an order that no shuffling, batch size or `drop_last` changes.

    Rows are told apart by index, so equal rows all count. An index that comes twice raises, unless
    `distinct` is false; a sampler with replacement always does.
    """
    if isinstance(data, Rows):
        rows = data
    elif isinstance(data, DataLoader):
        rows = _loader_rows(data, distinct)
        if rows.dataset is not None and (
            data.collate_fn is not default_collate or data.batch_size == 1
        ):
            rows = replace(rows, block=data.batch_size)
    elif isinstance(data, Mapping) or hasattr(data, "__array__") or hasattr(data, "toarray"):
        rows = _in_memory([data])
    elif isinstance(data, list) and all(isinstance(item, tuple | list) for item in data):
        raise TypeError(
            "data must be a pair of tensors or arrays, a Dataset or a DataLoader, got a list that "
            "could hold rows or batches: give DataLoader(data) for rows, or "
            "DataLoader(data, batch_size=None) for batches"
        )
    elif isinstance(data, tuple | list):
        rows = _in_memory(data)
    elif isinstance(data, torch_data.IterableDataset) or (
        hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, str)
    ):
        rows = _loader_rows(DataLoader(data, batch_size=256), distinct)
    else:
        rows = _in_memory([data])
    if not len(rows):
        raise ValueError("data must have at least one row, got none")
    return rows


def labelled_rows(data: Any) -> Rows:
    """As `as_rows`, for data that must have targets."""
    rows = as_rows(data)
    with seeded(0):
        if rows.take(slice(1))[1] is None:
            raise TypeError("data must hold (input, target) pairs, got inputs alone")
    return rows
