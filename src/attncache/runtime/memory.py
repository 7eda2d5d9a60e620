"""Free host and device memory of this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

CGROUP_ROOT, PROCESS_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CGROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
"""For cgroup v2 and for v1's controller: the limit's file, and the usage's key in memory.stat."""


def get_free_fraction(device: torch.device) -> float:
    """Return the free fraction of `device`'s memory, under the tightest limit that applies.

    On the host, the page cache counts as free. Containers and SLURM jobs are limited by cgroups.
    """
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return free / total
    host = psutil.virtual_memory()
    fractions = [host.available / host.total, *_iter_cgroup_free_fractions()]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            fractions.append(1 - process.memory_info().vms / limit)
    return min(fractions)


def _iter_cgroup_free_fractions() -> Iterator[float]:
    """Yield the free fraction of each limited cgroup that contains this process."""
    for line in PROCESS_CGROUPS.read_text().splitlines() if PROCESS_CGROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_key = _CGROUP_FILES[controller]
        group = Path(name.lstrip("/"))
        for directory in (CGROUP_ROOT / controller / path for path in (group, *group.parents)):
            with suppress(OSError, ValueError):  # not mounted here, or the limit is "max"
                limit = int((directory / limit_file).read_text())
                lines = (directory / "memory.stat").read_text().splitlines()
                yield 1 - int(dict(map(str.split, lines))[usage_key]) / limit
