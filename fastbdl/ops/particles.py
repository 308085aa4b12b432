"""What the kernel ops share: checks of particles and lengthscales, and the median rule."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from fastbdl.backends import pairwise
from fastbdl.backends.reference.pairwise import SORTED_ROWS
from fastbdl.ops.checks import check_alike, check_floats, check_positive, in_dtype_of, working
from fastbdl.ops.library import define

Lengthscale = float | Tensor | Literal["median"]

KERNELS = ("rbf", "imq")
# Within these, l^2 and the squared distances that matter beside it are normal numbers.
_LENGTHSCALES = {torch.float32: (1e-15, 1e15), torch.float64: (1e-145, 1e145)}


def check_particles(x: Any) -> None:
    """Require x to be (n, d), with at least one particle and one column."""
    check_floats("x", x, "n", "d")
    if x.numel() == 0:
        raise ValueError(f"x must have a row and a column at least, got shape {tuple(x.shape)}")


def check_like_particles(name: str, value: Any, x: Tensor) -> None:
    """Require x's shape, device and dtype."""
    check_floats(name, value, "n", "d")
    if value.shape != x.shape:
        raise ValueError(f"{name} must have x's shape, {tuple(x.shape)}, got {tuple(value.shape)}")
    check_alike(name, value, "x", x)


def check_kernel(kernel: Any) -> None:
    if not isinstance(kernel, str) or kernel not in KERNELS:
        raise ValueError(f"kernel must be one of {KERNELS}, got {kernel!r}")


def _check_range(name: str, value: float, dtype: torch.dtype) -> None:
    least, most = _LENGTHSCALES[dtype]
    if not least <= value <= most:
        raise ValueError(
            f"{name} must be between {least} and {most} for particles in {dtype}, got {value}: "
            "rescale them"
        )


def as_lengthscale(lengthscale: Any, x: Tensor) -> Tensor | None:
    """A user's lengthscale as a 0-d tensor of the working x's type, or None for the median rule.

    A number stays on the host, as torch's own scalars do, where it is checked without a launch.
    """
    if isinstance(lengthscale, str):
        if lengthscale != "median":
            raise ValueError(f'lengthscale must be "median" or a number, got {lengthscale!r}')
        return None
    if not isinstance(lengthscale, Tensor):
        value = check_positive("lengthscale", lengthscale)
        _check_range("lengthscale", value, x.dtype)
        if torch.compiler.is_compiling():  # scalar_tensor would recompile for every value.
            return x.new_ones(()) * value
        return torch.scalar_tensor(value, dtype=x.dtype, device="cpu")
    if lengthscale.numel() != 1:
        raise ValueError(f"lengthscale must hold one number, got shape {tuple(lengthscale.shape)}")
    if lengthscale.is_complex() or lengthscale.dtype == torch.bool:
        raise TypeError(f"lengthscale must be a real number, got {lengthscale.dtype}")
    return lengthscale.reshape(()).to(x.device, x.dtype)


def checked(lengthscale: Tensor) -> Tensor:
    """Refuse a bad value inside an op. Reading it would stall a GPU, so there it becomes NaN."""
    least, most = _LENGTHSCALES[lengthscale.dtype]
    if not lengthscale.is_cpu:
        return pairwise.usable_lengthscale(lengthscale, 1.0, 0.0, least, most)
    value = lengthscale.item()
    # NaN passes: it is what the median rule gives for particles that hold one.
    if value < least or value > most:
        _check_range("lengthscale", check_positive("lengthscale", value), lengthscale.dtype)
    return lengthscale


def stored_distances(x: Tensor) -> Tensor | None:
    """The (n, n) squared distances if they are few and costly, or None to have them streamed."""
    n, d = x.shape
    is_costly = d >= 64 and n <= min(4096, 4 * d)
    if is_costly or (x.dtype == torch.float64 and n <= SORTED_ROWS):  # Float64 has no kernels.
        return pairwise.pair_matrix(x, None, None)
    return None


def median_rule(x: Tensor, distances: Tensor | None) -> Tensor:
    """The lengthscale with 2 l^2 = med^2 / log n, for contiguous x."""
    n = x.shape[0]
    if n == 1:
        return 1 + 0 * x.abs().amax()
    median = pairwise.median_distance(x, distances)
    factor = (2 * math.log(n)) ** -0.5
    if not x.is_cpu:
        return pairwise.usable_lengthscale(median, factor, 1.0, *_LENGTHSCALES[x.dtype])
    value = median.item() * factor
    if value == 0 and torch.equal(x[1:], x[:-1]):
        value = 1
    elif not math.isnan(value):
        _check_range("the median rule's lengthscale", value, x.dtype)
    return median.fill_(value)


@define(fake=lambda x: x.new_empty(()))
def _median_lengthscale(x: Tensor) -> Tensor:
    x = x.contiguous()
    return median_rule(x, stored_distances(x))


def median_lengthscale(x: Tensor) -> Tensor:
    """The lengthscale l with 2 l^2 = med^2 / log n (Liu & Wang 2016), as a 0-d tensor.

    x is (n, d), and med is the exact median of the n (n - 1) / 2 distances between different rows.
    If med is 0, the median of the positive distances stands in; if there is none, l = 1.
    The result carries no gradient.

    >>> x = torch.tensor([[0.0], [1.0], [3.0], [7.0]])
    >>> median_lengthscale(x) * math.sqrt(2 * math.log(4))
    tensor(3.5000)
    """
    check_particles(x)
    return in_dtype_of(_median_lengthscale(working(x.detach())), x)
