"""The fused MLP primitives, on the backend of their weights."""

from fastbdl.backends import dispatch
from fastbdl.backends.reference import mlp as reference

mlp_forward = dispatch(reference.mlp_forward)
mlp_backward = dispatch(reference.mlp_backward)
mlp_squared_error = dispatch(reference.mlp_squared_error)
mlp_cross_entropy = dispatch(reference.mlp_cross_entropy)
