"""Runs k networks on k rows, one row each: by vmap where that gives what a loop gives."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from fastbdl.models.classifier import Classifier, select_rows

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class _PlainOperations(TorchFunctionMode):
    """Spells out the fused recurrent layers, which vmap cannot batch.

    Attention layers, seeing a mode, leave their own fused path too.
    """

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The other form, with a tensor of lengths first, is for packed sequences.
        if func in _RECURRENT and isinstance(args[3], bool):
            with torch.backends.mkldnn.flags(False, None, None, None):
                return decomposition_table[getattr(torch.ops.aten, func.__name__).input](*args)
        return func(*args, **(kwargs or {}))


def pair_runner(classifier: Classifier, flat: Tensor, x: Any) -> Callable[[Tensor, Any], Tensor]:
    """A function from (k, d) weights and inputs that lead with (k, 1) to (k, classes) logits.

    `flat`, two weight vectors, and the batch `x` serve to choose it.
    """
    # A private copy: the module may keep what it computes in an attribute.
    model, layout = classifier.model, classifier.model.layout.fork()
    state = [tensor[0] for tensor in model.state.values()]

    def one(weights: list[Tensor], row: Any) -> Tensor:
        inputs = model.bind(classifier.like, (row,), {})
        return classifier.logits(layout.run(weights, state, *inputs))

    def loop(flat: Tensor, rows: Any) -> Tensor:
        networks = zip(*(part.unbind() for part in layout.split(flat)), strict=True)
        return torch.stack([one(list(w), select_rows(rows, i)) for i, w in enumerate(networks)])

    def vmap(flat: Tensor, rows: Any) -> Tensor:
        with _PlainOperations(), sdpa_kernel(SDPBackend.MATH):
            return torch.vmap(one, randomness="different")(layout.split(flat), rows)

    def ends() -> Any:
        return tree_map_only(Tensor, lambda t: torch.stack([t[:1], t[-1:]]), x)

    expected = loop(flat, ends())
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*performance drop")
            agrees = bool((vmap(flat, ends()) - expected).norm() <= 1e-3 * expected.norm())
    except Exception:  # The user's code may fail in any way on batched tensors.
        agrees = False
    layout = model.layout.fork()
    return vmap if agrees else loop
