"""The processor that MLX runs on: its memory, and its tuning."""

import functools
import os
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import mlx.core as mx
import psutil

from mlx_notebook.engine.runners.cpu.operations import Operations

TUNING_SWITCH = "MLX_NOTEBOOK_TUNE_CPU"
CACHE_SHARE, SHARE_AFTER_WEIGHTS, LEAST_SHARE = 0.25, 0.5, 0.02


class Device:
    def __init__(self) -> None:
        self.is_cpu = mx.default_device() == mx.cpu
        self.name = "CPU" if self.is_cpu else "Metal" if mx.metal.is_available() else "CUDA"
        self.notice = ""
        self.operations: Operations | None = None
        if self.is_cpu and sys.platform == "linux" and os.environ.get(TUNING_SWITCH) != "0":
            from mlx_notebook.engine.runners.cpu import kernels as library

            try:
                self.operations = Operations(library.load())
            except OSError as error:
                self.notice = f"Replies will be slow, as the tuned CPU path is off: {error}, then restart."
            else:
                # On a CPU mx.compile runs g++, for seconds, and gains nothing.
                mx.disable_compile()
                self.name = "CPU (tuned)"

    @property
    def tuned(self) -> bool:
        return self.operations is not None

    def fast_operations(self) -> AbstractContextManager[None]:
        return self.operations.active() if self.operations else nullcontext()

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
        with suppress(OSError, ValueError):
            return int(Path("/sys/fs/cgroup", name).read_text())
    return sys.maxsize


@functools.cache
def device() -> Device:
    """The process's one device. Tuning changes the loaded mlx, so it is done once."""
    return Device()
