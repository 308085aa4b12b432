"""Errors of a chain with Gaussian weights: by whole networks, or a fresh network for each row."""

from fastbdl.backends import dispatch
from fastbdl.backends.reference import errors as reference

count_errors = dispatch(reference.count_errors)
count_row_errors = dispatch(reference.count_row_errors)
mistakes = reference.mistakes
