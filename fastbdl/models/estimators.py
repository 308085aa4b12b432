"""Monte Carlo counts of a Gaussian classifier's errors, on fused kernels where it is a chain."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fastbdl.backends import errors, sampling
from fastbdl.backends.noise import Noise
from fastbdl.distributed.ranks import shares
from fastbdl.models.classifier import Classifier, select_rows, two_or_more
from fastbdl.models.data import Rows
from fastbdl.models.pairing import Pairs
from fastbdl.models.tally import Tally
from fastbdl.ops.checks import working

# The drawn weights that are held at a time.
_DRAWN_VALUES = {"cpu": 2**21}
_ACCELERATOR_DRAWN_VALUES = 2**26
# The multiply-adds of one piece: a few tenths of a second on a CPU core.
_PIECE_WORK = {"cpu": 2**34}
_ACCELERATOR_PIECE_WORK = 2**38
# Each run of rows draws or packs the weights again.
_LEAST_ROWS = 4096
_ALONE = Tally()

_Score = Callable[[Any, Tensor, int, range, Tensor], None]


@dataclass(frozen=True)
class ErrorEstimate:
    """`mean` is an unbiased estimate of the error of a drawn network on the rows.

    It is at least as concentrated as a mean of `samples` independent trials, so with probability
    1 - delta that error is at most kl_inverse(mean, log(1 / delta) / samples).
    """

    mean: float
    samples: int
    estimator: str


def _most_draws(mean: Tensor) -> int:
    return max(1, _DRAWN_VALUES.get(mean.device.type, _ACCELERATOR_DRAWN_VALUES) // len(mean))


class Estimators:
    """The errors of `classifier` with weights drawn from N(mean, std^2)."""

    def __init__(self, classifier: Classifier, mean: Tensor, std: Tensor) -> None:
        self._classifier = classifier
        self._gaussian = working(mean.detach()).contiguous(), working(std.detach()).contiguous()

    def _count_batch(self, x: Any, labels: Tensor, draws: int, noise: Noise) -> Tensor:
        classifier = self._classifier
        if classifier.chain is not None:
            return errors.count_errors(*self._gaussian, x, labels, classifier.chain, draws, noise)
        counts, height = labels.new_zeros(draws), min(len(labels), classifier.call_rows)
        step = max(1, min(_most_draws(classifier.like), 2**22 // (height * classifier.classes)))
        for k in range(0, draws, step):
            flat = sampling.sample(*self._gaussian, min(step, draws - k), noise.shift(k))
            flat = flat.to(classifier.like.dtype)
            for row in range(0, len(labels), height):
                part = slice(row, row + height)
                output = classifier.model(flat, two_or_more(select_rows(x, part)))
                logits = classifier.logits(output, len(flat), -1)[:, : len(labels[part])]
                counts[k : k + step] += errors.mistakes(logits, labels[part]).sum(1)
        return counts

    def _tiles(self, rows: int, repeats: int, least_rows: int) -> tuple[list[range], list[range]]:
        """Even runs of the rows and of the draws or passes. Each pair of them is one piece."""
        classifier = self._classifier
        budget = _PIECE_WORK.get(classifier.like.device.type, _ACCELERATOR_PIECE_WORK)
        samples = max(1, budget // classifier.row_work)
        height = min(max(least_rows, samples // max(repeats, 1)), classifier.piece_rows)
        heights = shares(rows, -(-rows // height))
        step = max(1, samples // len(heights[0]))
        return heights, shares(repeats, -(-repeats // step)) if repeats else []

    def _sum(
        self,
        rows: Rows,
        tiles: tuple[list[range], list[range]],
        noise: Noise,
        score: _Score,
        size: int,
        tally: Tally,
    ) -> Tensor:
        """(size,) counts, to which score(x, labels, first row, draws or passes, counts) adds.

        The pieces do not depend on the ranks. So neither do the shapes that torch rounds in, nor
        what a model or a data set draws for itself.
        """
        classifier, (heights, steps) = self._classifier, tiles

        @lru_cache(maxsize=1)
        def read(height: range) -> tuple[Any, Tensor]:
            first = height.start if rows.indices is None else int(rows.indices[height.start])
            classifier.reseed("rows", first)
            x, y = rows.take(slice(height.start, height.stop))
            return classifier.inputs(x), classifier.labels(y)

        def add(piece: int, counts: Tensor) -> None:
            height = heights[piece // len(steps)]
            x, labels = read(height)
            if classifier.chain is None:
                classifier.reseed("piece", *map(int, noise), piece)
            score(x, labels, height.start, steps[piece % len(steps)], counts)

        zeros = torch.zeros(size, dtype=torch.int64, device=classifier.like.device)
        return tally((len(heights), len(steps)), add, zeros)

    @torch.no_grad()
    def count(self, rows: Rows, draws: int, noise: Noise, tally: Tally = _ALONE) -> Tensor:
        """(draws,): the rows that each of the networks in the noise's first draws gets wrong."""
        noise.check(draws, len(self._gaussian[0]))

        def score(x: Any, labels: Tensor, _: int, some: range, counts: Tensor) -> None:
            wrong = self._count_batch(x, labels, len(some), noise.shift(some.start))
            counts[some.start : some.stop] += wrong

        tiles = self._tiles(len(rows), draws, _LEAST_ROWS)
        return self._sum(rows, tiles, noise, score, draws, tally)

    @torch.no_grad()
    def estimate(
        self, rows: Rows, passes: int, noise: Noise, block_rows: int = 1, tally: Tally = _ALONE
    ) -> ErrorEstimate:
        """The mean error with a fresh network for each block of rows in each pass."""
        classifier, n, size = self._classifier, len(rows), len(self._gaussian[0])
        block_rows, chain = min(block_rows, n), classifier.chain
        if block_rows > 1:
            noise.check(n * passes, size)
            name = f"a network for each {block_rows} rows"
            total = self._by_blocks(rows, passes, noise, block_rows, tally)
        elif chain is not None and not chain.shares_weights:
            noise.check(size * passes, n)
            name = "a network for each row, drawn as layer outputs"
            total = self._by_outputs(rows, passes, noise, tally)
        else:
            noise.check(n * passes, size)
            probe = classifier.as_given(classifier.inputs(classifier.probe(rows)))
            pairs = Pairs(classifier, *self._gaussian, probe)
            name = "a network for each row, drawn as weights"
            name += "" if pairs.local is None else " and layer outputs"
            total = self._by_weights(pairs, rows, passes, noise, tally)
        return ErrorEstimate(int(total) / (n * passes), n * passes // block_rows, name)

    def _by_blocks(
        self, rows: Rows, passes: int, noise: Noise, block_rows: int, tally: Tally
    ) -> Tensor:
        """Draw number block * passes + pass scores that block. No run of rows spans two."""
        n, (within, steps) = len(rows), self._tiles(block_rows, passes, _LEAST_ROWS)
        blocks = (range(n)[start : start + block_rows] for start in range(0, n, block_rows))
        runs = (block[run.start : run.stop] for block in blocks for run in within)

        def score(x: Any, labels: Tensor, row: int, some: range, total: Tensor) -> None:
            part = noise.shift(row // block_rows * passes + some.start)
            total += self._count_batch(x, labels, len(some), part).sum()

        return self._sum(rows, (list(filter(None, runs)), steps), noise, score, 1, tally)

    def _by_outputs(self, rows: Rows, passes: int, noise: Noise, tally: Tally) -> Tensor:
        chain = self._classifier.chain
        assert chain is not None
        units = sum(layer.outputs for layer in chain.layers)

        def score(x: Any, labels: Tensor, row: int, some: range, total: Tensor) -> None:
            part = noise.shift(some.start * units, row)
            total += errors.count_row_errors(*self._gaussian, x, labels, chain, len(some), part)

        tiles = self._tiles(len(rows), passes, _LEAST_ROWS)
        return self._sum(rows, tiles, noise, score, 1, tally)

    def _by_weights(
        self, pairs: Pairs, rows: Rows, passes: int, noise: Noise, tally: Tally
    ) -> Tensor:
        """Draw number row * passes + pass scores that row."""
        classifier = self._classifier
        step = min(_most_draws(pairs.mean), classifier.call_rows)

        def score(x: Any, labels: Tensor, row: int, _: range, total: Tensor) -> None:
            x, samples = classifier.as_given(x), len(labels) * passes
            for start in range(0, samples, step):
                index = torch.arange(start, min(start + step, samples), device=labels.device)
                part = noise.shift(row * passes + start)
                flat = sampling.sample(pairs.mean, pairs.std, len(index), part)
                index //= passes
                logits = pairs.run(flat, select_rows(x, index[:, None]))
                total += errors.mistakes(logits, labels[index]).sum()

        tiles = self._tiles(len(rows), passes, 1)[0], [range(passes)]
        return self._sum(rows, tiles, noise, score, 1, tally)
