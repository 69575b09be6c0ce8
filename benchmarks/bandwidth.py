"""How fast this machine reads memory, which bounds one stream: each token reads every weight once."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.common import seconds

# This is far more than any processor's caches hold.
TOTAL_BYTES = 2**30
PASSES = 5


def read_bandwidth(threads: int) -> float:
    """Bytes a second that `threads` threads read together, at best.

    The reading is done by the C library's `memchr` and `memcmp`. They are vectorised, write nothing, and run
    without Python's lock. Some processors read two streams at once, as `memcmp` does, faster than one.
    """
    libc, size = ctypes.CDLL(None), TOTAL_BYTES // threads // 2
    libc.memchr.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t]
    libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
    # The halves of a buffer are equal and hold no zero, so neither function returns early.
    buffers = [np.ones(2 * size, np.uint8) for _ in range(threads)]
    addresses = [buffer.ctypes.data for buffer in buffers]
    readers = [lambda start: libc.memchr(start, 0, 2 * size), lambda start: libc.memcmp(start, start + size, size)]
    with ThreadPoolExecutor(threads) as pool:
        times = [seconds(lambda read=read: list(pool.map(read, addresses))) for read in readers * PASSES]
    return 2 * size * threads / min(times)
