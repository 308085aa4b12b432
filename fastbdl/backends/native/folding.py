"""Multiplies out two Linear layers that have nothing between them, by `csrc/mlp_fold.cpp`.

W2 (W1 h + b1) + b2 is one layer. Forming it once costs far less than a second product on many rows.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from fastbdl.backends import native
from fastbdl.backends.chain import Activation, Chain, Layer

# Fewer multiply-adds than this, saved for each particle, do not repay two more calls.
_LEAST_SAVED = 2**15


@dataclass(frozen=True)
class Folding:
    """Layer i of `folded`, over `size` weights, is one or two of `chain`'s, from starts[i] on."""

    chain: Chain
    folded: Chain
    starts: tuple[int, ...]
    size: int

    def weights(self, weights: Tensor) -> Tensor:
        """The folded chain's, from the original's."""
        out = weights.new_empty(weights.shape[0], self.size)
        native.run("fold", weights, self.chain.table, self.folded.table, self.starts, out)
        return out

    def gradient(self, weights: Tensor, folded: Tensor) -> Tensor:
        """In the original's weights, from that in the folded chain's."""
        grad = torch.zeros_like(weights)
        native.run(
            "unfold", weights, self.chain.table, self.folded.table, self.starts, folded, grad
        )
        return grad


def _pays(first: Layer, second: Layer, rows: int) -> bool:
    apart = rows * first.outputs * (first.inputs + second.outputs)
    # Forming the layer runs at about half the speed of applying it.
    together = (rows + 2 * first.outputs) * (first.inputs + 1) * second.outputs
    return first.activation == Activation.IDENTITY and apart - together > _LEAST_SAVED


@lru_cache(maxsize=256)
def _plan(chain: Chain, rows: int) -> Folding | None:
    layers, starts, size = list[Layer](), [0], 0
    while (start := starts[-1]) < len(chain.layers):
        pair = chain.layers[start : start + 2]
        parts = pair if len(pair) == 2 and _pays(pair[0], pair[1], rows) else pair[:1]
        inputs, outputs = parts[0].inputs, parts[-1].outputs
        has_bias, end = any(part.bias is not None for part in parts), size + inputs * outputs
        layers.append(
            replace(parts[-1], inputs=inputs, weight=size, bias=end if has_bias else None)
        )
        starts.append(start + len(parts))
        size = end + outputs * has_bias
    if len(layers) == len(chain.layers) or chain.shares_weights:
        return None
    return Folding(chain, Chain(tuple(layers), chain.log_softmax), tuple(starts), size)


def find_folding(chain: Chain, rows: int) -> Folding | None:
    """How to run this chain on this many rows with fewer layers, if that is faster."""
    for layer in chain.layers[:-1]:
        if layer.activation == Activation.IDENTITY:
            return _plan(chain, rows)
    return None
