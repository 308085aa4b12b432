"""Tells whole-number features, which a model needs as floats, from indices and masks."""

from collections.abc import Callable
from itertools import combinations, count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fastbdl.models.seeds import seeded
from fastbdl.models.tracing import tensors_in

# Each subset of the whole-number inputs takes a trial call.
_MOST_TRIED = 5


def whole_numbers(values: Any) -> tuple[int, ...]:
    """The positions, among nested tensors, of those of an integer or boolean type."""
    kinds = (tensor.dtype for tensor in tensors_in(values))
    return tuple(
        i for i, kind in enumerate(kinds) if not (kind.is_floating_point or kind.is_complex)
    )


def as_floats(values: Any, positions: tuple[int, ...], dtype: torch.dtype) -> Any:
    """Nested tensors, with those at these positions in this type."""
    if not positions:
        return values
    position = count()
    return tree_map_only(
        Tensor, lambda t: t.to(dtype) if next(position) in positions else t, values
    )


def find_features(
    build: Callable[[], nn.Module], inputs: Any, like: Tensor
) -> tuple[int, ...] | None:
    """The fewest of the tensors in (args, kwargs) that must become floats for a module to run.

    `build` gives a copy of the module to try them on. The result is None if it never runs.
    """
    candidates = whole_numbers(inputs)
    sizes = range(len(candidates) + 1) if len(candidates) <= _MOST_TRIED else (0, len(candidates))
    if not candidates:
        return ()
    for size in sizes:
        for positions in combinations(candidates, size):
            args, kwargs = tree_map_only(
                Tensor, torch.clone, as_floats(inputs, positions, like.dtype)
            )
            try:
                with seeded(0, like.device), torch.inference_mode(False), torch.no_grad():
                    build().eval()(*args, **kwargs)
            except (RuntimeError, TypeError, ValueError, IndexError):
                continue
            return positions
    return None
