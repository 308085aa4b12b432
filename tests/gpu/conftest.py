"""What the tests of the Triton backend share."""

import dataclasses
import importlib.util
import os

import pytest
import torch

from fastbdl import use_backend


def _hasten():
    """Halve the time that the interpreter takes, by dropping work that changes no result."""
    from triton.runtime import interpreter

    # Overflow is tested for in every integer operation, but reported only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # The language is swapped for NumPy at each call of a device function. Once a launch will do.
    swap, run, swapped = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def swap_once(function):
        library = function.__module__.startswith("triton.")
        if library not in swapped:
            swapped.add(library)
            return swap(function)

    def run_afresh(*args, **kwargs):
        swapped.clear()
        return run(*args, **kwargs)

    interpreter._patch_lang = swap_once
    interpreter.GridExecutor.__call__ = run_afresh


if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]
elif os.environ.get("TRITON_INTERPRET") == "1":
    _hasten()


@pytest.fixture
def gpu():
    """Forces the Triton backend, and gives the GPU or else the CPU, where it is interpreted."""
    with use_backend("triton"):
        yield torch.device("cuda" if torch.cuda.is_available() else "cpu")
