"""How many cores this process can really use, which in a container is not the machine's count."""

import contextlib
import math
import os
from pathlib import Path

# The files that hold a quota and its period, in versions 2 and 1 of Linux's control groups.
_QUOTAS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def usable_cores(groups: Path = Path("/sys/fs/cgroup")) -> int:
    """The number of cores that this process may run on, capped by its cgroup's CPU quota."""
    is_linux = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if is_linux else os.cpu_count() or 1
    for names in _QUOTAS:
        with contextlib.suppress(OSError, ValueError):  # No quota reads "max", or -1.
            quota, period = map(int, " ".join((groups / n).read_text() for n in names).split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores
