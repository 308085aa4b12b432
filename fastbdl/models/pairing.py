"""Runs k networks on k rows, one row each: by vmap where that gives what a loop gives."""

import warnings
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from fastbdl.backends import sampling
from fastbdl.backends.noise import Noise
from fastbdl.models.classifier import Classifier, least_rows, select_rows, two_or_more
from fastbdl.models.layout import bind
from fastbdl.models.local import LocalDraws, find_layers

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def _pooled(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    """max_pool2d over small square windows, as maxima of slices. None for any other form."""
    stride = stride or kernel_size
    if kernel_size not in (2, 3) or type(stride) is not int or (padding, dilation) != (0, 1):
        return None
    if ceil_mode or return_indices:
        return None
    for dim in (-2, -1):
        x = reduce(torch.maximum, x.unfold(dim, kernel_size, stride).unbind(-1))
    return x


class _PlainOperations(TorchFunctionMode):
    """Spells out the fused recurrent layers, which vmap cannot batch.

    Attention layers, seeing a mode, leave their own fused path too. On a CPU, torch's max pooling
    is not vectorised, and takes longer than the convolutions before it.
    """

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The other form, with a tensor of lengths first, is for packed sequences.
        if func in _RECURRENT and isinstance(args[3], bool):
            with torch.backends.mkldnn.flags(False, None, None, None):
                return decomposition_table[getattr(torch.ops.aten, func.__name__).input](*args)
        if func is F.max_pool2d and args and args[0].is_cpu:
            pooled = _pooled(*args, **(kwargs or {}))
            if pooled is not None:
                return pooled
        return func(*args, **(kwargs or {}))


class Pairs:
    """A network for each row. `run` maps k draws of N(`mean`, `std`^2) and k rows to their logits.

    The rows lead with (k, 1), and the logits are (k, classes). The batch `x` serves to choose how.
    """

    def __init__(self, classifier: Classifier, mean: Tensor, std: Tensor, x: Any) -> None:
        self._classifier, self.mean, self.std = classifier, mean, std
        model, like = classifier.model, classifier.like
        # A private copy: the module may keep what it computes in an attribute.
        self._layout = model.layout.fork()
        self._state = [tensor[0] for tensor in model.state.values()]
        self._copies = least_rows(model.module(mean), like, x)
        self._rebuilds = model.plan(like[None], x).rebuilds
        self.local: LocalDraws | None = None

        flat = sampling.sample(mean, std, 2, Noise(0))
        ends = partial(tree_map_only, Tensor, lambda t: torch.stack([t[:1], t[-1:]]), x)
        is_batched = _agrees(lambda: self.vmap(flat, ends()), self.loop(flat, ends()))
        self.run = self.vmap if is_batched else self.loop
        # Under vmap no branch depends on the values, so all rows use the layers as this one does.
        if is_batched and not self._rebuilds and mean.dtype == like.dtype:
            call = partial(self._one, row=select_rows(ends(), 0))
            if layers := find_layers(call, self._layout.split(flat[0])):
                self._adopt(layers, ends)
        self._layout = model.layout.fork()

    def _adopt(self, layers: dict[int, int | None], ends: Callable[[], Any]) -> None:
        """Draws these layers' outputs if, with no noise, that gives the mean network's logits."""
        expected = self.loop(self.mean.repeat(2, 1), ends())
        self.local = local = LocalDraws(self._layout, layers, self.mean, self.std)
        if _agrees(lambda: self.vmap(local.mean.repeat(2, 1), ends()), expected):
            self.mean, self.std = local.mean, local.std
        else:
            self.local = None

    def _one(self, weights: list[Tensor], row: Any) -> Tensor:
        classifier, layout = self._classifier, self._layout
        row = two_or_more(row) if self._copies > 1 else row
        inputs = bind(layout.module, classifier.like, (row,), {})
        output = layout.run(weights, self._state, *inputs, rebuild=self._rebuilds)
        return classifier.logits(output, self._copies)[0]

    def loop(self, flat: Tensor, rows: Any) -> Tensor:
        flat = flat.to(self._classifier.like.dtype)
        networks = zip(*(part.unbind() for part in self._layout.split(flat)), strict=True)
        return torch.stack(
            [self._one(list(w), select_rows(rows, i)) for i, w in enumerate(networks)]
        )

    def vmap(self, flat: Tensor, rows: Any) -> Tensor:
        local, flat = self.local, flat.to(self._classifier.like.dtype)

        def one(parts: list[Tensor], row: Any) -> Tensor:
            call = partial(self._one, row=row)
            return call(parts) if local is None else local.run(call, parts)

        with _PlainOperations(), sdpa_kernel(SDPBackend.MATH):
            return torch.vmap(one, randomness="different")(
                (local or self._layout).split(flat), rows
            )


def _agrees(call: Callable[[], Tensor], expected: Tensor) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*performance drop")
            return bool((call() - expected).norm() <= 1e-3 * expected.norm())
    except Exception:  # The user's code may fail in any way on batched tensors.
        return False
