"""Error counts by `csrc/errors.cpp`."""

from torch import Tensor

from fastbdl.backends.chain import Chain
from fastbdl.backends.native import run
from fastbdl.backends.noise import Noise


def count_errors(
    mean: Tensor, std: Tensor, x: Tensor, labels: Tensor, chain: Chain, draws: int, noise: Noise
) -> Tensor:
    counts = labels.new_zeros(draws)
    run("count_errors", mean, std, x, labels, chain.table, noise, counts)
    return counts


def count_row_errors(
    mean: Tensor, std: Tensor, x: Tensor, labels: Tensor, chain: Chain, passes: int, noise: Noise
) -> Tensor:
    errors = run("count_row_errors", mean, std, x, labels, chain.table, passes, noise)
    return labels.new_tensor(errors)
