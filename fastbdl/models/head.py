"""Splits a model into a fixed feature extractor, which need run only once, and a trainable head."""

from contextlib import ExitStack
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
        """The head's input, if each of its layers hands its output untouched to the next."""
        # What enters and leaves the layers, in order: (layer, tensor, the tensor's version).
        events: list[tuple[nn.Module, Any, int]] = []
        features: list[Tensor] = []

        def note(layer: nn.Module, value: Any) -> None:
            events.append((layer, value, value._version if isinstance(value, Tensor) else -1))

        def enter(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            note(layer, args[0] if len(args) == 1 and not kwargs else None)
            if layer is self._tail[0] and isinstance(events[-1][1], Tensor):
                features.append(args[0].clone())

        with ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
            for layer in self._tail.children():
                hook = layer.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                stack.enter_context(hook)
                stack.enter_context(layer.register_forward_hook(lambda m, _, z: note(m, z)))
            note(self._whole, call_module(self._whole, self._like, x))
        layers, values, versions = zip(*events[-2 * len(self._tail) - 1 :], strict=True)
        expected = (*(layer for layer in self._tail for _ in ("in", "out")), self._whole)
        if layers != expected or len(features) != 1 or min(versions) < 0:
            return None
        links = range(1, len(values), 2)
        if any(values[i] is not values[i + 1] or versions[i] != versions[i + 1] for i in links):
            return None
        return features[0] if features[0].shape[:1] == values[-1].shape[:1] else None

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
