"""Measures the features, and finds the weights that can absorb a change of their units."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fastbdl.models.classifier import Classifier, two_or_more
from fastbdl.models.flat import FlatModel
from fastbdl.models.head import call_module
from fastbdl.models.seeds import seeded
from fastbdl.models.tracing import record, tensors_in
from fastbdl.pacbayes.runs import Batches
from fastbdl.pacbayes.units import MOST_OCTAVES, Units, columns_of

# Features within this many octaves of size 1 are left as they are.
_NEAR = 1.5
_TENSORS_TRIED = 4


def column_scales(batches: Batches) -> tuple[Tensor, Tensor]:
    """The middle and the width of each feature. One that is rarely nonzero is not blown up."""
    n, total, low, high = len(batches.rows), 0, [], []
    for x, _ in batches.pieces():
        total += x.sum(0) / n
        low.append(x.amin(0))
        high.append(x.amax(0))
    middle = torch.as_tensor(total)
    parts = (part for x, _ in batches.pieces() for part in x.split(4096))
    std = torch.as_tensor(sum((part - middle).square().sum(0) / n for part in parts)).sqrt()
    extent = torch.stack(high).amax(0) - torch.stack(low).amin(0)
    # A constant feature teaches nothing; an infinite width gives it no weight.
    return middle, torch.maximum(std, extent / 8).where(extent > 0, math.inf)


def _octaves(size: float) -> float:
    """The exponent that brings this size to 1."""
    return min(max(-math.log2(size), -MOST_OCTAVES), MOST_OCTAVES)


def _reads_directly(classifier: Classifier, x: Tensor) -> bool:
    """Whether the first weights meet features of the size of x: a model may scale them itself."""
    with seeded(0, x.device), torch.inference_mode(False), torch.enable_grad():
        module = classifier.model.module(classifier.like)
        trace = record(partial(call_module, module, classifier.like, classifier.as_given(x)))
    for operation in trace.operations:
        operands = tensors_in(operation.args)
        features = [t for t in operands if not t.requires_grad and t.is_floating_point()]
        if features and any(t.requires_grad for t in operands):
            return bool(1 / 8 < features[0].abs().max() / x.abs().max() < 8)
    return False


def _absorbs(classifier: Classifier, model: FlatModel, x: Tensor, units: Units) -> bool:
    """Whether the gains on the weights do what the same factors on the features do."""
    entries, like = classifier.model.layout.entries, classifier.like
    columns = columns_of(entries[units.entry])
    if not entries[units.entry].size or (units.columns and columns != x.shape[1]):
        return False
    with seeded(0, like.device) as reseed, torch.no_grad():
        weights, logits = like + 0.02 * torch.randn_like(like), []
        for flat, rows in (
            (weights * units.gains(entries, like), x),
            (weights, x * units.factors(entries, x)),
        ):
            reseed("call")
            output = model(flat[None], classifier.as_given(rows))
            logits.append(classifier.logits(output, len(x)))
    return bool((logits[0] - logits[1]).norm() <= 1e-4 * logits[1].norm())


def likely_units(batches: Batches, training: bool = False) -> list[Units]:
    """Units that bring the features to about size 1: one for all, then one for each column.

    Either is left out if it would change nothing, or if no weights can absorb it. With `training`
    they must do so in that mode too: a leading BatchNorm does only until it has seen data.
    """
    x = batches.sample(min(2048, batches.classifier.piece_rows))
    if not isinstance(x, Tensor) or not x.is_floating_point() or not x.any():
        return []
    # Dividing first keeps the squares finite.
    top = x.abs().amax(0).clamp_min(1e-30)
    sizes = (x / top).square_().mean(0).sqrt_().mul_(top).cpu().double()
    shared = _octaves(float(sizes.square().mean().sqrt()))
    wanted = [Units(0, round(shared))] if abs(shared) > _NEAR else []
    if x.ndim == 2:
        sizes = torch.maximum(sizes, top.cpu() / 4).where(sizes > 0, math.nan)
        typical = round(_octaves(float(sizes.nanmedian())))
        further = (-sizes.log2() - typical).nan_to_num_(0)
        steps = further.div(2).round().where(further.abs() > _NEAR, 0).long().tolist()
        if differing := tuple((column, k) for column, k in enumerate(steps) if k):
            wanted.append(Units(0, typical, differing))
    classifier, x = batches.classifier, two_or_more(x[:16])
    if not wanted or not _reads_directly(classifier, x):
        return []
    models = [classifier.model]
    if training:
        models.append(FlatModel(classifier.model.module(classifier.like)).train())

    def is_absorbed(units: Units) -> bool:
        return all(_absorbs(classifier, model, x, units) for model in models)

    tried = range(min(_TENSORS_TRIED, len(classifier.model.layout.entries)))
    options = ((replace(units, entry=entry) for entry in tried) for units in wanted)
    found = (next(filter(is_absorbed, each), None) for each in options)
    return [units for units in found if units is not None]
