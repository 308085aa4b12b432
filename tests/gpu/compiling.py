"""Compiles the kernels for chips that are not here: `python -m tests.gpu.compiling --help`.

The launchers run on meta tensors, and Triton's own front end specialises each launch, so what is
compiled is what a GPU would be given.
"""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from functools import cache, partial

os.environ["TRITON_INTERPRET"] = "0"

import triton
from triton.backends.compiler import GPUTarget

from tests.gpu import launches

SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # the most that one block may have


class AbsentDriver:
    """As much of a driver as compiling takes. Triton keeps its kernels by device."""

    def __init__(self, chip):
        self.chip = chip

    def get_current_device(self):
        return self.chip

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.chip, 32)


def resources(compiled):
    """Registers, and bytes of spills and other local memory, for each thread."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack, local = (
        int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL")
    )
    return registers, stack + local


def product_faults(compiled):
    """Each product must be asked for as tf32x3 and become three on the tensor cores."""
    asked = re.findall(r"= tt\.dot .*", compiled.asm["ttir"])
    lowered = re.findall(r"= (?:tt\.dot|ttng\.warp_group_dot) ", compiled.asm["ttgir"])
    if any("inputPrecision = tf32x3" not in product for product in asked):
        yield "a product is not tf32x3"
    elif len(lowered) != 3 * len(asked):
        yield f"{len(asked)} products became {len(lowered)}"
    elif asked and not re.search(r"mma.*\.tf32", compiled.asm["ptx"]):
        yield "the products miss the tensor cores"


def faults(compiled, chip, spilled):
    if compiled.metadata.shared > SHARED_BYTES[chip]:
        yield "too much shared memory"
    if spilled:
        yield f"{spilled} bytes spill"
    yield from product_faults(compiled)


@cache
def _launches(chip, pattern, quick):
    found = launches.record(launches.every_kind(), chip)
    found = [launch for launch in found if re.search(pattern, launch[0].__name__)]
    return [*{launch[0]: launch for launch in reversed(found)}.values()] if quick else found


def check(selection, index):
    """Compile one launch. Returns the kernel's hash, a line about it, and its faults."""
    (kernel, grid, args, named), chip = _launches(*selection)[index], selection[0]
    triton.runtime.driver.set_active(AbsentDriver(chip))
    compiled = kernel.warmup(*args, grid=grid, **named)
    registers, spilled = resources(compiled)
    constants = " ".join(f"{name}={value}" for name, value in named.items() if name.isupper())
    line = f"sm_{chip} {kernel.__name__} {constants}: {registers} registers"
    line += f", {compiled.metadata.shared} shared bytes"
    return compiled.hash, line, [*faults(compiled, chip, spilled)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chips", type=int, nargs="+", choices=SHARED_BYTES, default=SHARED_BYTES)
    parser.add_argument("--kernels", default="", help="only those whose names match this pattern")
    parser.add_argument("--quick", action="store_true", help="one launch of each kernel")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes")
    options = parser.parse_args()
    seen, count = set(), 0
    for chip in options.chips:
        selection = (chip, options.kernels, options.quick)
        indices = range(len(_launches(*selection)))
        with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
            for key, line, problems in pool.imap(partial(check, selection), indices, 4):
                if key not in seen:
                    seen.add(key)
                    count += len(problems)
                    print(line, *(f"FAULT: {problem}" for problem in problems), flush=True)
    print(f"Triton {triton.__version__}: {len(seen)} kernels, {count} faults")
    sys.exit(count > 0)


if __name__ == "__main__":
    main()
