"""Splits a model into a fixed feature extractor, which need run only once, and a trainable head."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fastbdl.models.copying import copy_module
from fastbdl.models.flat import FlatModel
from fastbdl.models.layout import bind


def call_module(module: nn.Module, like: Tensor, x: Any) -> Any:
    """module(x), on a copy of x that it may write to."""
    args, kwargs = tree_map_only(Tensor, torch.clone, bind(module, like, (x,), {}))
    return module(*args, **kwargs)


def _trainable(module: nn.Module) -> list[int]:
    return [id(p) for p in module.parameters() if p.requires_grad]


def _last_layers(module: nn.Module) -> list[nn.Module]:
    """The deepest run of sibling modules that holds every trainable weight, with those after it."""
    children = [child for child in module._modules.values() if child is not None]
    holders = [i for i, child in enumerate(children) if _trainable(child)]
    if not holders or _trainable(nn.Sequential(*children)) != _trainable(module):
        return [module]
    first, *rest = children[holders[0] :]
    return [*(_last_layers(first) if len(holders) == 1 else [first]), *rest]


class Head:
    """The last layers of a model, as a `model` over the same flat vector, and their `features`.

    The order in which submodules are registered only suggests the split. Every use checks it.
    """

    def __init__(self, whole: nn.Module, like: Tensor) -> None:
        self._whole, self._like = whole, like
        self._tail = nn.Sequential(*_last_layers(whole)).eval()
        self.model = FlatModel(self._tail)

    @classmethod
    def find(cls, whole: nn.Module, other: nn.Module, like: Tensor, x: Any) -> "Head | None":
        """The head of a model, of which these are two copies with different weights, or None."""
        head = cls(whole, like)
        features, others = head._run(x), cls(other, like)._run(x)
        if features is None or others is None or not torch.equal(features, others):
            return None
        return head

    def _run(self, x: Any) -> Tensor | None:
        calls: list[Any] = []

        def record(_: nn.Module, args: tuple[Any, ...]) -> None:
            calls.append(tree_map_only(Tensor, torch.clone, args))

        with torch.no_grad():
            with self._tail[0].register_forward_pre_hook(record):
                expected = call_module(self._whole, self._like, x)
            if not calls or len(calls[0]) != 1 or not isinstance(features := calls[0][0], Tensor):
                return None
            try:
                found = self._tail(features.clone())
            except Exception:  # The user's layers, called in an order that was only a guess.
                return None
        if not isinstance(found, Tensor) or not isinstance(expected, Tensor):
            return None
        same = found.shape == expected.shape and found.allclose(expected, 0, 0, equal_nan=True)
        return features if same and features.shape[:1] == expected.shape[:1] else None

    def features(self, x: Any) -> Tensor:
        """What the head receives when the model is called on x."""
        features = self._run(x)
        if features is None:
            raise ValueError("the model must use its last layers in the same way for every batch")
        return features

    def attach(self, trained: nn.Module) -> nn.Module:
        """A copy of the whole model with the parameters and buffers of this copy of the head."""
        whole = copy_module(self._whole)
        nn.Sequential(*_last_layers(whole)).load_state_dict(trained.state_dict())
        return whole
