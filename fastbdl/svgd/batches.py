"""The batches of each epoch: those that the user's DataLoader gives, without its cost."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from fastbdl.models.data import Rows, indexed_rows, labelled_rows, split_batch
from fastbdl.models.storage import digest
from fastbdl.models.tracing import tensors_in
from fastbdl.ops.checks import check_count

_DEFAULT_BATCH_SIZE = 256
_GATHERED_BYTES = 2**19
# A dataset is known by two hashes, each of evenly spaced items: of few, and of all that are cheap.
_HASHED_ITEMS = 2048
_MOST_HASHED_ITEMS, _MOST_HASHED_BYTES = 2**18, 2**30
LONGER_HASH = "the hash of the rest of the data"


def _generators(data: Any) -> list[torch.Generator]:
    if not isinstance(data, DataLoader):
        return []
    samplers = data.sampler, data.batch_sampler, getattr(data.batch_sampler, "sampler", None)
    found = [getattr(owner, "generator", None) for owner in (data, *samplers)]
    return [generator for generator in found if isinstance(generator, torch.Generator)]


@contextmanager
def keeping_generators(data: Any) -> Iterator[None]:
    """Put back the generators that a loader owns, so that the same call gives the same result."""
    states = [(generator, generator.get_state()) for generator in _generators(data)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


class Batches:
    """Iterates over one epoch as (x, y). Data that is not a loader is shuffled."""

    def __init__(self, data: Any, batch_size: int | None) -> None:
        with keeping_generators(data):
            self.rows = labelled_rows(data)
        self.generators = _generators(data)
        self._loader = data if isinstance(data, DataLoader) else None
        # The rows that a batch's indices refer to, unless the loader itself must be iterated.
        self._source: Rows | None = None
        if self._loader is None:
            given = _DEFAULT_BATCH_SIZE if batch_size is None else batch_size
            self._count = math.ceil(len(self.rows) / check_count("batch_size", given))
            self._source = self.rows
        elif batch_size is not None:
            raise ValueError(f"batch_size must be None with a DataLoader, got {batch_size}")
        elif isinstance(data.dataset, IterableDataset):
            with keeping_generators(data):
                self._count = sum(1 for _ in data)
        else:
            self._count = len(data)
            if type(data) is DataLoader and data.batch_sampler is not None:
                everything = torch.arange(len(data.dataset), device="cpu")
                rows = indexed_rows(data.dataset, everything, data.collate_fn)
                self._source = rows if rows.dataset is None else None
        columns: Any = None if self._source is None else self._source.tensors
        is_flat = columns is not None and all(isinstance(column, Tensor) for column in columns)
        self._is_small = is_flat and sum(column.nbytes for column in columns) <= _GATHERED_BYTES
        # The bytes of one row, if the data is a tensor of inputs and a tensor of targets.
        self.row_bytes = sum(c[:1].nbytes for c in columns) if is_flat and len(columns) == 2 else 0
        if not self._count:
            raise ValueError(
                "dataloader must give a batch in each epoch, got none: "
                "is drop_last set with fewer rows than batch_size, or can it be read only once?"
            )

    def __len__(self) -> int:
        return self._count

    @property
    def is_in_memory(self) -> bool:
        """Whether taking a batch runs none of the user's code."""
        return self._source is not None and self._source.dataset is None

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        if self._source is None:
            assert self._loader is not None
            # Only an iterator that starts its workers draws a seed, so persistent ones start anew.
            loader = copy.copy(self._loader)
            loader._iterator = None
            return map(split_batch, loader)
        if self._loader is None and self._count == 1:
            return iter([self._source.take()])
        order, sizes = self._epoch()
        if self._is_small:  # One gather for the epoch costs little more than one for a batch.
            columns = self._source.columns(order)
            parts = (column.split_with_sizes(sizes) for column in columns)
            return map(split_batch, zip(*parts, strict=True))
        return self._parts(order, sizes)

    def _parts(self, order: Tensor, sizes: list[int]) -> Iterator[tuple[Any, Any]]:
        """The rows in this order, cut into parts of these sizes."""
        assert self._source is not None
        rows = self._source.subset(order)
        if rows.indices is not None and rows.tensors is not None:  # To a GPU once, not by part.
            device = tensors_in(rows.tensors)[0].device
            rows = replace(rows, indices=rows.indices.to(device, non_blocking=True))
        return (rows.take(slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0)))

    def stretches(self, most: int, most_bytes: int) -> Iterator[tuple[Any, Any, tuple[int, ...]]]:
        """The same epoch as (x, y, sizes), with up to `most` batches of these sizes joined."""
        assert self._source is not None
        if self._loader is None and self._count == 1:
            yield *self._source.take(), (len(self.rows),)
            return
        order, sizes = self._epoch()
        count = min(most, max(1, most_bytes // (max(sizes) * self.row_bytes)))
        groups = [tuple(sizes[i : i + count]) for i in range(0, len(sizes), count)]
        for part, group in zip(self._parts(order, [*map(sum, groups)]), groups, strict=True):
            yield *part, group

    def _epoch(self) -> tuple[Tensor, list[int]]:
        """The indices of an epoch's rows, and the size of each batch."""
        loader: Any = self._loader
        if loader is None:
            # Batches of one size, near enough: a last batch of one row would be mostly noise.
            size, longer = divmod(len(self.rows), self._count)
            sizes = [size + 1] * longer + [size] * (self._count - longer)
            return torch.randperm(len(self.rows), device="cpu"), sizes
        # A loader first draws a seed for its workers; without that the shuffle would differ.
        _draw_seed(loader.generator)
        sampler = loader.batch_sampler
        if type(sampler) is not BatchSampler:
            batches = list(sampler)
            return _as_indices(chain.from_iterable(batches)), list(map(len, batches))
        order = _epoch_order(sampler.sampler)
        whole, left = divmod(order.shape[0], sampler.batch_size)
        if left and sampler.drop_last:
            order, left = order[:-left], 0
        return order, [sampler.batch_size] * whole + [left] * (left > 0)

    def sample(self) -> tuple[Any, Any]:
        """The first rows, as many as a batch has: a model may rely on that number."""
        given = None if self._loader is None else self._loader.batch_size
        return self.rows.take(slice(given or 8))

    def _spaced(self, count: int) -> Iterator[tuple[Any, Any]]:
        """At most so many evenly spaced rows, one by one."""
        index = torch.arange(0, len(self.rows), math.ceil(len(self.rows) / count), device="cpu")
        return self.rows.subset(index).batches(1)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What tells these batches from others. A dataset that is huge is known by a sample."""
        rows, loader = self.rows, self._loader
        items = list(rows.batches(4096) if rows.dataset is None else self._spaced(_HASHED_ITEMS))
        batching = None if loader is None else (loader.batch_size, type(loader.sampler).__name__)
        settings = {
            "the number of rows": len(rows),
            "the hash of the data": digest(*items),
            "the number of batches": self._count,
            "the batching": batching,
        }
        if rows.dataset is not None and len(rows) > _HASHED_ITEMS:
            size = max(1, sum(tensor.nbytes for tensor in tensors_in(items)) // len(items))
            count = min(_MOST_HASHED_ITEMS, _MOST_HASHED_BYTES // size)
            if count > _HASHED_ITEMS:
                settings[LONGER_HASH] = digest(*map(digest, self._spaced(count)))
        return settings


def _epoch_order(sampler: Any) -> Tensor:
    """What iterating the sampler gives. In Python that can take longer than a row's gradient."""
    if type(sampler) is SequentialSampler:
        return torch.arange(len(sampler), device="cpu")
    if type(sampler) is not RandomSampler or sampler.generator is not None:
        return _as_indices(sampler)
    generator = torch.Generator().manual_seed(int(_draw_seed(None)))
    return torch.randperm(len(sampler.data_source), generator=generator, device="cpu")[
        : len(sampler)
    ]


def _draw_seed(generator: torch.Generator | None) -> Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)


def _as_indices(values: Any) -> Tensor:
    return torch.from_numpy(np.fromiter(values, np.int64))
