"""Makes any `loss_fn(output, target)` a mean over rows, on a target of the form that it needs."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from fastbdl.models import tracing
from fastbdl.models.data import class_labels, fit_shape
from fastbdl.models.routes import global_hooks
from fastbdl.models.seeds import seeded

LossFn = Callable[[Any, Any], Tensor]

SQUARED_ERROR, CROSS_ENTROPY, NEGATIVE_LOG = "squared error", "cross-entropy", "negative log"
BINARY, ELEMENTWISE = "binary", "elementwise"
_KINDS: dict[Any, str] = {
    key: kind
    for kind, keys in {
        SQUARED_ERROR: (nn.MSELoss, F.mse_loss),
        CROSS_ENTROPY: (nn.CrossEntropyLoss, F.cross_entropy),
        NEGATIVE_LOG: (nn.NLLLoss, F.nll_loss),
        BINARY: (
            nn.BCELoss,
            nn.BCEWithLogitsLoss,
            F.binary_cross_entropy,
            F.binary_cross_entropy_with_logits,
        ),
        ELEMENTWISE: (nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, F.l1_loss, F.smooth_l1_loss),
    }.items()
    for key in keys
}


def stock_kind(loss_fn: Any) -> str | None:
    """Which of torch's own losses this is, if it is one and is unaltered."""
    if not isinstance(loss_fn, nn.Module):
        return _KINDS.get(loss_fn) if type(loss_fn) is type(F.mse_loss) else None
    altered = loss_fn._forward_hooks or loss_fn._forward_pre_hooks or "forward" in vars(loss_fn)
    return None if altered or global_hooks()[0] else _KINDS.get(type(loss_fn))


def check_loss(loss_fn: Any) -> None:
    if isinstance(loss_fn, type) or not callable(loss_fn):
        raise TypeError(
            f"loss_fn must be a function or a loss such as nn.MSELoss(), got {loss_fn!r}"
        )
    options = loss_fn.keywords if isinstance(loss_fn, partial) else getattr(loss_fn, "__dict__", {})
    if options.get("reduction") in ("sum", "none"):
        raise ValueError(
            f"loss_fn must be a mean over rows, got reduction={options['reduction']!r}"
        )


def _stack_map(function: Callable[[Any], Tensor], outputs: Any) -> Tensor:
    leaves, structure = tree_flatten(outputs)
    count = len(tracing.tensors_in(leaves)[0])
    columns = [leaf.unbind() if isinstance(leaf, Tensor) else [leaf] * count for leaf in leaves]
    return torch.stack(
        [function(tree_unflatten(row, structure)) for row in zip(*columns, strict=True)]
    )


class Loss:
    """A loss function, fitted to the shapes of one particle's output and of the target."""

    # SQUARED_ERROR, CROSS_ENTROPY or NEGATIVE_LOG where a kernel computes exactly this loss.
    kernel: str | None = None
    _can_vmap = True

    def __init__(self, loss_fn: LossFn) -> None:
        self.loss_fn = loss_fn

    def clean(self, target: Any) -> Any:
        """The target in the shape and type that the loss needs. Reads no values."""
        return target

    def check(self, target: Any) -> None:
        """Raise for values that the loss cannot take. On a GPU this waits for them."""

    def one(self, output: Any, target: Any) -> Tensor:
        return self.loss_fn(output, target).reshape(())

    def each(self, outputs: Any, target: Any) -> Tensor:
        """The loss of each particle, (n,), from outputs that lead with the particles."""
        if self._can_vmap:
            return torch.vmap(self.one, in_dims=(0, None), randomness="different")(outputs, target)
        return _stack_map(lambda output: self.one(output, target), outputs)


class _Elementwise(Loss):
    def __init__(self, loss_fn: LossFn, kind: str, output: Tensor) -> None:
        super().__init__(loss_fn)
        self._kind, self._shape, self._dtype = kind, output.shape, output.dtype
        self.kernel = kind if kind == SQUARED_ERROR else None

    def clean(self, target: Tensor) -> Tensor:
        target = fit_shape(target, self._shape)
        return target if target.is_floating_point() else target.to(self._dtype)

    def check(self, target: Tensor) -> None:
        if self._kind == BINARY and bool(((target < 0) | (target > 1)).any()):
            raise ValueError(
                "targets of a binary cross-entropy must be in [0, 1], "
                f"got values from {target.min().item()} to {target.max().item()}"
            )

    def each(self, outputs: Tensor, target: Tensor) -> Tensor:
        if self.kernel is None:
            return super().each(outputs, target)
        return (outputs - target).square().reshape(len(outputs), -1).mean(1)


class _Labelled(Loss):
    def __init__(self, loss_fn: LossFn, kind: str, output: Tensor) -> None:
        super().__init__(loss_fn)
        self._classes, self._shape = output.shape[1], output.shape[:1] + output.shape[2:]
        self._ignored = getattr(loss_fn, "ignore_index", -100)
        if self._classes == 1:
            raise ValueError(
                "loss_fn needs an output for each class, got one output: use nn.BCEWithLogitsLoss()"
            )
        is_plain = getattr(loss_fn, "weight", None) is None and self._ignored < 0
        is_plain &= not getattr(loss_fn, "label_smoothing", 0)
        self._plain_kernel = kind if is_plain and output.ndim == 2 else None

    def clean(self, target: Tensor) -> Tensor:
        return fit_shape(target, self._shape).long()

    def check(self, target: Tensor) -> None:
        self.kernel = self._plain_kernel
        if target.dtype == torch.int64:
            low, high = target.aminmax()
            if int(low) >= 0 and int(high) < self._classes:
                return
        wide = target if target.is_floating_point() else target.long()
        ignored = wide == self._ignored
        class_labels(wide.masked_fill(ignored, 0), self._classes, target.shape)
        if bool(ignored.any()):
            self.kernel = None

    def one(self, output: Tensor, target: Tensor) -> Tensor:
        return super().one(output if output.ndim > 1 else output[None], target)

    def each(self, outputs: Tensor, target: Tensor) -> Tensor:
        if self.kernel is None or outputs.ndim == 2:
            return super().each(outputs, target)
        # With the classes in the middle, the softmax runs along whole vectors of rows.
        loss = F.cross_entropy if self.kernel == CROSS_ENTROPY else F.nll_loss
        return loss(outputs.mT, target.expand(len(outputs), -1), reduction="none").mean(1)


def _conversions(output: Any, target: Any) -> list[Callable[[Any], Any]]:
    """The forms of a target that a user's function may mean, the given one first."""
    forms: list[Callable[[Any], Any]] = [lambda y: y]
    if isinstance(output, Tensor) and isinstance(target, Tensor):
        shape, dtype = output.shape, output.dtype
        forms += [
            lambda y: fit_shape(y, shape),
            lambda y: y.to(dtype),
            lambda y: fit_shape(y, shape).to(dtype),
            lambda y: y.squeeze(-1),
            lambda y: y[..., None],
        ]
        if output.ndim == 2 and shape[1] > 1:
            forms.append(lambda y: class_labels(y, shape[1]))
    return forms


class _Custom(Loss):
    """Learns from trial calls what a user's function needs and what it returns."""

    def __init__(self, loss_fn: LossFn, output: Any, target: Any) -> None:
        super().__init__(loss_fn)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._convert = self._find_form(output, target)
            target = self._convert(target)
            self._check_is_mean(output, target)
            try:
                warnings.filterwarnings("error", message=".*performance drop")
                self.each(tree_map_only(Tensor, lambda t: torch.stack([t, t]), output), target)
            except Exception:  # The user's code may fail in any way on batched tensors.
                self._can_vmap = False

    def clean(self, target: Any) -> Any:
        return self._convert(target)

    def one(self, output: Any, target: Any) -> Tensor:
        return super().one(output, copies(target))  # The function may edit its target in place.

    def _find_form(self, output: Any, target: Any) -> Callable[[Any], Any]:
        """The first form that runs and writes least: (n, 1) against (n,) would write (n, n)."""
        largest, errors = {}, []
        for form in _conversions(output, target):
            try:
                call = partial(self.loss_fn, *copies((output, form(target))))
                largest[form] = max(tracing.record(call).sizes(), default=0)
            except (RuntimeError, ValueError, TypeError, IndexError) as error:
                errors.append(error)
        if not largest:
            raise errors[0]
        return min(largest, key=largest.__getitem__)

    def _check_is_mean(self, output: Any, target: Any) -> None:
        loss = self.loss_fn(*copies((output, target)))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"loss_fn must return its mean over rows as a tensor, got {got}")
        if not loss.requires_grad and any(t.requires_grad for t in tracing.tensors_in(output)):
            raise ValueError("loss_fn must be differentiable in the output, got a detached loss")
        twice = tree_map_only(
            Tensor, lambda t: torch.cat([t, t]) if t.ndim else t, (output, target)
        )
        try:
            ratio = (self.loss_fn(*twice) / loss).item()
        except (RuntimeError, ValueError, IndexError):
            return  # It is tied to this many rows, so nothing can be learnt.
        if abs(ratio - 2) < 0.05:
            raise ValueError(
                "loss_fn must be a mean over rows, got a sum: it doubles with the rows. "
                "Divide by len(target), not by a constant"
            )


def copies(values: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, values)


def stock_loss(loss_fn: LossFn, output: Any, target: Any) -> Loss | None:
    """The `Loss` for one of torch's own losses, which needs only the output's shape."""
    check_loss(loss_fn)
    kind = stock_kind(loss_fn)
    if kind is None or not isinstance(output, Tensor) or not isinstance(target, Tensor):
        return None
    if kind not in (CROSS_ENTROPY, NEGATIVE_LOG):
        return _Elementwise(loss_fn, kind, output)
    if output.ndim == 1 and target.numel() == 1:  # A squeeze() has taken the dimension of one row.
        output = output[None]
    if output.ndim < 2:
        raise ValueError(f"loss_fn needs outputs (rows, classes), got {tuple(output.shape)}")
    if kind == CROSS_ENTROPY and target.shape == output.shape and output.shape[1] > 1:
        return _Elementwise(loss_fn, BINARY, output)  # Class probabilities.
    return _Labelled(loss_fn, kind, output)


def custom_loss(loss_fn: LossFn, output: Any, target: Any) -> Loss:
    """The `Loss` for any function, from one particle's real output."""
    with seeded(0, tracing.tensors_in(output)[0].device):
        leaves = tree_map_only(
            Tensor, lambda t: t.detach().clone().requires_grad_(t.is_floating_point()), output
        )
        return _Custom(loss_fn, leaves, target)
