"""The table of launch settings, and the one place where kernels are launched.

Every setting fits sm_80, sm_89 and sm_90 with no spill, which `make gpu-compile` checks. Before
sm_90 a product keeps both its operands in registers, so some settings name "older_warps" to share a
tile among more threads there.
"""

from functools import cache
from typing import Any

import torch

Setting = dict[str, int]

PROGRAMS = 1024  # this many fill any of those chips several times over
WORKSPACE = 2**25  # float32 values in a temporary buffer

_FORCES = {"ROWS": 64, "DEPTH": 16, "num_stages": 2}
_WARPS = {"num_warps": 4, "older_warps": 8}

# For each job, the setting that serves sizes up to each key. The last also serves larger ones.
SETTINGS: dict[str, dict[int, Setting]] = {
    # By the number of particles.
    "gram": {
        16: {"TILE": 16, "DEPTH": 32, "num_warps": 2, "num_stages": 3},
        32: {"TILE": 32, "DEPTH": 32, "num_warps": 4, "num_stages": 3},
        64: _WARPS | {"TILE": 64, "DEPTH": 16, "num_stages": 3},
    },
    "few_forces": {
        16: {"TILE": 16, "COLUMNS": 64, "num_warps": 4, "num_stages": 3},
        32: {"TILE": 32, "COLUMNS": 16, "num_warps": 4, "num_stages": 3},
    },
    "median_of_few": {
        32: {"TILE": 32, "num_warps": 4},
        128: {"TILE": 128, "num_warps": 16},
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
    "count_window": {
        2: {"WIDTH": 2, "ROWS": 16, "TILE": 128, "DEPTH": 0, "num_warps": 4, "num_stages": 1},
        8: {"WIDTH": 8, "ROWS": 8, "TILE": 128, "DEPTH": 0, "num_warps": 4, "num_stages": 1},
        9: {"WIDTH": 0, "ROWS": 64, "TILE": 64, "DEPTH": 16, "num_warps": 4, "num_stages": 2},
    },
    "normals": {
        256: {"DRAWS": 16, "BLOCKS": 16, "num_warps": 4},
        1024: {"DRAWS": 1, "BLOCKS": 256, "num_warps": 4},
    },
    # By the outputs of the widest layer.
    "layers": {
        32: {"ROWS": 64, "UNITS": 32, "DEPTH": 16, "num_warps": 4, "num_stages": 3},
        64: {"ROWS": 128, "UNITS": 64, "DEPTH": 16, "num_warps": 8, "num_stages": 3},
    },
    # For any size.
    "product_forces": {0: _FORCES | _WARPS | {"COLUMNS": 32, "DRAFT": 0}},
    "draft_forces": {0: _FORCES | _WARPS | {"COLUMNS": 64, "DRAFT": 1}},
    "older_count_window": {0: {"WIDTH": 0, "ROWS": 32, "TILE": 32, "DEPTH": 16, "num_warps": 4}},
    "drawn_layers": {0: {"ROWS": 64, "UNITS": 32, "DEPTH": 16, "num_warps": 4, "num_stages": 2}},
    "weight_gradients": {0: _WARPS | {"TILE": 64, "DEPTH": 16, "num_stages": 3}},
    "update": {0: {"BLOCK": 1024, "num_warps": 8}},
    "add_splits": {0: {"SPLITS": 64, "BLOCK": 32, "num_warps": 4}},
    "sample_pairs": {0: {"PAIRS": 512, "DEPTH": 8, "num_warps": 8}},
    "bracket": {0: {"SAMPLES": 2**14, "num_warps": 16}},
    "narrow_window": {0: {"BLOCK": 4096, "num_warps": 16}},
}


def pick(job: str, size: int = 0) -> Setting:
    """The setting of a job at this size."""
    for most, setting in SETTINGS[job].items():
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


@cache
def has_older_products(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (9, 0)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run a kernel on its first argument's device, in that device's current stream."""
    warps = constants.pop("older_warps", None)
    if warps and has_older_products(args[0].device):
        constants["num_warps"] = warps
    # Left to itself, the assembler spills a few registers to fit one more program.
    constants["maxnreg"] = min(255, 2048 // constants["num_warps"])
    with torch.cuda.device_of(args[0]):
        kernel[grid](*args, **constants)
