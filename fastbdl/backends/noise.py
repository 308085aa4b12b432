"""Addresses of standard normals; `reference/sampling.py` defines their values."""

from enum import IntEnum
from typing import NamedTuple

DRAW_LIMIT = 2**63 - 1
INDEX_LIMIT = 2**34


class Stream(IntEnum):
    """Who may use a stream. Streams are independent under any seeds."""

    SAMPLE = 0  # The sampling ops, and a posterior's sample, forward and count_errors.
    TRAIN = 1
    ESTIMATE = 2
    CERTIFY = 3


class Noise(NamedTuple):
    """A table of normals: entry [k, i] is at draw first_draw + k, index first_index + i.

    Callers keep 0 <= seed < 2^64 and the table within `check`.
    """

    seed: int
    stream: int = Stream.SAMPLE
    first_draw: int = 0
    first_index: int = 0

    def shift(self, draws: int = 0, indices: int = 0) -> "Noise":
        """The part of the table from entry [draws, indices] on."""
        return Noise(self.seed, self.stream, self.first_draw + draws, self.first_index + indices)

    def check(self, draws: int, indices: int) -> None:
        """Refuse a table of this size if it would run past the counter's range."""
        if self.first_draw + draws > DRAW_LIMIT:
            raise ValueError(
                f"first_draw + draws must be below 2^63, got {self.first_draw} + {draws}: "
                "the noise counter would wrap"
            )
        if self.first_index + indices > INDEX_LIMIT:
            raise ValueError(
                f"a draw holds at most 2^34 normals, got {self.first_index + indices}: "
                "the noise counter would wrap"
            )
