"""A pretended accelerator: CPU tensors with real values that follow a GPU's rules on devices.

Fake and meta tensors have no values, so they cannot go through code that looks at its results.
"""

import weakref

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)

_WAITING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal"}
_ON_HOST_ONLY = {"numpy", "__array__"}
_INDEXING = {"__getitem__", "__setitem__"}
_MIXING = {"copy_", "_has_compatible_shallow_copy_type", "__set__"}


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


class Accelerator(TorchFunctionMode):
    """Within this, DEVICE is a device of its own. `waits` lists the reads that would stall it."""

    def __init__(self):
        super().__init__()
        self._storages, self.waits = weakref.WeakSet(), []

    def holds(self, tensor):
        return _storage(tensor) in self._storages

    def _place(self, result):
        self._storages.update(_storage(t) for t in _tensors(result) if not t.is_meta)
        return result

    def _move(self, tensor, converted, to_device):
        if converted is tensor and self.holds(tensor) != to_device:
            converted = tensor.clone()
        if self.holds(tensor) and not to_device:
            self.waits.append("a copy to the host")
        return self._place(converted) if to_device else converted

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        tensors = _tensors((args, kwargs))
        held = any(map(self.holds, tensors))
        if name == "__get__" and held and function.__self__.__name__ in ("device", "is_cpu"):
            return DEVICE if function.__self__.__name__ == "device" else False
        result = function(*args, **kwargs)
        named = kwargs.get("device")
        if name in ("to", "cpu", "type_as"):
            places = [a for a in (*args[1:], named) if isinstance(a, str | torch.device | Tensor)]
            place = places[0] if places else "cpu" if name == "cpu" else args[0]
            there = self.holds(place) if torch.is_tensor(place) else torch.device(place) == DEVICE
            return self._move(args[0], result, there)
        if named is not None and torch.is_tensor(result):
            there = torch.device(named) == DEVICE
            if there and kwargs.get("generator") is not None:
                raise RuntimeError(f"{name} needs a generator on the device")
            source = tensors[0] if tensors and tensors[0] is result else None
            if source is not None:
                return self._move(source, result, there)
            return self._place(result) if there else result
        if not held:
            return result
        if name in _ON_HOST_ONLY:
            raise RuntimeError(f"{name} was called on a tensor on the device")
        if name in _WAITING:
            self.waits.append(name)
        if name in _MIXING:
            return result
        if name in _INDEXING:
            # Indices may be on the host, and a slice may be filled from anywhere.
            indices = _tensors(args[1])
            if not self.holds(args[0]) and any(map(self.holds, indices)):
                raise RuntimeError("a tensor on the host was indexed from the device")
            tensors = _tensors((args[0], args[2:])) if indices else []
        if any(t.ndim and not t.is_meta and not self.holds(t) for t in tensors):
            raise RuntimeError(f"{name} got tensors on the host and on the device")
        return self._place(result)
