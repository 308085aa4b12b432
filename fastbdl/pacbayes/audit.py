"""Refuses models that may know the data in ways that the KL does not count."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastbdl.models import storage
from fastbdl.models.attributes import attributes, class_names, fingerprint
from fastbdl.models.copying import copy_module
from fastbdl.models.data import Rows, as_tensor
from fastbdl.models.head import call_module
from fastbdl.models.layout import flatten, named_tensors
from fastbdl.models.seeds import seeded
from fastbdl.models.tracing import tensors_in

_DECLARE = (
    "If these weights owe nothing to the rows that you will certify on, use "
    "Prior.from_weights(model, independent_of_data=True), or give this call that keyword"
)


def check_finite(name: str, model: nn.Module) -> None:
    for key, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise ValueError(f"{name} must have finite weights, got NaN or inf in {key}")


def _repeats(first: Tensor, second: Tensor) -> bool:
    """Whether two seeds gave the same values, or nearly, and these are not a mere pattern."""
    if first.shape != second.shape or not first.is_floating_point():
        return False
    pair = torch.stack([first.detach().flatten(), second.detach().flatten()]).cpu().double()
    if torch.equal(*pair):
        # Zeros, an identity or a forget-gate bias; or one constant, such as PReLU's slope.
        values = pair[0].unique()
        return len(values) > 1 and not torch.equal(values, values.round())
    return first.ndim > 1 and first.numel() >= 24 and bool(pair.corrcoef()[0, 1] > 0.95)


def _matrices(model: nn.Module) -> dict[str, Tensor]:
    """The parameters, and the matrices that are held as buffers or attributes."""
    held = {
        key: as_tensor(value)
        for key, value in [*model.named_buffers(), *attributes(model)]
        if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")
    }
    fixed = {key: tensor for key, tensor in held.items() if tensor.squeeze().ndim > 1}
    return {**dict(model.named_parameters()), **fixed}


def check_repeatable(rows: Rows) -> None:
    """A data set that transforms its items at random would be certified on other inputs."""
    if rows.dataset is None:
        return
    with seeded(0) as reseed:
        first = storage.digest(rows.take(slice(16)))
        reseed("again")
        if storage.digest(rows.take(slice(16))) != first:
            raise ValueError(
                "data must give the same row each time that it is read, but it has a random "
                "transform. Give the plain rows; Prior.learn takes augment= for training"
            )


def check_same_function(model: nn.Module, other: nn.Module, like: Tensor, x: Any) -> None:
    """Classes of one name can hold different code, so the two must agree on a batch."""
    outputs = []
    for each in (model, other):
        with seeded(0, like.device), torch.no_grad():
            outputs.append(tensors_in(call_module(copy_module(each).eval(), like, x)))
    if len(outputs[0]) != len(outputs[1]) or not all(
        a.shape == b.shape and a.allclose(b, equal_nan=True) for a, b in zip(*outputs, strict=True)
    ):
        raise ValueError(
            "the posterior must compute what the prior's model does with the same weights, but "
            "their outputs differ: was one of them built from other code?"
        )


def check_untrained(first: nn.Module, second: nn.Module) -> None:
    """Given a factory's models under two seeds, require that it makes random initialisations."""
    others = _matrices(second)
    names = [
        key for key, p in _matrices(first).items() if key in others and _repeats(p, others[key])
    ]
    weights = flatten(first)
    if not names and torch.equal(weights, flatten(second)) and (weights != weights.round()).any():
        names = ["weights"]
    if names:
        raise ValueError(
            f"make_model must return a random initialisation, but it gave the same {names[0]} "
            f"under two seeds: it may be handing back a trained model. {_DECLARE}"
        )
    for key, buffer in first.named_buffers():
        if key.endswith(("num_batches_tracked", "running_mean")) and buffer.any():
            raise ValueError(
                f"make_model must return an untrained model, but {key} shows that its running "
                f"statistics have seen data. {_DECLARE}"
            )


def check_matches_prior(name: str, model: nn.Module, prior: nn.Module) -> None:
    """Require that a model differs from the prior's in its trainable weights alone."""
    (weights, state), (prior_weights, prior_state) = named_tensors(model), named_tensors(prior)
    shapes = [
        [(key, tuple(tensor.shape)) for key, tensor in tensors.items()]
        for tensors in (weights, prior_weights)
    ]
    if shapes[0] != shapes[1] or class_names(model) != class_names(prior):
        raise ValueError(
            f"{name} must have the prior's layers and trainable parameters, {class_names(prior)} "
            f"with {shapes[1]}, got {class_names(model)} with {shapes[0]}"
        )
    for key in [*state, *prior_state]:
        own, other = state.get(key), prior_state.get(key)
        if own is None or other is None or not torch.equal(own.to(other), other):
            raise ValueError(
                f"{name} must have the prior's frozen weights and buffers, but {key} differs. "
                "The KL does not pay for those: keep BatchNorm in eval mode, so that its "
                "statistics stay the prior's, and make any weight that changes trainable"
            )
    found, expected = (fingerprint(copy_module(each).eval()) for each in (model, prior))
    # What the prior's model does not hold yet, such as a kept activation, cannot be an input.
    own_values = dict(found[1])
    changed = [
        key for key, value in expected[1] if value != "None" and own_values.get(key) != value
    ]
    if changed or found[2] != expected[2]:
        raise ValueError(
            f"{name} must have the prior's attributes and hooks, but they differ in "
            f"{changed[0] if changed else 'a hook'}. The KL pays only for trainable weights"
        )
