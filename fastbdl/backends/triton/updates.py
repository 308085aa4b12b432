"""The elementwise passes of an SVGD step in Triton. `reference/updates.py` defines them."""

import triton
import triton.language as tl
from torch import Tensor

# For the usual priors this is two torch ops, which start sooner than one Triton kernel.
from fastbdl.backends.reference.updates import posterior_score
from fastbdl.backends.triton.launching import ceil_div, launch, pick

__all__ = ["adam_ascent", "posterior_score"]


@triton.jit(do_not_specialize_on_alignment=["rate", "correction"])
def _adam_ascent(
    x, direction, mean, square, out, size, first_rate, second_rate, rate, correction,
    STORED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """out = x + rate mean / (sqrt(square) correction + 1e-8), after updating both moments."""
    if STORED:
        rate, correction = tl.load(rate), tl.load(correction)
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = i < size
    slope = tl.load(direction + i, inside, 0.0)
    first, second = tl.load(mean + i, inside, 0.0), tl.load(square + i, inside, 0.0)
    first += (slope - first) * first_rate
    second = second * (1 - second_rate) + slope * slope * second_rate
    step = rate * first / (tl.sqrt(second) * correction + 1e-8)
    tl.store(out + i, tl.load(x + i, inside, 0.0) + step, inside)
    tl.store(mean + i, first, inside)
    tl.store(square + i, second, inside)


def adam_ascent(
    x: Tensor,
    direction: Tensor,
    mean: Tensor,
    square: Tensor,
    beta1: float,
    beta2: float,
    rate: float | Tensor,
    correction: float | Tensor,
    out: Tensor,
) -> None:
    setting, size, stored = pick("update", x), x.numel(), isinstance(rate, Tensor)
    factors = (rate, correction) if stored else (float(rate), float(correction))
    launch(
        _adam_ascent, (ceil_div(size, setting["BLOCK"]),),
        x, direction, mean, square, out, size, 1.0 - beta1, 1.0 - beta2, *factors,
        STORED=stored, **setting,
    )  # fmt: skip
