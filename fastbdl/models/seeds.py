"""A seed fixes a result and leaves the global generators as they were; None draws one."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fastbdl.ops.checks import check_count


def resolve_seed(seed: int | None) -> int:
    """The seed as an int in [0, 2^64), or a new one from torch's global generator."""
    if seed is None:
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    seed = check_count("seed", seed, least=0)
    if seed >= 2**64:
        raise ValueError(f"seed must be below 2**64, got {seed}")
    return seed


def derive_seed(seed: int, *labels: str | int) -> int:
    """A 63-bit seed for the use that `labels` name. Each of its bits depends on all of `seed`.

    torch's CPU generator reads only the low 32 bits of a seed, so give it a derived one.
    """
    digest = hashlib.blake2b(repr((seed, *labels)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[Callable[..., None]]:
    """Seed the global generators of torch, NumPy and Python for a block, then put them back.

    Models and data sets may draw from any of them. Yields `reseed(*labels)`, which moves them all
    to the stream that the labels name.
    """
    devices = set() if device is None or device.type in ("cpu", "meta") else {device}
    if torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    saved = {each: torch.get_device_module(each).get_rng_state(each) for each in devices}
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()
    python_state = random.getstate()

    def reseed(*labels: str | int) -> None:
        derived = derive_seed(seed, *labels)
        torch.default_generator.manual_seed(derived)
        np.random.seed(derived >> 31)
        random.seed(derived)
        for each in devices:
            state = torch.Generator(each).manual_seed(derived).get_state()
            torch.get_device_module(each).set_rng_state(state, each)

    try:
        reseed()
        yield reseed
    finally:
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        for each, state in saved.items():
            torch.get_device_module(each).set_rng_state(state, each)
