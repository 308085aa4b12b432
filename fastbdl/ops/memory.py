"""How much memory a result may still take."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def _room_in_groups() -> Iterator[int]:
    """What each Linux control group above this process allows, less what it cannot reclaim."""
    listing = _OWN_GROUPS.read_text() if _OWN_GROUPS.exists() else ""
    for version_1, path in re.findall(r"^\d+:(memory)?:/(.*)$", listing, re.MULTILINE):
        name = "memory.limit_in_bytes" if version_1 else "memory.max"
        for group in (Path(path), *Path(path).parents):
            file = _GROUPS / version_1 / group / name
            if file.exists() and (limit := file.read_text().strip()).isdigit():
                usage = file.with_name("memory.stat")
                lines = usage.read_text() if usage.exists() else ""
                held = re.findall(r"^(?:anon|total_rss) (\d+)$", lines, re.MULTILINE)
                yield int(limit) - sum(map(int, held))


def free_memory(device: torch.device) -> int:
    """The bytes that new tensors can take on this device, within a container's limit."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        return total - torch.cuda.memory_allocated(device)
    import psutil

    return min([psutil.virtual_memory().available, *_room_in_groups()])
