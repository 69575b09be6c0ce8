"""The processor that MLX runs on, and its memory."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import mlx.core as mx
import psutil

# The default cache budget is a share of all memory, or of what the weights leave if that is less, but has a floor.
CACHE_SHARE, SHARE_AFTER_WEIGHTS, LEAST_SHARE = 0.25, 0.5, 0.02


class Device:
    def __init__(self) -> None:
        self.is_cpu = mx.default_device() == mx.cpu
        self.name = "CPU" if self.is_cpu else "Metal" if mx.metal.is_available() else "CUDA"

    def total_bytes(self) -> int:
        host = min(psutil.virtual_memory().total, _container_limit())
        if self.is_cpu:
            return host
        info = mx.device_info()
        return int(info.get("memory_size") or info.get("total_memory") or host)

    def free_bytes(self) -> int:
        unused = self.total_bytes() - mx.get_active_memory()
        if self.is_cpu:
            return min(unused, psutil.virtual_memory().available + mx.get_cache_memory())
        return unused

    def default_cache_bytes(self, weight_bytes: int = 0) -> int:
        total = self.total_bytes()
        # Metal slows down well before all of the memory is in use.
        usable = total if self.is_cpu else mx.device_info().get("max_recommended_working_set_size", total)
        left = (usable - weight_bytes) * SHARE_AFTER_WEIGHTS
        return int(max(min(total * CACHE_SHARE, left), total * LEAST_SHARE))


def _container_limit() -> int:
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        # Each version of cgroups has only one of the two files, which holds "max" when there is no limit.
        with suppress(OSError, ValueError):
            return int(Path("/sys/fs/cgroup", name).read_text())
    return sys.maxsize


@functools.cache
def device() -> Device:
    """The device that was MLX's default when the engine first asked."""
    return Device()


@contextmanager
def wired_memory() -> Iterator[None]:
    """Within it, Metal keeps the weights from being paged out between steps. It does nothing on other devices."""
    # Importing mlx_lm takes seconds, and a caller's thread imports this module.
    from mlx_lm.utils import maybe_set_recommended_wired_limit

    before = maybe_set_recommended_wired_limit()
    try:
        yield
    finally:
        if before is not None:
            mx.set_wired_limit(before)
