"""Measures how far a block of code raises the process's resident memory."""

import re
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest


def _peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def peak_growth():
    """Gives a function that returns, after the block, the growth in bytes."""
    if sys.platform != "linux":
        pytest.skip("only Linux can reset the peak")
    Path("/proc/self/clear_refs").write_text("5")
    start = _peak()
    yield lambda: end - start
    end = _peak()
