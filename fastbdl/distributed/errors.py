"""What a rank raises when the fault is another rank's."""

from typing import NamedTuple, Self


class RankError(RuntimeError):
    """Another rank failed, or cannot be reached. `rank` is its place in the group, if known.

    If that rank raised a ValueError or a TypeError, this is one too, so that one `except` clause
    takes every rank down the same branch.
    """

    rank: int | None = None


class RankValueError(RankError, ValueError):
    pass


class RankTypeError(RankError, TypeError):
    pass


class Failure(NamedTuple):
    """An exception in a form that can be sent: the exception itself may not pickle."""

    kind: type[RankError]
    cause: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        kinds = {ValueError: RankValueError, TypeError: RankTypeError, Exception: RankError}
        kind = next(kind for base, kind in kinds.items() if isinstance(error, base))
        return cls(kind, f"{type(error).__name__}: {error}")

    def as_error(self, rank: int) -> RankError:
        error = self.kind(f"rank {rank} failed with {self.cause}")
        error.rank = rank
        return error
