"""What the experiments share: their options, their process group, their meters and their files."""

import argparse
import ctypes
import json
import math
import os
import re
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from tqdm import tqdm

from fastbdl.distributed import Ranks


def parser(description):
    options = argparse.ArgumentParser(description=description.splitlines()[0])
    options.add_argument("--device", default="cpu", help="cpu or cuda; each rank takes its own GPU")
    options.add_argument("--out", type=Path, default=Path("results"), help="a folder")
    return options


def _memory_line(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Launch:
    """One process of an experiment. Under torchrun it joins the others, and `group` is set."""

    def __init__(self, name, args):
        self.name, self.args, self.group = name, args, None
        self.device = torch.device(args.device)
        backend = "gloo"
        if self.device.type == "cuda":
            gpus = torch.cuda.device_count()
            if self.device.index is None:
                self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
            torch.cuda.set_device(self.device)
            # NCCL cannot put two ranks on one GPU.
            backend = "nccl" if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= gpus else "gloo"
        if dist.is_torchelastic_launched():
            dist.init_process_group(backend)
            self.group = dist.group.WORLD
        self.ranks = Ranks(self.group)
        self.leads = self.ranks.rank == 0

    def own(self, whole):
        """This rank's rows, on its device."""
        share = self.ranks.share(len(whole))
        return whole[share.start : share.stop].to(self.device, copy=True)

    def largest(self, value):
        return max(each for (each,) in self.ranks.gather_numbers(value))

    def clock(self):
        """Seconds, once every rank has finished its work."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.ranks.gather_numbers()
        return time.perf_counter()

    def memory(self):
        """The bytes in use: by tensors on a GPU, or else resident. NaN where that is not known."""
        if self.device.type == "cuda":
            return torch.cuda.memory_allocated()
        if sys.platform != "linux":
            return math.nan
        ctypes.CDLL(None).malloc_trim(0)  # Memory that was freed would hide what is used next.
        return _memory_line("VmRSS")

    def peak_memory(self):
        """The highest `memory` since the last call."""
        if self.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            return peak
        if sys.platform != "linux":
            return math.nan
        peak = _memory_line("VmHWM")
        Path("/proc/self/clear_refs").write_text("5")
        return peak

    def progress(self, items=None, **options):
        return tqdm(items, self.name, disable=not self.leads, **options)

    def finish(self, rows, plot, panels):
        """Print the rows, and write them and plot(rows, *axes) to the output folder."""
        if not self.leads:
            return
        is_gpu = self.device.type == "cuda"
        content = {
            "options": {k: v for k, v in vars(self.args).items() if k != "out"},
            "device": torch.cuda.get_device_name() if is_gpu else self.device.type,
            "ranks": self.ranks.size,
            "threads": torch.get_num_threads(),
            "torch": torch.__version__,
            "rows": rows,
        }
        self.args.out.mkdir(parents=True, exist_ok=True)
        stem = self.args.out / self.name
        stem.with_suffix(".json").write_text(json.dumps(content, indent=1) + "\n")
        figure = Figure((3.9 * panels[1], 3.2 * panels[0]), layout="constrained")
        plot(rows, *figure.subplots(*panels, squeeze=False).flat)
        figure.savefig(stem.with_suffix(".png"), dpi=100)
        for row in rows:
            cells = (f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in row.items())
            print(", ".join(cell for cell in cells if "[" not in cell))
        print(f"Wrote {stem}.json and {stem}.png")


@contextmanager
def started(name, args):
    launch = Launch(name, args)
    with launch.ranks.together():
        yield launch
    if launch.group is not None:
        dist.destroy_process_group()


def column(rows, name, **wanted):
    """One value of each row that has these others."""
    return [row[name] for row in rows if wanted.items() <= row.items()]
