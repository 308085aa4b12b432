"""Refuses models that may know the data in ways that the KL does not count."""

import torch
from torch import Tensor, nn

from fastbdl.models.attributes import attributes, class_names, fingerprint
from fastbdl.models.copying import copy_module
from fastbdl.models.layout import flatten, named_tensors

_DECLARE = (
    "If these weights owe nothing to the rows that you will certify on, use "
    "Prior.from_weights(model, independent_of_data=True)"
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
    return first.numel() >= 24 and bool(pair.corrcoef()[0, 1] > 0.95)


def check_untrained(first: nn.Module, second: nn.Module) -> None:
    """Given a factory's models under two seeds, require that it makes random initialisations."""
    others = dict(second.named_parameters())
    names = [
        key for key, p in first.named_parameters() if key in others and _repeats(p, others[key])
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
    pair = [copy_module(each).eval() for each in (model, prior)]
    found, expected = map(fingerprint, pair)
    if found != expected:
        keys = [key for each in pair for key, _ in attributes(each)]
        changed = [key for key in keys if dict(found[1]).get(key) != dict(expected[1]).get(key)]
        raise ValueError(
            f"{name} must have the prior's attributes and hooks, but they differ in "
            f"{changed[0] if changed else 'a hook'}. The KL pays only for trainable weights"
        )
