"""The two halves of a step of bound optimisation."""

from fastbdl.backends import dispatch
from fastbdl.backends.reference import training as reference

surrogate_gradient = dispatch(reference.surrogate_gradient)
update = dispatch(reference.update)
surrogate = reference.surrogate
DECAYS = reference.DECAYS
