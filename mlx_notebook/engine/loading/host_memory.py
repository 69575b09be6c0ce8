"""How much memory this process can have: the machine's, or less under the limit of a Linux control group."""

import ctypes
import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from mlx_notebook.engine.loading.control_groups import group_folders


@dataclass(frozen=True)
class Group:
    """A control group, with the names that its version of cgroups gives to each figure."""

    folder: Path
    limit_file: str
    usage_file: str
    stat_prefix: str  # of the lines in memory.stat that include the groups below

    def limit_bytes(self) -> int:
        """Raises ValueError if it has no limit, since the file then holds "max"."""
        return int((self.folder / self.limit_file).read_text())

    def free_bytes(self) -> int:
        # Usage includes cached files, such as the weights that were just read, which Linux drops when it needs room.
        stats = dict(line.split() for line in (self.folder / "memory.stat").read_text().splitlines())
        cached = sum(int(stats.get(self.stat_prefix + name, 0)) for name in ("active_file", "inactive_file"))
        return self.limit_bytes() - int((self.folder / self.usage_file).read_text()) + cached


def total_bytes() -> int:
    return min([_machine_bytes(), *_read_groups(Group.limit_bytes)])


def free_bytes() -> int:
    """What is left after all that this process and others hold, whichever library allocated it."""
    return max(min([psutil.virtual_memory().available, *_read_groups(Group.free_bytes)]), 0)


def trim_heap() -> None:
    """Return freed memory to the system."""
    if sys.platform == "linux":
        # glibc keeps freed blocks for reuse, and a cache's pages and a tokenizer are many thousands of them.
        ctypes.CDLL(None).malloc_trim(0)


def _read_groups(figure: Callable[[Group], int]) -> list[int]:
    figures = []
    for group in limiting_groups():
        with suppress(OSError, ValueError):
            figures.append(figure(group))
    return figures


@functools.cache
def _machine_bytes() -> int:
    return psutil.virtual_memory().total


@functools.cache
def limiting_groups() -> list[Group]:
    """The process's own group and those above it, if they allow less than the machine has."""
    groups = []
    for folder, version in group_folders("memory"):
        if version == 2:
            group = Group(folder, "memory.max", "memory.current", "")
        else:
            group = Group(folder, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
        with suppress(OSError, ValueError):
            if group.limit_bytes() < _machine_bytes():
                groups.append(group)
    return groups
