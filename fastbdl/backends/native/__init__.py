"""Threaded SIMD C++ for CPU float32: loads the module of the best instruction set."""

import importlib
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

_forced_isa: ContextVar[str | None] = ContextVar(
    "fastbdl_isa", default=os.environ.get("FASTBDL_ISA") or None
)


@cache
def _load(isa: str) -> ModuleType:
    return importlib.import_module(f"_fastbdl.{isa}")


@cache
def isas() -> tuple[str, ...]:
    """The instruction sets that are built and that this processor runs, best first."""
    if importlib.util.find_spec("_fastbdl") is None:
        return ()
    runnable = [*_load("baseline").supported_isas(), "wide"]
    return tuple(isa for isa in runnable if importlib.util.find_spec(f"_fastbdl.{isa}"))


def isa() -> str:
    """The instruction set in use."""
    forced = _forced_isa.get()
    if forced is None:
        return isas()[0]
    if forced not in isas():
        raise RuntimeError(f"the instruction set {forced!r} cannot run here; these can: {isas()}")
    return forced


@contextmanager
def use_isa(name: str) -> Iterator[None]:
    """Force an instruction set in this thread, as `FASTBDL_ISA` does for a process."""
    token = _forced_isa.set(name)
    try:
        isa()
        yield
    finally:
        _forced_isa.reset(token)


def module() -> ModuleType:
    """The compiled module of the instruction set in use."""
    return _load(isa())


def run(kernel: str, *args: Any) -> Any:
    """Call a C++ kernel on contiguous tensors, with torch's thread count as its last argument."""
    arrays = [to_dlpack(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
    return getattr(module(), kernel)(*arrays, torch.get_num_threads())
