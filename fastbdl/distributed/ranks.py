"""Collectives that fail together.

A rank that raises would leave the others waiting in their next collective. So each collective here
begins with a meeting, in which every rank sends the others a few numbers, and a rank that has
failed comes to the next meeting to say so. Buffers are allocated before the meeting: nothing can
fail between it and the transfer.

Only `all_to_all_single` and `all_reduce` are used, which gloo and NCCL both have.
"""

import hashlib
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import IntEnum
from itertools import pairwise
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fastbdl.distributed.errors import Failure, RankError

T = TypeVar("T")

# A process group, or None. Some builds of torch have no such class to name.
Group = Any

_NUMBERS = 6  # that a rank can bring to a meeting


class _Purpose(IntEnum):
    FAILURE = 0
    END = 1
    NUMBERS = 2
    OBJECTS = 3
    SUM = 4
    EXCHANGE = 5


def shares(count: int, parts: int) -> list[range]:
    """range(count) in consecutive parts. The first are longer by one, and the last may be empty.

    >>> shares(7, 3)
    [range(0, 3), range(3, 5), range(5, 7)]
    """
    size, longer = divmod(count, parts)
    ends = [part * size + min(part, longer) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(ends)]


class Ranks:
    """This process's place in a group. With None it is alone, and nothing is sent.

    Every rank must call the same methods in the same order, inside `together`. Tensors may be on
    any device: those that the group's backend does not take travel through one that it does.

    >>> ranks = Ranks(None)
    >>> with ranks.together():
    ...     ranks.agree(count=5)
    ...     ranks.sum(torch.tensor(sum(ranks.share(5))))
    tensor(10)
    """

    def __init__(self, group: Group) -> None:
        self.group, self.rank, self.size = group, 0, 1
        if group is None:
            return
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "group must be a torch.distributed process group that this process belongs to, "
                f"such as torch.distributed.group.WORLD, or None, got {group!r:.60}"
            )
        self.rank, self.size = group.rank(), group.size()
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._direct = {kind for kind, name in backends.items() if kind == "cpu" or name != "gloo"}
        self._home = torch.device("cpu")
        if "cpu" not in backends:
            kind = next(iter(backends))
            current = torch.device(kind, torch.get_device_module(kind).current_device())
            self._home = group.bound_device_id or current

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self

    def share(self, count: int) -> range:
        """This rank's part of range(count). It may be empty."""
        return shares(count, self.size)[self.rank]

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block that all ranks finish, or all leave by an exception. Blocks may nest.

        A rank that fails raises its own exception, and the others a `RankError` that quotes it.
        """
        if self.group is None:
            yield
            return
        try:
            yield
        except Exception as error:
            if self.group.group_name not in getattr(error, "fastbdl_known_to", ()):
                with suppress(RankError):
                    self._meet(_Purpose.FAILURE, failure=Failure.of(error))
                self._known(error).add_note(f"raised on rank {self.rank} of {self.size}")
            raise
        self._meet(_Purpose.END)

    def agree(self, **settings: Any) -> None:
        """Raise ValueError on every rank unless these plain values are equal on all."""
        if self.group is None:
            return
        hashed = hashlib.blake2b(pickle.dumps(settings), digest_size=6).digest()
        if len({each for (each,) in self.gather_numbers(int.from_bytes(hashed))}) == 1:
            return
        first, *others = self.gather_objects(settings)  # Equal values may pickle differently.
        for rank, theirs in enumerate(others, 1):
            for name in first | theirs:
                values = first.get(name), theirs.get(name)
                if values[0] != values[1] and repr(values[0]) != repr(values[1]):  # NaN is itself.
                    raise ValueError(
                        f"{name} must be the same on every rank, got {values[0]!r:.200} on rank 0 "
                        f"and {values[1]!r:.200} on rank {rank}"
                    )

    def seed(self, seed: int | None, resolve: Callable[[int | None], int]) -> int:
        """One seed for all: the one that all were given or, for None, what rank 0 resolves."""
        resolved = resolve(seed)
        self.agree(seed=None if seed is None else resolved)
        return self.gather_objects(resolved)[0]

    def gather_numbers(self, *numbers: float) -> list[list[float]]:
        """Up to six numbers from each rank, as float64. It costs no more than the meeting."""
        if self.group is None:
            return [list(map(float, numbers))]
        return self._meet(_Purpose.NUMBERS, numbers)

    def gather_objects(self, value: T) -> list[T]:
        """Each rank's value, by pickle. Tensors in it must be on the CPU."""
        if self.group is None:
            return [value]
        message = pickle.dumps(value)
        sizes = [size for (size,) in self._meet(_Purpose.OBJECTS, [len(message)])]
        return self._swap_messages(message, sizes)

    def collect(self, value: T) -> list[T]:
        """As `gather_objects` on rank 0, and empty on the others. For large values."""
        if self.group is None:
            return [value]
        message = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        values = []
        # One rank at a time, as all of them together may not fit on a GPU.
        for source, (size,) in enumerate(self.gather_numbers(len(message))):
            sent, received = [0] * self.size, [0] * self.size
            sent[0], received[source] = (
                int(size) * (self.rank == source),
                int(size) * (not self.rank),
            )
            arrived = self.exchange(message[: sent[0]], sent, received)
            if not self.rank:
                values.append(pickle.loads(arrived.numpy().data))
        return values

    def gather(self, rows: Tensor, counts: Sequence[int] | None = None) -> Tensor:
        """All ranks' rows in rank order. Giving each rank's number of rows saves a meeting."""
        if self.group is None:
            return rows
        if counts is None:
            counts = [int(count) for (count,) in self.gather_numbers(len(rows))]
        return self.exchange(torch.cat([rows] * self.size), [len(rows)] * self.size, counts)

    def sum(self, tensor: Tensor) -> Tensor:
        """Replace a tensor by its sum over the ranks, and return it. Integers add exactly."""
        if self.group is None:
            return tensor
        carried = tensor.to(self._carrier(tensor)).contiguous()
        sizes = self._meet(_Purpose.SUM, [carried.nbytes])
        if any(size != sizes[0] for size in sizes):
            raise ValueError(f"every rank must add a tensor of one size, got {sizes} bytes")
        self._run(dist.all_reduce, carried)
        return tensor if carried is tensor else tensor.copy_(carried)

    def exchange(
        self, rows: Tensor, sent: Sequence[int], received: Sequence[int], out: Tensor | None = None
    ) -> Tensor:
        """Send each rank in turn its number of `rows`, and return those received, in rank order.

        `out`, if given, is contiguous and receives them.
        """
        if self.group is None:
            return rows if out is None else out.copy_(rows)
        if out is None:
            out = rows.new_empty(sum(received), *rows.shape[1:])
        carrier, width = self._carrier(rows), math.prod(rows.shape[1:]) * rows.element_size()
        arrived = out if out.device == carrier else torch.empty_like(out, device=carrier)
        buffers = _as_bytes(arrived), _as_bytes(rows.detach().to(carrier).contiguous())
        widths = self._meet(_Purpose.EXCHANGE, [width])
        if any(each != widths[0] for each in widths):
            raise ValueError(f"every rank must send rows of one size, got {widths} bytes")
        splits = ([count * width for count in counts] for counts in (received, sent))
        self._run(dist.all_to_all_single, *buffers, *splits)
        return out if arrived is out else out.copy_(arrived)

    def _known(self, error: Exception) -> Exception:
        """Mark an error that this group's other ranks need not be told of, or cannot be."""
        vars(error).setdefault("fastbdl_known_to", []).append(self.group.group_name)
        return error

    def _carrier(self, tensor: Tensor) -> torch.device:
        return tensor.device if tensor.device.type in self._direct else self._home

    def _run(self, collective: Callable[..., Any], *args: Any) -> None:
        try:
            collective(*args, group=self.group)
        except RuntimeError as error:
            lost = RankError(
                f"rank {self.rank} lost contact with another, which has died or not made this call"
            )
            raise self._known(lost) from error

    def _meet(
        self, purpose: _Purpose, numbers: Sequence[float] = (), failure: Failure | None = None
    ) -> list[list[float]]:
        """Each rank's numbers. Raises on every rank if one has failed or came for another thing."""
        message = b"" if failure is None else pickle.dumps(failure)
        card = [purpose, len(message), *numbers, *[0] * (_NUMBERS - len(numbers))]
        sent = torch.tensor([card] * self.size, dtype=torch.float64, device=self._home)
        received = torch.empty_like(sent)
        self._run(dist.all_to_all_single, received, sent)
        cards = received.tolist()
        purposes = [_Purpose(int(card[0])) for card in cards]
        if _Purpose.FAILURE in purposes:
            rank = purposes.index(_Purpose.FAILURE)
            failures = self._swap_messages(message, [card[1] for card in cards])
            raise self._known(failures[rank].as_error(rank))
        if len(set(purposes)) > 1:
            calls = ", ".join(each.name.lower() for each in purposes)
            raise self._known(
                RankError(f"every rank must make the same calls in the same order, got: {calls}")
            )
        return [card[2 : 2 + len(numbers)] for card in cards]

    def _swap_messages(self, message: bytes, sizes: Sequence[float]) -> list[Any]:
        lengths = list(map(int, sizes))
        # torch.frombuffer refuses an empty buffer.
        sent = torch.frombuffer(bytearray(message * self.size + b"."), dtype=torch.uint8)[:-1]
        sent = sent.to(self._home)
        received = sent.new_empty(sum(lengths))
        self._run(dist.all_to_all_single, received, sent, lengths, [len(message)] * self.size)
        parts = received.cpu().split(lengths)
        return [pickle.loads(part.numpy().tobytes()) if len(part) else None for part in parts]


def _as_bytes(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory. Neither gloo nor NCCL takes every dtype."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
