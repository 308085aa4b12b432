"""The elementwise passes of a training step on the CPU: `csrc/updates.cpp`."""

from functools import partial

from fastbdl.backends import native

posterior_score = partial(native.run, "posterior_score")
adam_ascent = partial(native.run, "adam_ascent")
