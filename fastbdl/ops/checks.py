"""Argument checks that the ops and the layers above them share."""

import math
import numbers
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def check_floats(name: str, value: Any, *dims: str) -> None:
    """Require a dense floating-point tensor with one dimension for each name in `dims`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {value.dtype}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got the layout {value.layout}")
    if value.ndim != len(dims):
        raise ValueError(f"{name} must have shape ({', '.join(dims)}), got {tuple(value.shape)}")


def check_alike(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    """Require the device and dtype of another argument. Autocast mixes dtypes, so it may."""
    if value.device != other.device:
        raise ValueError(
            f"{name} must be on {other_name}'s device, {other.device}, got {value.device}"
        )
    if value.dtype != other.dtype and not (
        torch.float64 not in (value.dtype, other.dtype)
        and torch.is_autocast_enabled(value.device.type)
    ):
        raise TypeError(f"{name} must have {other_name}'s dtype, {other.dtype}, got {value.dtype}")


def check_count(name: str, value: Any, least: int = 1) -> int:
    """Require a whole number of at least `least`, and return it as an int."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral | torch.SymInt):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    count: Any = value if isinstance(value, torch.SymInt) else int(value)
    if count < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return count


def check_positive(name: str, value: Any) -> float:
    """Require a finite number above zero, and return it as a float."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)


def _addresses(tensor: Tensor) -> np.ndarray:
    """An array at the tensor's addresses, on whatever device: for geometry, never to be read."""
    size = tensor.element_size()
    interface = {
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(step * size for step in tensor.stride()),
        "typestr": f"|V{size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def check_apart(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    """Require that two real tensors share no element. They may interleave in one buffer."""
    if value.is_contiguous() and other.is_contiguous():
        overlap = -other.nbytes < other.data_ptr() - value.data_ptr() < value.nbytes
    else:
        overlap = np.shares_memory(_addresses(value), _addresses(other))
    if overlap:
        raise ValueError(f"{name} must not share memory with {other_name}, but it overlaps it")


def working(tensor: Tensor) -> Tensor:
    """The tensor in the type that kernels compute in: half precision becomes float32."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def in_dtype_of(result: Tensor, first: Tensor, second: Tensor | None = None) -> Tensor:
    """A working result in its inputs' own type. Where autocast mixed two, it stays float32."""
    if result.dtype == first.dtype or (second is not None and second.dtype != first.dtype):
        return result
    return result.to(first.dtype)
