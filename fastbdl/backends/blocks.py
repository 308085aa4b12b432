"""The primitives over two blocks of particles, each on the backend of its particles."""

from fastbdl.backends import dispatch
from fastbdl.backends.reference import blocks as reference

cross_forces = dispatch(reference.cross_forces)
bracket_distances = dispatch(reference.bracket_distances)
