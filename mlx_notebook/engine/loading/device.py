"""The processor that MLX runs on, and its memory."""

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from mlx_notebook.engine.loading import host_memory

# The default cache budget is a share of all memory, or of what the weights leave if that is less, but has a floor.
CACHE_SHARE, SHARE_AFTER_WEIGHTS, LEAST_SHARE = 0.25, 0.5, 0.02


class Device:
    def __init__(self) -> None:
        self.is_cpu = mx.default_device() == mx.cpu
        self.name = "CPU" if self.is_cpu else "Metal" if mx.metal.is_available() else "CUDA"

    def total_bytes(self) -> int:
        # Apple's GPUs share the host's memory, and only a CUDA card has its own.
        return int(mx.device_info()["total_memory"]) if self.name == "CUDA" else host_memory.total_bytes()

    def free_bytes(self) -> int:
        """What could be allocated now. The system's own count is used, as MLX's misses NumPy and other programs."""
        unused = int(mx.device_info()["free_memory"]) if self.name == "CUDA" else host_memory.free_bytes()
        # To the system, the freed buffers that MLX keeps for reuse are still in use.
        free = unused + mx.get_cache_memory()
        # macOS counts memory that it could page out as available, even where that is the model's own.
        return min(free, self.total_bytes() - mx.get_active_memory())

    def give_back_memory(self) -> None:
        """Return to the system whatever is no longer in use. Call it on the engine's thread."""
        gc.collect()
        mx.clear_cache()
        host_memory.trim_heap()

    def default_cache_bytes(self, weight_bytes: int = 0) -> int:
        total = self.total_bytes()
        # Metal slows down well before all of the memory is in use.
        usable = min(total, _recommended_bytes()) if self.name == "Metal" else total
        left = (usable - weight_bytes) * SHARE_AFTER_WEIGHTS
        return int(max(min(total * CACHE_SHARE, left), total * LEAST_SHARE))


def _recommended_bytes() -> int:
    return int(mx.device_info()["max_recommended_working_set_size"])


@functools.cache
def device() -> Device:
    """The device that was MLX's default when the engine first asked."""
    return Device()


@contextmanager
def wired_memory() -> Iterator[None]:
    """Within it, Metal keeps the weights from being paged out between steps. It does nothing on other devices."""
    if device().name != "Metal":
        yield
        return
    before = mx.set_wired_limit(_recommended_bytes())
    try:
        yield
    finally:
        mx.set_wired_limit(before)
