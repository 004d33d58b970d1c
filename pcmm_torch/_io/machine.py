"""The cores and the memory that this process may use, within any container's limits.

It needs only the standard library, since setup.py reads it too.
"""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path


def _settings(root: Path, controller: str, *names: str) -> Iterator[list[str]]:
    """The words in the named files, for this process's control group and each one above it."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # version 2, or 1
                group = Path(path.lstrip("/"))
                for level in (group, *group.parents):
                    folder = root / "sys/fs/cgroup" / controllers / level
                    with contextlib.suppress(OSError):
                        yield [w for name in names for w in (folder / name).read_text().split()]


@functools.cache
def cores(root: Path = Path("/")) -> int:
    """Those that it may run on, or fewer if its quota of CPU time would not keep them busy."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = (
        *_settings(root, "cpu", "cpu.max"),
        *_settings(root, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    )
    shares = (math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit())
    return min([count or 1, *shares])


def memory_bytes(root: Path = Path("/")) -> int:
    caps = (
        *_settings(root, "memory", "memory.max"),
        *_settings(root, "memory", "memory.limit_in_bytes"),
    )
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(cap) for (cap,) in caps if cap.isdigit())])
