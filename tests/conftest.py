"""Runs any test that asks for `device` on every backend and instruction set."""

import os
from contextlib import ExitStack

import hypothesis
import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

import fastbdl
from fastbdl.backends import native, obstacle

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")

NATIVE = [f"native-{isa}" for isa in native.isas()]
TRITON = [] if obstacle("triton", torch.device("cuda"), torch.float32) else ["triton"]


def _force(name):
    backend, _, isa = name.partition("-")
    with ExitStack() as stack:
        stack.enter_context(fastbdl.use_backend(backend))
        if isa:
            stack.enter_context(native.use_isa(isa))
        on_gpu = backend == "triton" and torch.cuda.is_available()
        yield torch.device("cuda" if on_gpu else "cpu")


@pytest.fixture(params=["reference", *NATIVE, *TRITON])
def device(request):
    """Forces each backend in turn, and gives the device that its tensors belong on."""
    yield from _force(request.param)


@pytest.fixture(params=["reference", *NATIVE, *(TRITON if torch.cuda.is_available() else [])])
def fast_device(request):
    """As `device`, without Triton's interpreter, for inputs that it would take minutes over."""
    yield from _force(request.param)


@pytest.fixture(params=NATIVE)
def isa(request):
    """Forces the native backend on each instruction set."""
    yield from _force(request.param)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
