"""What a module's own code reads from outside it: globals and captured variables."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

from fastbdl.models.copying import closure_values

SCALARS = (bool, int, float, str, type(None))
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def _functions(model: nn.Module) -> Iterator[FunctionType]:
    for part in model.modules():
        for function in (type(part).forward, *vars(part).values()):
            if isinstance(function, FunctionType) and not str(function.__module__).startswith(
                "torch."
            ):
                yield function


def _readers(model: nn.Module) -> Iterator[Callable[[], Any]]:
    """For each variable that a forward names, and each field of one, a function that reads it."""
    for function in dict.fromkeys(_functions(model)):
        code, scope, cells = function.__code__, function.__globals__, function.__closure__ or ()
        variables: list[Callable[[], Any]] = [
            partial(scope.get, name) for name in code.co_names if name in scope
        ]
        variables += [
            partial(getattr, cells[i], "cell_contents") for i, _ in closure_values(function)
        ]
        keys = [*code.co_names, *(key for key in code.co_consts if isinstance(key, str))]
        for read in variables:
            yield read
            value = read()
            fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            yield from (partial(fields.get, key) for key in keys if key in fields)


def outside_settings(model: nn.Module) -> list[Callable[[], Any]]:
    """Readers of the plain values, such as `config.slope`, that a remembered chain may rest on."""
    return [read for read in _readers(model) if isinstance(read(), (*SCALARS, np.generic))]


def outside_generators(model: nn.Module) -> list[Any]:
    return [value for read in _readers(model) if isinstance(value := read(), GENERATORS)]
