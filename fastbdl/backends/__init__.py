"""Chooses the backend that runs a primitive.

Primitives come in families. `reference/<family>.py` defines a family, `native/<family>.py` and
`triton/<family>.py` hold functions of the same names and signatures, and `<family>.py` in this
package wraps each in `dispatch` for the layers above. Primitives check nothing: they take
contiguous tensors on one device, in float32 or float64, and record no gradients.
"""

import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch

from fastbdl.backends import native

P = ParamSpec("P")
R = TypeVar("R")

BACKENDS = ("triton", "native", "reference")
_NOT_BUILT = "the native module is not built; reinstall with GCC or Clang and Python's headers"
_NO_TRITON = "Triton is not installed"

_forced: ContextVar[str | None] = ContextVar(
    "fastbdl_backend", default=os.environ.get("FASTBDL_BACKEND") or None
)


@cache
def obstacle(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a backend cannot take tensors of this kind, or None if it can."""
    if backend == "reference":
        return None
    if dtype != torch.float32:
        return f"it takes float32, not {dtype}"
    if backend == "native":
        if device.type != "cpu":
            return f"it takes CPU tensors, not {device.type}"
        return None if native.isas() else _NOT_BUILT
    if importlib.util.find_spec("triton") is None:
        return _NO_TRITON
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return f"it takes CUDA tensors, not {device.type}, unless TRITON_INTERPRET=1"
    return None


def _check_name(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")


@cache
def _select(forced: str | None, device: torch.device, dtype: torch.dtype) -> str:
    if forced is None:
        best = "triton" if device.type == "cuda" else "native"
        reason = obstacle(best, device, dtype)
        if reason in (_NOT_BUILT, _NO_TRITON):
            warnings.warn(f"fastbdl runs on its slower reference backend: {reason}", stacklevel=2)
        return "reference" if reason else best
    _check_name(forced)
    if reason := obstacle(forced, device, dtype):
        raise RuntimeError(f"the {forced} backend was forced, but {reason}")
    return forced


def select(tensor: torch.Tensor) -> str:
    """The backend that computes on this tensor."""
    return _select(_forced.get(), tensor.device, tensor.dtype)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force "triton", "native" or "reference" in this thread.

    `FASTBDL_BACKEND` does so for a process. An op that a forced backend cannot run raises.
    Backward passes on CUDA run on autograd's own threads, which only the variable reaches.

    >>> import fastbdl
    >>> with fastbdl.use_backend("reference"):
    ...     fastbdl.backends.select(torch.zeros(1))
    'reference'
    """
    _check_name(name)
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def dispatch(definition: Callable[P, R]) -> Callable[P, R]:
    """Make a reference primitive run on the backend of its first argument, a float tensor."""
    family = definition.__module__.rpartition(".")[2]

    @cache
    def implementation(backend: str) -> Callable[..., R]:
        module = importlib.import_module(f"{__name__}.{backend}.{family}")
        return getattr(module, definition.__name__)

    @wraps(definition)
    def primitive(*args: Any, **kwargs: Any) -> R:
        return implementation(select(args[0]))(*args, **kwargs)

    return primitive
