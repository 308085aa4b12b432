"""The fused MLP primitives on the CPU."""

from fastbdl.backends.reference.mlp import (
    mlp_backward,
    mlp_cross_entropy,
    mlp_forward,
    mlp_squared_error,
)

__all__ = ["mlp_backward", "mlp_cross_entropy", "mlp_forward", "mlp_squared_error"]
