"""The pairwise primitives, each on the backend of its particles."""

from fastbdl.backends import dispatch
from fastbdl.backends.reference import pairwise as reference

pair_matrix = dispatch(reference.pair_matrix)
pair_gradient = dispatch(reference.pair_gradient)
median_distance = dispatch(reference.median_distance)
direction = dispatch(reference.direction)
stein_sum = dispatch(reference.stein_sum)
usable_lengthscale = dispatch(reference.usable_lengthscale)
