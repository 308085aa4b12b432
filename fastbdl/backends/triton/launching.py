"""The table of launch settings, and the one place where kernels are launched.

`SETTINGS` are meant for sm_90. Other chips have less shared memory, or keep both operands of a
product in registers, so they take smaller tiles from `PORTABLE`. `make gpu-compile` checks that
every setting fits its chips with no spill.
"""

from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

Setting = dict[str, int]

PROGRAMS = 1024  # this many fill any of those chips several times over
WORKSPACE = 2**25  # float32 values in a temporary buffer

_FORCES = {"ROWS": 64, "DEPTH": 16, "num_warps": 4, "num_stages": 2}
_LAYERS = {"ROWS": 64, "DEPTH": 16, "LAST_UNITS": 0, "num_warps": 4, "num_stages": 3}
_NARROW = {"ROWS": 64, "DEPTH": 16, "LAST_UNITS": 16, "num_warps": 4, "num_stages": 2}
_DIRECT_COUNTS = {
    2: {"WIDTH": 2, "ROWS": 16, "TILE": 128, "DEPTH": 0, "num_warps": 4, "num_stages": 1},
    8: {"WIDTH": 8, "ROWS": 8, "TILE": 128, "DEPTH": 0, "num_warps": 4, "num_stages": 1},
}
_SMALL_GRAMS = {
    16: {"TILE": 16, "DEPTH": 32, "num_warps": 2, "num_stages": 3},
    32: {"TILE": 32, "DEPTH": 32, "num_warps": 4, "num_stages": 2},
}

# For each job, the setting that serves sizes up to each key. The last also serves larger ones.
SETTINGS: dict[str, dict[int, Setting]] = {
    # By the number of particles.
    "gram": _SMALL_GRAMS | {64: {"TILE": 64, "DEPTH": 16, "num_warps": 4, "num_stages": 3}},
    "few_forces": {
        16: {"TILE": 16, "COLUMNS": 64, "num_warps": 4, "num_stages": 3},
        32: {"TILE": 32, "COLUMNS": 16, "num_warps": 4, "num_stages": 3},
    },
    "median_of_few": {
        32: {"PAIRS": 512, "num_warps": 1},
        64: {"PAIRS": 2048, "num_warps": 8},
        128: {"PAIRS": 8192, "num_warps": 16},
        181: {"PAIRS": 16384, "num_warps": 16},
    },
    # By the number of columns. WIDTH of them are held in registers, and 0 stands for products.
    "direct_distances": {
        2: {"WIDTH": 2, "TILE": 64, "num_warps": 8},
        8: {"WIDTH": 8, "TILE": 64, "num_warps": 8},
    },
    "direct_forces": {
        2: {"WIDTH": 2, "ROWS": 32, "DEPTH": 32, "num_warps": 4, "num_stages": 1},
        4: {"WIDTH": 4, "ROWS": 16, "DEPTH": 32, "num_warps": 4, "num_stages": 1},
        8: {"WIDTH": 8, "ROWS": 16, "DEPTH": 32, "num_warps": 4, "num_stages": 1},
    },
    "count_window": _DIRECT_COUNTS
    | {9: {"WIDTH": 0, "ROWS": 64, "TILE": 64, "DEPTH": 16, "num_warps": 4, "num_stages": 2}},
    "normals": {
        256: {"DRAWS": 16, "BLOCKS": 16, "num_warps": 4},
        1024: {"DRAWS": 1, "BLOCKS": 256, "num_warps": 4},
    },
    # By the outputs of the widest layer.
    "narrow_layers": {32: _NARROW | {"UNITS": 32}, 64: _NARROW | {"UNITS": 64}},
    "layers": {
        32: _LAYERS | {"UNITS": 32},
        64: _LAYERS | {"ROWS": 128, "UNITS": 64, "num_warps": 8},
    },
    # For any size.
    "product_forces": {0: _FORCES | {"COLUMNS": 32, "DRAFT": 0}},
    "draft_forces": {0: _FORCES | {"COLUMNS": 64, "DRAFT": 1}},
    "drawn_layers": {0: _LAYERS | {"UNITS": 32, "num_stages": 2}},
    "weight_gradients": {0: {"TILE": 64, "DEPTH": 16, "num_warps": 4, "num_stages": 3}},
    "update": {0: {"BLOCK": 1024, "num_warps": 8}},
    "add_splits": {0: {"SPLITS": 64, "BLOCK": 32, "num_warps": 4}},
    "sample_pairs": {0: {"PAIRS": 512, "DEPTH": 8, "num_warps": 8}},
    "bracket": {0: {"SAMPLES": 2**14, "num_warps": 16}},
    "narrow_window": {0: {"BLOCK": 4096, "num_warps": 16}},
}

PORTABLE: dict[str, dict[int, Setting]] = {
    "gram": _SMALL_GRAMS | {64: {"TILE": 64, "DEPTH": 16, "num_warps": 8, "num_stages": 3}},
    "count_window": _DIRECT_COUNTS
    | {9: {"WIDTH": 0, "ROWS": 32, "TILE": 32, "DEPTH": 16, "num_warps": 4}},
    "product_forces": {0: _FORCES | {"COLUMNS": 32, "DRAFT": 0, "num_warps": 8}},
    "draft_forces": {0: _FORCES | {"COLUMNS": 64, "DRAFT": 1, "num_warps": 8}},
    "weight_gradients": {0: {"TILE": 64, "DEPTH": 16, "num_warps": 8, "num_stages": 3}},
}


@cache
def is_hopper(device: torch.device) -> bool:
    """Whether a device takes `SETTINGS` alone, as the interpreter does."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9


def pick(job: str, like: Tensor, size: int = 0) -> Setting:
    """The setting of a job at this size, on this tensor's device."""
    table = PORTABLE if job in PORTABLE and not is_hopper(like.device) else SETTINGS
    for most, setting in table[job].items():
        if size <= most:
            return setting
    return setting


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def split_span(length: int, programs: int, step: int, most: int) -> int:
    """How much of a long sum one program takes, if each part of the sum occupies `programs`.

    The span is a multiple of `step`, short enough to fill the chip, and at most `most`.
    """
    parts = max(1, PROGRAMS // programs)
    return min(most, step * ceil_div(length, step * parts))


def _kind(arg: Any) -> Any:
    """All that Triton may specialise a kernel on, in an argument that is not an int."""
    return (arg.dtype, arg.data_ptr() % 16) if isinstance(arg, Tensor) else type(arg)


def _compile_and_run(
    kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]
) -> Any:
    # Left to itself, the assembler spills a few registers to fit one more program.
    constants.setdefault("maxnreg", min(255, 2048 // constants["num_warps"]))
    with torch.cuda.device_of(args[0]):
        return kernel[grid](*args, **constants)


_ready: dict[Any, tuple[Any, list[Any]]] = {}


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run a kernel on its first argument's device, in that device's current stream.

    Triton takes longer to look a kernel up than a small one takes to run, so this remembers them.
    """
    index = args[0].get_device()
    if index < 0 or index != torch._C._cuda_getDevice():
        _compile_and_run(kernel, grid, args, constants)
        return
    kinds = [
        (a == 1, a & 15 == 0, -(2**31) <= a < 2**31) if type(a) is int else _kind(a) for a in args
    ]
    key = (kernel.fn, index, *kinds, *constants.items())
    if (found := _ready.get(key)) is None:
        compiled = _compile_and_run(kernel, grid, args, constants)
        _ready[key] = compiled, [constants[name] for name in kernel.arg_names[len(args) :]]
        return
    compiled, rest = found
    # An address spares Triton a query of the driver.
    values = [a.data_ptr() if isinstance(a, Tensor) else a for a in args]
    compiled[(*grid, 1, 1)](*values, *rest, stream=torch._C._cuda_getCurrentRawStream(index))


@lru_cache(64)
def _constant(value: float, device: torch.device, _stream: int) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=device)


def beside(scalar: Tensor | None, x: Tensor) -> Tensor | None:
    """A 0-d tensor on x's device. One from the host is written there once for each stream."""
    if scalar is None or scalar.device == x.device:
        return scalar
    if not x.is_cuda or torch.cuda.is_current_stream_capturing():
        return x.new_full((), scalar.item())
    return _constant(scalar.item(), x.device, torch._C._cuda_getCurrentRawStream(x.get_device()))
