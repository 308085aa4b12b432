"""A step of bound optimisation by `csrc/training.cpp`."""

from typing import Any

from torch import Tensor

from fastbdl.backends.chain import Chain
from fastbdl.backends.native import run


def surrogate_gradient(
    gaussian: Tensor, x: Tensor, labels: Tensor, chain: Chain, *others: Any
) -> None:
    run("surrogate_gradient", gaussian, x, labels, chain.table, *others)


def update(*arguments: Any) -> None:
    run("update_posterior", *arguments)
