"""Reads a model as a classifier of independent rows: its inputs, its logits and its labels."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.data import default_collate

from fastbdl.backends.chain import Activation, Chain
from fastbdl.models.copying import copy_module
from fastbdl.models.data import Rows, as_rows, class_labels
from fastbdl.models.flat import FlatModel
from fastbdl.models.head import Head, call_module
from fastbdl.models.routes import Plan
from fastbdl.models.seeds import seeded
from fastbdl.models.tracing import tensors_in
from fastbdl.ops.checks import working

# The input values that are read at a time, and the values that one call of a module may write.
_BATCH_VALUES = 2**25
_CALL_VALUES = 2**22
_PROBE_ROWS = 16
_VIEWS = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Clone", "Alias")
_VIEWS_AND_CLAMPS = (*_VIEWS, "Clamp", "ToCopy")


def select_rows(x: Any, index: Any) -> Any:
    """These rows of each tensor of a batch."""
    return tree_map_only(Tensor, lambda tensor: tensor[index], x)


def join_rows(parts: list[Any]) -> Any:
    """One batch of the rows of several."""
    return parts[0] if len(parts) == 1 else tree_map(lambda *tensors: torch.cat(tensors), *parts)


def count_rows(x: Any) -> int:
    return len(tensors_in(x)[0])


def two_or_more(x: Any) -> Any:
    """A batch with a lone row given twice: a model's squeeze() would drop the rows' dimension."""
    return select_rows(x, [0, 0]) if count_rows(x) == 1 else x


def _scores(output: Any) -> Tensor:
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    tensors = tensors_in(getattr(output, "logits", output))
    if len(tensors) != 1:
        raise TypeError(
            "the model must return one tensor of logits, or name it 'logits', "
            f"got a {type(output).__name__} of {len(tensors)} tensors"
        )
    return tensors[0]


def _last_operation(scores: Tensor) -> str:
    node: Any = scores.grad_fn
    while node is not None and node.name().startswith(_VIEWS_AND_CLAMPS):
        node = node.next_functions[0][0]
    return "" if node is None else node.name().partition("Backward")[0]


def _count_classes(scores: Tensor, rows: int) -> int:
    sizes = [size for size in scores.shape if size != 1]
    if rows > 1 and (scores.shape[:1] != (rows,) or len(sizes) > 2):
        raise ValueError(
            f"the model must give logits of shape (rows, classes), got {tuple(scores.shape)} "
            f"for {rows} rows"
        )
    return scores.numel() // rows


def least_rows(module: nn.Module, like: Tensor, x: Any) -> int:
    """How many copies of a row the module needs, to score it alone."""
    try:
        with seeded(0, like.device), torch.no_grad():
            call_module(copy_module(module), like, select_rows(x, [0]))
    except (RuntimeError, IndexError, ValueError):
        return 2
    return 1


def _check_rows_are_independent(module: nn.Module, like: Tensor, x: Any) -> None:
    """Each row's output must survive a change in the rows around it, and in those before it."""
    rows = count_rows(x)

    def run(batch: Any, seed: int = 0) -> Tensor:
        with seeded(seed, like.device), torch.no_grad():
            scores = _scores(call_module(module, like, batch))
        return scores.reshape(count_rows(batch), -1).float().nan_to_num(0.0, 0.0, 0.0)

    def same(a: Tensor, b: Tensor) -> bool:
        return bool((a - b).abs().max() <= tolerance)

    whole = run(x)
    tolerance = 1e-3 * (whole - whole.mean(0)).abs().max() + 1e-5 * whole.abs().max()
    if like.is_cuda or like.element_size() < 4:
        tolerance *= 100  # TF32 and half precision round differently for each batch size.
    # A model that draws its own noise can be compared only between batches of one shape.
    sizes = [rows, least_rows(module, like, x)] if same(run(x, seed=1), whole) else [rows]
    for row in {0, rows // 2, rows - 1}:
        for size in sizes:
            if not same(run(select_rows(x, [row] * size))[row % size], whole[row]):
                raise ValueError(
                    "the model's output for a row must depend on that row alone, but it changes "
                    "with the rest of the batch or with earlier calls. BatchNorm without running "
                    "statistics, a softmax over dimension 0 and a kept hidden state do that"
                )


class Classifier:
    """A model in eval mode, as a function from prepared rows to (rows, classes) logits.

    `model` is the trainable head where the first layers are fixed, else the whole model. `chain` is
    set if `model` is a chain that takes one vector a row. `reseed` moves the global generators
    to the stream that its labels name. Make one with `classifying`.
    """

    def __init__(
        self, model: FlatModel, weights: Tensor, rows: Rows, reseed: Callable[..., None]
    ) -> None:
        self.model, self.like, self.rows, self.reseed = model, weights, rows, reseed
        self.chain: Chain | None = None
        self._head: Head | None = None
        self._whole, self._link = model, ""
        x = self.probe(rows)
        plan, count = model.plan(weights[None], x), max(2, min(len(rows), _PROBE_ROWS))
        self.classes = _count_classes(_scores(plan.output), count)
        self._values = sum(tensor.numel() for tensor in tensors_in(x)) // count
        self._whole_rows = self.call_rows = max(1, _CALL_VALUES * count // max(plan.values, 1))
        if rows.collate is not default_collate:
            self._check_collation()
        if not self._read_chain(plan, x):
            plan = self._examine(x) or plan
        self.route = plan.route
        # About the multiply-adds of one row on one network, and the rows to prepare at a time.
        self.row_work = len(weights) + (0 if self.chain else 64 * plan.values // count)
        self._batch_rows = self.piece_rows = max(1, _BATCH_VALUES // max(self._values, 1))
        if self._head is not None:
            self.piece_rows = min(self._batch_rows, 16 * self._whole_rows)
        self.gives_plain_logits = (
            self.classes > 1
            and getattr(plan.output, "shape", None) == (count, self.classes)
            and self._link != "Softmax"
        )

    def cast(self, x: Any) -> Any:
        """A batch on the device and in the types that the whole model takes."""
        return self._whole.cast(self.like, x)

    def probe(self, rows: Rows) -> Any:
        """The first few inputs, for the whole model."""
        x, y = rows.take(slice(_PROBE_ROWS))
        if y is None:
            raise TypeError("data must hold (input, label) pairs, got inputs alone")
        return two_or_more(self.cast(x))

    def _read_chain(self, plan: Plan, x: Any) -> bool:
        if plan.chain is None or tensors_in(x)[0][0].numel() != plan.chain.inputs:
            return False
        self.chain, self._row_shape = plan.chain, tensors_in(x)[0].shape[1:]
        *layers, last = plan.chain.layers
        if last.outputs == 1 and last.activation == Activation.SIGMOID:
            self.chain = Chain((*layers, replace(last, activation=Activation.IDENTITY)))
            self._link = "Sigmoid"
        return True

    def _examine(self, x: Any) -> Plan | None:
        """Checks a model that is not a chain. If it has a head, adopts it and returns its plan."""
        with seeded(0, self.like.device), torch.inference_mode(False), torch.enable_grad():
            # Weights without the zeros of an initialisation, which could hide a dependence.
            weights = self.like.nan_to_num(0.0, 0.0, 0.0)
            modules = [self.model.module(weights + 0.02 * torch.randn_like(weights)) for _ in "ab"]
            _check_rows_are_independent(modules[0], self.like, x)
            self._link = _last_operation(_scores(call_module(modules[0], self.like, x)))
            if self.classes == 1 and self._link != "Sigmoid":
                self._check_sign_can_vary(x)
            head = Head.find(modules[0], modules[1], self.like, x)
        if head is None:
            return None
        features = head.features(x)
        if isinstance(x, Tensor) and x.shape == features.shape and torch.equal(x, features):
            return None
        self._head, self.model = head, head.model
        plan = self.model.plan(self.like[None], features)
        self._read_chain(plan, features)
        self._values = max(self._values, features[0].numel())
        self.call_rows = max(1, _CALL_VALUES * len(features) // max(plan.values, 1))
        return plan

    @torch.no_grad()
    def _check_collation(self) -> None:
        """A collate function can tie a row to its batch too, by padding it to the longest."""
        with seeded(0, self.like.device):
            module = self.model.module(self.like + 0.02 * torch.randn_like(self.like))
            batch = self.rows.take(slice(1024))[0]
            for row in range(min(len(self.rows), _PROBE_ROWS)):
                pair = []
                for x in (self.rows.take(slice(row, row + 1))[0], select_rows(batch, [row])):
                    with seeded(0, self.like.device):
                        output = call_module(module, self.like, two_or_more(self.cast(x)))
                    pair.append(_scores(output).float())
                if (pair[0] - pair[1]).norm() > 1e-3 * pair[0].norm():
                    raise ValueError(
                        "the model's output for a row must depend on that row alone, but it "
                        "changes with the rows that it is collated with: mask the padding, or fix "
                        "its length"
                    )

    @torch.no_grad()
    def _check_sign_can_vary(self, x: Any) -> None:
        for _ in range(16):
            module = self.model.module(10 * torch.randn_like(self.like))
            scores = _scores(call_module(module, self.like, x))
            if not ((scores >= 0) & (scores <= 1.001)).all():
                return
        raise ValueError(
            "a model with one output must give a logit, or end in a sigmoid, but its output stays "
            "in [0, 1] whatever its weights"
        )

    def inputs(self, x: Any) -> Any:
        """A batch as `model` takes it; for a chain, contiguous (rows, inputs) for a kernel."""
        x, step = self.cast(x), self._whole_rows
        if self._head is not None:
            parts = (select_rows(x, slice(i, i + step)) for i in range(0, count_rows(x), step))
            x = torch.cat([self._head.features(two_or_more(p))[: count_rows(p)] for p in parts])
        if self.chain is None:
            return x
        return working(tensors_in(x)[0]).reshape(-1, self.chain.inputs).contiguous()

    def as_given(self, inputs: Any) -> Any:
        """Prepared inputs in the shape that the module itself takes."""
        return inputs if self.chain is None else inputs.view(-1, *self._row_shape)

    def whole_module(self, trained: nn.Module) -> nn.Module:
        """The whole model, with a trained copy of `model` in its place."""
        return trained if self._head is None else self._head.attach(trained)

    def labels(self, y: Any) -> Tensor:
        if not isinstance(y, Tensor):
            raise TypeError(f"data's labels must be numbers, got a {type(y).__name__}")
        return class_labels(y, self.classes).to(self.like.device).contiguous()

    def batches(self, rows: Rows) -> Iterator[tuple[Any, Tensor]]:
        """These rows' inputs and labels, in large pieces whose size no loader has a say in."""
        for x, y in rows.batches(self._batch_rows):
            yield self.inputs(x), self.labels(y)

    def logits(self, output: Any, *lead: int) -> Tensor:
        """The model's output as (*lead, classes) logits, also if it gives probabilities."""
        scores = working(_scores(output)).reshape(*lead, self.classes)
        if self._link == "Sigmoid" and self.classes == 1:
            return scores.logit(1e-7)
        return scores.clamp_min(1e-30).log() if self._link == "Softmax" else scores


@contextmanager
def classifying(model: FlatModel, weights: Tensor, data: Any, seed: int) -> Iterator[Classifier]:
    """A block with the model in eval mode, no autocast, and seeds for a model or data that draw."""
    with (
        model.evaluating(),
        torch.autocast(weights.device.type, enabled=False),
        seeded(seed, weights.device) as reseed,
    ):
        yield Classifier(model, weights.detach(), as_rows(data), reseed)
