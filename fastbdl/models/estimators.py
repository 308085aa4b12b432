"""Monte Carlo counts of a Gaussian classifier's errors, on fused kernels where it is a chain."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastbdl.backends import errors, sampling
from fastbdl.backends.noise import Noise
from fastbdl.models.classifier import Classifier, select_rows
from fastbdl.models.data import Rows
from fastbdl.models.pairing import pair_runner
from fastbdl.ops.checks import working

# The drawn weights that are held at a time.
_DRAWN_VALUES = {"cpu": 2**21}
_ACCELERATOR_DRAWN_VALUES = 2**26
# The multiply-adds between two reports of progress: a few seconds on a CPU.
_REPORT_WORK = 2**37


@dataclass(frozen=True)
class ErrorEstimate:
    """`mean` is an unbiased estimate of the error of a drawn network on the rows.

    It is at least as concentrated as a mean of `samples` independent trials, so with probability
    1 - delta that error is at most kl_inverse(mean, log(1 / delta) / samples).
    """

    mean: float
    samples: int
    estimator: str


class Estimators:
    """The errors of `classifier` with weights drawn from N(mean, std^2)."""

    def __init__(self, classifier: Classifier, mean: Tensor, std: Tensor) -> None:
        self._classifier = classifier
        self._gaussian = working(mean.detach()).contiguous(), working(std.detach()).contiguous()
        budget = _DRAWN_VALUES.get(mean.device.type, _ACCELERATOR_DRAWN_VALUES)
        self._most_draws = max(1, budget // len(mean))

    def _draw(self, draws: int, noise: Noise) -> Tensor:
        return sampling.sample(*self._gaussian, draws, noise).to(self._classifier.like.dtype)

    def _count_batch(self, x: Any, labels: Tensor, draws: int, noise: Noise) -> Tensor:
        classifier = self._classifier
        if classifier.chain is not None:
            return errors.count_errors(*self._gaussian, x, labels, classifier.chain, draws, noise)
        counts, height = labels.new_zeros(draws), min(len(labels), classifier.call_rows)
        step = max(1, min(self._most_draws, 2**22 // (height * classifier.classes)))
        for k in range(0, draws, step):
            flat = self._draw(min(step, draws - k), noise.shift(k))
            for row in range(0, len(labels), height):
                part = slice(row, row + height)
                output = classifier.model(flat, select_rows(x, part))
                logits = classifier.logits(output, len(flat), len(labels[part]))
                counts[k : k + step] += errors.mistakes(logits, labels[part]).sum(1)
        return counts

    @torch.no_grad()
    def count(self, rows: Rows, draws: int, noise: Noise) -> Tensor:
        """(draws,): the rows that each of the networks in the noise's first draws gets wrong."""
        noise.check(draws, len(self._gaussian[0]))
        counts = torch.zeros(draws, dtype=torch.int64, device=self._classifier.like.device)
        for x, labels in self._classifier.batches(rows) if draws else ():
            counts += self._count_batch(x, labels, draws, noise)
        return counts

    @torch.no_grad()
    def estimate(
        self,
        rows: Rows,
        passes: int,
        noise: Noise,
        block_rows: int = 1,
        report: Callable[[int], Any] | None = None,
    ) -> ErrorEstimate:
        """The mean error with a fresh network for each block of rows in each pass.

        `report` is told of each number of rows that has been scored.
        """
        n, block_rows, chain = len(rows), min(block_rows, len(rows)), self._classifier.chain
        size = len(self._gaussian[0])
        if block_rows > 1:
            noise.check(n * passes, size)
            name = f"a network for each {block_rows} rows"
            pieces = self._by_blocks(rows, passes, noise, block_rows)
        elif chain is not None and not chain.shares_weights:
            noise.check(size * passes, n)
            name = "a network for each row, drawn as layer outputs"
            pieces = self._by_outputs(rows, passes, noise)
        else:
            noise.check(n * passes, size)
            name = "a network for each row, drawn as weights"
            pieces = self._by_weights(rows, passes, noise)
        total: Any = 0
        for scored, wrong in pieces:
            total = total + wrong
            if report is not None:
                report(scored)
        return ErrorEstimate(int(total) / (n * passes), n * passes // block_rows, name)

    def _by_blocks(
        self, rows: Rows, passes: int, noise: Noise, block_rows: int
    ) -> Iterator[tuple[int, Tensor]]:
        for i, index in enumerate(torch.arange(len(rows), device="cpu").split(block_rows)):
            counts = self.count(rows.subset(index), passes, noise.shift(i * passes))
            yield len(index) * passes, counts.sum()

    def _by_outputs(self, rows: Rows, passes: int, noise: Noise) -> Iterator[tuple[int, Tensor]]:
        chain = self._classifier.chain
        assert chain is not None
        height = max(2**12, _REPORT_WORK // (2 * len(self._gaussian[0]) * passes))
        for inputs, targets in self._classifier.batches(rows):
            for x, labels in zip(inputs.split(height), targets.split(height), strict=True):
                wrong = errors.count_row_errors(*self._gaussian, x, labels, chain, passes, noise)
                yield len(x) * passes, wrong
                noise = noise.shift(indices=len(x))

    def _by_weights(self, rows: Rows, passes: int, noise: Noise) -> Iterator[tuple[int, Tensor]]:
        """Draw number row * passes + pass scores that row."""
        classifier = self._classifier
        step, run = min(self._most_draws, classifier.call_rows), None
        for x, labels in classifier.batches(rows):
            x = classifier.as_given(x)
            run = run or pair_runner(classifier, self._draw(2, Noise(0)), x)
            for start in range(0, len(labels) * passes, step):
                stop = min(start + step, len(labels) * passes)
                index = torch.arange(start, stop, device=labels.device) // passes
                logits = run(self._draw(len(index), noise), select_rows(x, index[:, None]))
                yield len(index), errors.mistakes(logits, labels[index]).sum()
                noise = noise.shift(len(index))
