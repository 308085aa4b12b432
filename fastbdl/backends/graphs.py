"""Replays small, repeated calls from CUDA graphs: their launches cost more than their work."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastbdl.backends import select

R = TypeVar("R", Tensor, tuple[Tensor, Tensor])

MOST_BYTES = 2**24  # of arguments: past this, copying them in costs more than the launches
_MOST_GRAPHS = 12
_PLAIN_CALLS = 2  # they compile the kernels, which cannot be done while capturing


def _capture(call: Callable[[], R], device: torch.device) -> tuple[Callable[[], None], R]:
    """A function that repeats the call's kernels, and the tensors that they write."""
    graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # To free an old graph would spoil the capture.
    try:
        # A DataLoader's threads may go on using the device meanwhile.
        with (
            torch.cuda.device(device),
            torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
        ):
            return graph.replay, call()
    finally:
        if was_collecting:
            gc.enable()


def can_capture(tensor: Tensor) -> bool:
    return (
        tensor.is_cuda
        and select(tensor) == "triton"
        and not torch.cuda.is_current_stream_capturing()
    )


class _Graph:
    """One function on arguments of one kind, which it copies to addresses of its own."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._function, self._calls, self._device = function, 0, args[0].device
        self._args = [
            args[0].new_empty(arg.shape, dtype=arg.dtype) if isinstance(arg, Tensor) else arg
            for arg in args
        ]

    def _call(self) -> Any:
        with _keeping(None):  # Graphs do not nest.
            return self._function(*self._args)

    def __call__(self, args: tuple[Any, ...]) -> Any:
        for own, given in zip(self._args, args, strict=True):
            if isinstance(own, Tensor):
                own.copy_(given, non_blocking=True)
        self._calls += 1
        if self._calls <= _PLAIN_CALLS:
            return self._call()
        if self._calls == _PLAIN_CALLS + 1:
            self._replay, self._result = _capture(self._call, self._device)
        self._replay()
        if isinstance(self._result, Tensor):
            return self._result.clone()
        return tuple(tensor.clone() for tensor in self._result)


_graphs: ContextVar[dict[Any, _Graph] | None] = ContextVar("fastbdl_graphs", default=None)


@contextmanager
def _keeping(graphs: dict[Any, _Graph] | None) -> Iterator[None]:
    token = _graphs.set(graphs)
    try:
        yield
    finally:
        _graphs.reset(token)


def replaying() -> Any:
    """A context in which `replayed` keeps CUDA graphs. They are freed at its end."""
    return _keeping({})


def replayed(function: Callable[..., R], *args: Any) -> R:
    """function(*args), from a CUDA graph if it is small and has come up before within `replaying`.

    The first argument is a tensor, and those that are not tensors are hashable. The function
    changes none of them, records no gradient and never waits for the device. A replay repeats its
    kernels alone, so any other tensor that it reads or writes must stay where it is.
    """
    graphs = _graphs.get()
    if graphs is None or not can_capture(args[0]):
        return function(*args)
    key = function, *[(a.shape, a.dtype, a.device) if isinstance(a, Tensor) else a for a in args]
    if (graph := graphs.get(key)) is None:
        size = sum(arg.nbytes for arg in args if isinstance(arg, Tensor))
        if size > MOST_BYTES or len(graphs) >= _MOST_GRAPHS:
            return function(*args)
        graph = graphs[key] = _Graph(function, args)
    with torch.no_grad():
        return graph(args)
