"""A certificate: its terms, its statement and its file."""

import json
import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from fastbdl.models import storage
from fastbdl.pacbayes.bounds import complexity, kl_inverse
from fastbdl.pacbayes.scales import index_cost


def certified_bound(
    *,
    empirical_error: float,
    mc_samples: int,
    delta_mc: float,
    kl: float,
    prior_cost: float,
    n: int,
    delta: float,
) -> float:
    """The formula that `certify` states."""
    error = kl_inverse(empirical_error, math.log(1 / delta_mc) / mc_samples)
    return kl_inverse(error, complexity(kl, prior_cost, n, delta))


@dataclass(frozen=True)
class Certificate:
    """With probability `confidence`, a drawn network's error is at most `bound`.

    `delta` and `delta_mc` are the ones in the formula: the caller's, divided by `attempts`.
    `prior_indices` are the integers that `prior_cost` pays for, and `prior_scales` what they name.
    `weights` is a hash of the posterior that was certified.
    """

    bound: float
    empirical_error: float
    mc_samples: int
    delta_mc: float
    kl: float
    prior_cost: float
    n: int
    delta: float
    attempts: int
    passes: int
    estimator: str
    seed: int
    prior: str
    prior_indices: tuple[int, ...]
    prior_scales: dict[str, float]
    weights: str

    @property
    def confidence(self) -> float:
        return 1 - self.attempts * (self.delta + self.delta_mc)

    def recompute(self) -> float:
        """The bound, from the other terms alone."""
        return certified_bound(
            empirical_error=self.empirical_error,
            mc_samples=self.mc_samples,
            delta_mc=self.delta_mc,
            kl=self.kl,
            prior_cost=self.prior_cost,
            n=self.n,
            delta=self.delta,
        )

    def rounded(self, digits: int = 4) -> float:
        """The bound, rounded up so that it stays true."""
        return math.ceil(self.bound * 10**digits) / 10**digits

    def __str__(self) -> str:
        # Rounded down, beyond the error of the subtraction.
        percent = math.floor(self.confidence * 1e10 + 1e-4) / 1e8
        shared = f", each divided among {self.attempts} attempts" if self.attempts > 1 else ""
        terms = {
            "empirical error": f"{self.empirical_error:.4f} on n = {self.n:,} rows",
            "Monte Carlo": f"N = {self.mc_samples:,}: {self.estimator}, with seed {self.seed}",
            "mode": "eval",
            "KL": f"{self.kl:,.2f}",
            "prior": self.prior,
            "prior cost": f"{self.prior_cost:.2f}",
            "delta, delta_mc": f"{self.delta:.3g}, {self.delta_mc:.3g}{shared}",
        }
        return "\n".join(
            [
                f"With probability at least {percent:.10g}%, the error of a network drawn from the "
                f"posterior is at most {self.rounded():.4f}.",
                *(f"  {name:<17}{value}" for name, value in terms.items()),
            ]
        )

    def save(self, path: storage.PathLike) -> None:
        """Write the terms as JSON, atomically."""
        content = {"fastbdl": "certificate", "version": storage.FORMAT_VERSION, **asdict(self)}
        with storage.replacing(path) as file:
            file.write(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        """Read what `save` wrote, and check that the bound follows from the terms."""
        try:
            content = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is truncated, damaged or not JSON: {error}") from error
        storage.check_header(path, content, "certificate")
        try:
            terms: Any = {field.name: content[field.name] for field in fields(cls)}
            self = cls(**terms | {"prior_indices": tuple(terms["prior_indices"])})
            pairs = [(self.bound, self.recompute())]
            pairs.append((self.prior_cost, sum(map(index_cost, self.prior_indices))))
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise ValueError(f"{path} has a missing or invalid term: {error}") from error
        for stated, found in pairs:
            if not math.isclose(stated, found, rel_tol=1e-11):
                raise ValueError(f"{path} states {stated}, but its terms give {found}")
        return self
