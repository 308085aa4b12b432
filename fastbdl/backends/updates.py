"""The elementwise passes of a training step, on the backend of their particles."""

from fastbdl.backends import dispatch
from fastbdl.backends.reference import updates as reference

posterior_score = dispatch(reference.posterior_score)
adam_ascent = dispatch(reference.adam_ascent)
