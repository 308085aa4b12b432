"""Confirms a fast route by running it beside the module itself, on perturbed weights."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastbdl.backends.chain import Chain
from fastbdl.backends.reference.mlp import evaluate
from fastbdl.models.attributes import fingerprint, summarise
from fastbdl.models.layout import Inputs, Layout
from fastbdl.models.seeds import seeded
from fastbdl.models.tracing import keeps_tensors, tensors_in


@contextmanager
def fit_for_vmap() -> Iterator[None]:
    """Turns off two things that torch does under vmap, which the user did not ask for.

    It warns where it loops over one operation; and as batched weights seem to need no gradient,
    attention layers take an inference path that has none.
    """
    has_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="There is a performance drop")
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(has_fast_path)


def _with_gradient(output: Any, flat: Tensor) -> list[Tensor]:
    """An output's tensors, and the gradient of a fixed random sum of them."""
    tensors = tensors_in(output)
    generator = torch.Generator().manual_seed(0)
    total = sum(
        (tensor * torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)).sum()
        for tensor in tensors
        if tensor.requires_grad
    )
    if isinstance(total, Tensor):
        tensors += torch.autograd.grad(total, flat, materialize_grads=True)
    return [tensor.detach() for tensor in tensors]


def _agree(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    def close(a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape or not a.is_floating_point():
            return torch.equal(a, b)
        # Loose enough for a ReLU that rounding puts on the other side of its kink.
        tolerance = max(1e-2, 8 * torch.finfo(a.dtype).eps)
        a, b = (each.float().nan_to_num(0.0, 0.0, 0.0) for each in (a, b))
        return bool((a - b).norm() <= tolerance * b.norm())

    return len(first) == len(second) and all(map(close, first, second))


class Probe:
    """Runs a module on copies of everything that a call could change."""

    def __init__(
        self,
        layout: Layout,
        flat: Tensor,
        state: Sequence[Tensor],
        inputs: Inputs,
    ) -> None:
        self.layout, self._flat, self._state, self._inputs = layout.fork(), flat, state, inputs

    def fresh(self) -> tuple[list[Tensor], Any, Any]:
        state, (args, kwargs) = tree_map_only(
            Tensor, lambda tensor: tensor.detach().clone(), (list(self._state), self._inputs)
        )
        return state, args, kwargs

    def snapshot(self) -> Any:
        """The module's attributes and the outside values that it names, which a call may alter."""
        return fingerprint(self.layout.module), summarise(
            [read() for read in self.layout.outside_settings]
        )

    def run(self, flat: Tensor) -> Any:
        return self.layout.run(self.layout.split(flat), *self.fresh())

    def perturbed(self, count: int) -> Tensor:
        """Weights without the zeros of an initialisation, which could hide a difference."""
        flat = self._flat.nan_to_num(0.0, 0.0, 0.0).expand(count, -1)
        return (flat + 0.02 * torch.randn_like(flat)).requires_grad_()

    def confirms(self, chain: Chain, x: Tensor) -> bool:
        flat = self.perturbed(1)
        expected = self.run(flat[0])
        fused = evaluate(flat, x.detach().clone().reshape(-1, chain.inputs), chain)
        if not isinstance(expected, Tensor) or fused.numel() != expected.numel():
            return False
        fused = fused.reshape(expected.shape)
        with torch.no_grad():
            predicted = self.run(flat[0])
        return _agree(
            [*_with_gradient(fused, flat), fused.detach()],
            [*_with_gradient(expected, flat), *tensors_in(predicted)],
        )

    def _looped(self, flat: Tensor) -> list[Tensor]:
        outputs, states = [], []
        for row in flat:
            state, args, kwargs = self.fresh()
            with seeded(0, flat.device):
                output = self.layout.run(self.layout.split(row), state, args, kwargs)
            outputs.append(tensors_in(output))
            states.append(state)
        stacked = [torch.stack(parts) for parts in zip(*outputs, strict=True)]
        return _with_gradient(stacked, flat) + [torch.stack(s) for s in zip(*states, strict=True)]

    def _batched(self, flat: Tensor, randomness: str) -> list[Tensor]:
        state, args, kwargs = self.fresh()
        state = [torch.stack([tensor] * len(flat)) for tensor in state]
        run = torch.vmap(
            lambda weights, state: self.layout.run(weights, state, args, kwargs),
            randomness=randomness,
        )
        with seeded(0, flat.device), warnings.catch_warnings(action="ignore"), fit_for_vmap():
            return _with_gradient(run(self.layout.split(flat), state), flat) + state

    def vmap_obstacle(self, is_random: bool) -> str | None:
        """Compares vmap with a loop on two particles that see the same random numbers."""
        flat = self.perturbed(2)
        if keeps_tensors(lambda: self.run(flat[0].detach())):
            return "it keeps tensors after a call"
        try:
            agrees = _agree(self._batched(flat, "same"), self._looped(flat))
            if is_random:
                self._batched(flat, "different")
                # A dropout mask follows its input's strides, which vmap may change.
                self.layout.module.eval()
                agrees = agrees or _agree(self._batched(flat, "same"), self._looped(flat))
        except Exception as error:  # The user's code may fail in any way on batched tensors.
            return f"vmap fails ({str(error).partition('. ')[0][:120]})"
        return None if agrees else "vmap gives another result"
