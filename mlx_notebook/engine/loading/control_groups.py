"""The Linux control groups whose limits apply to this process, as in a container or a systemd service."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIPS, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def group_folders(controller: str) -> Iterator[tuple[Path, int]]:
    """The folders of the process's own group and those above it, each with its version of cgroups.

    A container may see its own group as the root, and then the other folders do not exist.
    """
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else []:
        _, controllers, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        for path in (own, *own.parents):
            if not controllers:
                yield MOUNT / path, 2
            elif controller in controllers.split(","):
                yield MOUNT / controller / path, 1


def core_quota() -> float:
    """How many cores' worth of time the process may use, or infinity if there is no limit."""
    cores = math.inf
    for folder, version in group_folders("cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        # With no limit, the quota is "max" in version 2, and -1 in version 1.
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            cores = min(cores, quota / period) if quota > 0 else cores
    return cores
