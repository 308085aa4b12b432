"""Sums and statistics over all pairs of particles, tile by tile in float64.

With D = |x_i - y_j|^2, a kernel k(D) has the slope b = -2 dk/dD: particle j pushes particle i by
b (x_i - y_j). A `lengthscale` is a 0-d tensor like x. `distances`, where given, is
`pair_matrix(x, None, None)`; where it is None, no n x n matrix may be stored. From 64 columns on, a
backend must read it and not work it out again: a rank's x may be only some of the columns.

Every backend meets the accuracy contract in docs/ops.md and repeats its results bit for bit.
A distance that is not finite, a row's distance to itself included, is NaN.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_BLOCK = 768  # rows on each side of a tile
_CHUNK = 2**19  # values in a temporary slice of particles
SORTED_ROWS = 2048  # up to here, the distances are few enough to hold at once
_DIGIT = 16  # bits that one counting pass resolves


def wide_dtype(x: Tensor) -> torch.dtype:
    """The widest floating-point type on x's device."""
    return torch.float32 if x.device.type == "mps" else torch.float64


def kernel_and_slope(distances: Tensor, lengthscale: Tensor, kernel: str) -> tuple[Tensor, Tensor]:
    """k(D) and b(D), differentiable."""
    precision = lengthscale.to(distances.dtype) ** -2
    if kernel == "rbf":
        k = torch.exp(distances * (-precision / 2))
        return k, k * precision
    k = torch.rsqrt(1 + distances * precision)
    return k, k**3 * precision


def stein_trace(distances: Tensor, k: Tensor, slope: Tensor, d: int, kernel: str) -> Tensor:
    """The trace of the kernel's mixed second derivative: d b - 4 D k''(D)."""
    return slope * (d - (1 if kernel == "rbf" else 3) * distances * slope / k.clamp_min(1e-30))


def _slices(size: int, step: int) -> Iterator[slice]:
    step = max(step, 1)
    return (slice(start, start + step) for start in range(0, size, step))


def _tiles(n: int, m: int | None) -> Iterator[tuple[slice, slice]]:
    """Row and column ranges that cover an (n, m) matrix, or an (n, n) one's upper triangle."""
    for i in _slices(n, _BLOCK):
        yield from ((i, j) for j in _slices(m or n, _BLOCK) if m or j.start >= i.start)


def _centred_chunks(x: Tensor, y: Tensor, diagonal: bool) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Ranges of columns, with x and y there relative to y's middle row: one tensor if diagonal."""
    for columns in _slices(x.shape[1], _CHUNK // max(len(x), len(y))):
        centre = y[len(y) // 2, columns].to(wide_dtype(x))
        left = x[:, columns] - centre
        yield columns, left, left if diagonal else y[:, columns] - centre


def _differences(x: Tensor, y: Tensor, pairs: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Batches of (i, j, x[i] - y[j]) for the pairs that a mask marks."""
    rows, columns = pairs.nonzero(as_tuple=True)
    for batch in _slices(len(rows), _CHUNK // x.shape[1]):
        i, j = rows[batch], columns[batch]
        yield i, j, x[i].to(wide_dtype(x)).sub_(y[j])


def _cancels_below(x: Tensor) -> float:
    """A pair this much closer (squared) than it is to the centre loses x's digits in a product."""
    return 2.0**-4 if x.dtype == wide_dtype(x) else 2.0**-20


def _distance_tile(x: Tensor, y: Tensor, diagonal: bool) -> Tensor:
    tile = x.new_zeros(len(x), len(y), dtype=wide_dtype(x))
    if x.shape[1] <= 4:
        for left, right in zip(x.to(tile.dtype).T, y.to(tile.dtype).T, strict=True):
            difference = left[:, None] - right
            tile.addcmul_(difference, difference)
    else:
        x_norms, y_norms = tile.new_zeros(len(x), 1), tile.new_zeros(len(y))
        for _, left, right in _centred_chunks(x, y, diagonal):
            tile.addmm_(left, right.T, alpha=-2)
            if not diagonal:
                x_norms += left.square_().sum(1, keepdim=True)
                y_norms += right.square_().sum(1)
        if diagonal:
            y_norms = tile.diagonal() / -2
            x_norms = y_norms[:, None]
        norms = x_norms + y_norms
        tile += norms
        close = ~(tile.sub(norms, alpha=_cancels_below(x)) >= 0)
        if diagonal:
            close.triu_(int(norms.isfinite().all()))
            tile.fill_diagonal_(0)
        for i, j, difference in _differences(x, y, close):
            tile[i, j] = difference.square_().sum(1)
    if diagonal:
        tile = tile.triu() + tile.triu(1).T
    return tile.masked_fill_(tile > torch.finfo(x.dtype).max, torch.nan)


def _distance_tiles(x: Tensor, distances: Tensor | None) -> Iterator[tuple[slice, slice, Tensor]]:
    for i, j in _tiles(len(x), None):
        if distances is None:
            yield i, j, _distance_tile(x[i], x[j], i == j)
        else:
            yield i, j, distances[i, j].to(wide_dtype(x))


def _add_forces(
    out: Tensor,
    x: Tensor,
    y: Tensor,
    slope: Tensor,
    farness: Tensor,
    diagonal: bool,
    attraction: tuple[Tensor, Tensor] | None = None,
) -> None:
    """out[i] += sum_j slope[i, j] (x[i] - y[j]), plus (k @ score)[i] for attraction = (k, score).

    Where k is a multiple of the slope, give that ratio as a 0-d k: one product then serves both
    sums. `farness` is proportional to the squared distances.
    """
    own = slope.diagonal()[:, None]
    if diagonal:
        slope = slope.clone()
        slope.diagonal().mul_(0)
    close = (farness <= farness[:, len(y) // 2, None] * _cancels_below(x) ** 2) & (slope != 0)
    apart = slope.masked_fill(close, 0)
    mass = apart.sum(1, keepdim=True)
    for columns, left, right in _centred_chunks(x, y, diagonal):
        forces = left * mass if diagonal else left.mul_(mass)
        if attraction is not None:
            k, score = attraction[0], attraction[1][:, columns]
            if k.ndim:
                forces.addmm_(k, score.to(forces.dtype))
            else:
                right.addcmul_(score, k, value=-1)
                if diagonal:
                    forces.addcmul_(own * k, score)
        out[:, columns].add_(forces.addmm_(apart, right, alpha=-1))
    for i, j, difference in _differences(x, y, close):
        if attraction is not None and attraction[0].ndim == 0:
            difference.addcmul_(attraction[1][j], attraction[0])
        forces = difference.mul_(slope[i, j, None]).to(out.dtype)
        out.index_put_((i,), forces, accumulate=True)


def _accumulator(x: Tensor, m: int) -> Tensor:
    """Zeros like x, wide if several tiles will add to them."""
    return torch.zeros_like(x, dtype=wide_dtype(x) if m > _BLOCK else x.dtype)


def pair_matrix(x: Tensor, y: Tensor | None, lengthscale: Tensor | None) -> Tensor:
    """(n, m): the squared distances or, given a lengthscale, the RBF kernel of them.

    y = None stands for x, and makes the result exactly symmetric.
    """
    other = x if y is None else y
    if lengthscale is None and max(len(x), len(other)) <= _BLOCK:
        return _distance_tile(x, other, y is None).to(x.dtype)
    out = x.new_empty(len(x), len(other))
    for i, j in _tiles(len(x), None if y is None else len(y)):
        tile = _distance_tile(x[i], other[j], y is None and i == j)
        out[i, j] = tile if lengthscale is None else kernel_and_slope(tile, lengthscale, "rbf")[0]
        if y is None and i != j:
            out[j, i] = out[i, j].T
    return out


def pair_gradient(
    x: Tensor, y: Tensor | None, lengthscale: Tensor | None, matrix: Tensor, grad: Tensor
) -> Tensor:
    """(n, d): the gradient in x of sum(grad * matrix), for matrix = pair_matrix(x, y, lengthscale).

    `matrix` and `grad` may have any strides, zero included.
    """
    other, wide = x if y is None else y, wide_dtype(x)
    out = _accumulator(x, len(other))
    for i, j in _tiles(len(x), len(other)):
        weights = grad[i, j].to(wide) + (grad[j, i].T if y is None else 0)
        tile = matrix[i, j].to(wide)
        if lengthscale is None:
            slope, farness = 2 * weights + 0 * tile, tile
        else:
            slope, farness = -weights * tile / lengthscale.to(wide) ** 2, -tile.log()
        _add_forces(out[i], x[i], other[j], slope, farness, y is None and i == j)
    return out.to(x.dtype)


def _stein_forces(
    x: Tensor,
    score: Tensor,
    lengthscale: Tensor,
    kernel: str,
    distances: Tensor | None,
    out: Tensor,
    attraction: float,
    repulsion: float,
    trace: Tensor | None = None,
) -> None:
    """out[i] += sum_j attraction k score[j] + repulsion b (x[i] - x[j]).

    A 0-d `trace` receives the sum of `stein_trace` as well.
    """
    ratio = lengthscale.to(x.device, wide_dtype(x)).square() * (attraction / repulsion)
    for i, j, tile in _distance_tiles(x, distances):
        k, slope = kernel_and_slope(tile, lengthscale, kernel)
        if trace is not None:
            trace += stein_trace(tile, k, slope, x.shape[1], kernel).sum() * (1 if i == j else 2)
        slope = slope.mul_(repulsion)
        k = ratio if kernel == "rbf" else k.mul_(attraction)
        _add_forces(out[i], x[i], x[j], slope, tile, i == j, (k, score[j]))
        if i != j:
            _add_forces(out[j], x[j], x[i], slope.T, tile.T, False, (k.t(), score[i]))


def direction(
    x: Tensor,
    score: Tensor,
    lengthscale: Tensor,
    kernel: str,
    distances: Tensor | None,
    out: Tensor,
) -> None:
    """out[i] = sum_j (k score[j] + b (x[i] - x[j])) / n, for the kernel "rbf" or "imq"."""
    total = out.zero_() if len(x) <= _BLOCK else _accumulator(x, len(x))
    _stein_forces(x, score, lengthscale, kernel, distances, total, 1 / len(x), 1 / len(x))
    out.copy_(total)


def stein_sum(
    x: Tensor, score: Tensor, lengthscale: Tensor, kernel: str, distances: Tensor | None
) -> Tensor:
    """0-d, in `wide_dtype`: the Stein kernel summed over all n^2 pairs.

    That is sum_ij k score[i].score[j] + 2 b score[i].(x[i] - x[j]) + `stein_trace`. Near
    convergence these terms almost cancel, so rounding must be unbiased and long sums wide.
    """
    forces, trace = _accumulator(x, len(x)), x.new_zeros((), dtype=wide_dtype(x))
    _stein_forces(x, score, lengthscale, kernel, distances, forces, 1, 2, trace)
    chunks = forces.mul_(score).view(-1).split(_CHUNK)
    return sum((chunk.sum(dtype=trace.dtype) for chunk in chunks), trace)


def usable_lengthscale(
    value: Tensor, factor: float, at_zero: float, least: float, most: float
) -> Tensor:
    """0-d: value * factor, or `at_zero` for 0; NaN if that is not between `least` and `most`."""
    scale = torch.where(value == 0, at_zero, value * factor)
    return scale.where((scale >= least) & (scale <= most), torch.nan)


def _upper_values(x: Tensor, distances: Tensor | None) -> Iterator[Tensor]:
    for i, j, tile in _distance_tiles(x, distances):
        values = tile[torch.ones_like(tile, dtype=torch.bool).triu_(1)] if i == j else tile
        yield values.to(x.dtype).flatten()


def _select(x: Tensor, distances: Tensor | None, ranks: list[int]) -> Tensor:
    """The squared distances of two equal or adjacent ranks. Non-negative floats sort as bits."""
    keys_dtype = torch.int32 if x.dtype == torch.float32 else torch.int64
    found = [(0, rank) for rank in ranks]  # leading bits, and the rank among keys that have them
    for shift in reversed(range(0, 8 * x.element_size(), _DIGIT)):
        counts = {prefix: x.new_zeros(2**_DIGIT, dtype=torch.int64) for prefix, _ in found}
        for values in _upper_values(x, distances):
            keys = values.abs().view(keys_dtype) >> shift
            for prefix, count in counts.items():
                digits = keys[keys >> _DIGIT == prefix] & (2**_DIGIT - 1)
                count += torch.bincount(digits, minlength=2**_DIGIT)
        for which, (prefix, rank) in enumerate(found):
            digit = int((counts[prefix].cumsum(0) <= rank).sum())
            found[which] = (prefix << _DIGIT | digit, rank - int(counts[prefix][:digit].sum()))
    return torch.tensor([key for key, _ in found], dtype=keys_dtype, device=x.device).view(x.dtype)


def _middle_ranks(zeros: int, pairs: int) -> list[int]:
    """The ranks of the middle distances or, if the median is 0, of the middle positive ones."""
    skipped = zeros if pairs // 2 < zeros < pairs else 0
    return [skipped + (pairs - skipped - 1) // 2, skipped + (pairs - skipped) // 2]


def _median_of_few(distances: Tensor) -> float:
    # NumPy's masks and its vectorised partition are several times faster than torch's.
    held = distances.detach().cpu().numpy()[np.tri(len(distances), k=-1, dtype=bool)]
    if math.isnan(held.max()):
        return math.nan
    lower, upper = _middle_ranks(int(np.count_nonzero(held == 0)), len(held))
    held.partition(upper)
    return (math.sqrt(held[: lower + 1].max()) + math.sqrt(held[upper])) / 2


def median_distance(x: Tensor, distances: Tensor | None) -> Tensor:
    """0-d: the exact median of |x[i] - x[j]| over i < j, for n >= 2.

    If that is 0, the median of the positive ones, or 0 if there is none. NaN if any is NaN.
    """
    if len(x) <= SORTED_ROWS:
        matrix = pair_matrix(x, None, None) if distances is None else distances
        return x.new_full((), _median_of_few(matrix))
    zeros = 0
    for values in _upper_values(x, distances):
        if values.isnan().any():
            return x.new_full((), torch.nan)
        zeros += int((values == 0).sum())
    return _select(x, distances, _middle_ranks(zeros, math.comb(len(x), 2))).sqrt().mean()
