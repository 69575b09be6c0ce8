"""A large sweep against a mock server that answers each row after 100 ms."""

import gc
import subprocess
import sys
import tracemalloc
from collections.abc import Iterator
from contextlib import contextmanager

from support.kernels import child_environment

import mlx_notebook as mn
from benchmarks.common import report, require, seconds, warn_if_busy

MODELS: list[str] = []
ROWS, IN_FLIGHT = 10_000, 256


@contextmanager
def mock_server() -> Iterator[None]:
    """Send requests to a mock in a process of its own, and check that it never had too many open."""
    environment = child_environment()
    command = [sys.executable, "-m", "support.mock_server"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as mock:
        mn.configure(model="mock", base_url=mock.stdout.readline().strip(), max_batch=IN_FLIGHT)
        yield
        most_open = int(mock.communicate("\n")[0])
        require(most_open <= IN_FLIGHT, f"The server had {most_open} requests open at once.")
        report("Most requests that the server had open", most_open, "", at_most=IN_FLIGHT)


def sweep(rows: int) -> mn.Sweep:
    runs = mn.Session().sweep(
        "Is ticket {{ n }} fine?", {"n": range(rows)}, expect=lambda reply, row: "fine" in reply.text
    )
    require(runs.pass_rate == 1, "A row failed.")
    return runs


def traced_megabytes(rows: int) -> tuple[float, float]:
    """What a sweep's results hold, and how far above that its peak was."""
    gc.collect()
    tracemalloc.start()
    runs = sweep(rows)
    gc.collect()
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del runs
    return kept / 1e6, (peak - kept) / 1e6


def main() -> None:
    warn_if_busy()
    with mock_server():
        sweep(IN_FLIGHT)
        took = seconds(lambda: sweep(ROWS))
        report(f"Rows a second, of {ROWS:,} with {IN_FLIGHT} in flight", ROWS / took, f"{took:.1f} s", at_least=400)
        (small, small_extra), (large, large_extra) = traced_megabytes(ROWS // 5), traced_megabytes(ROWS)
        detail = f"{large / ROWS * 1000:.1f} kB a row"
        report("Memory kept, at five times the rows", large / small, detail, at_most=5.5)
        detail = f"{large_extra:.0f} MB and {small_extra:.0f} MB"
        report("Peak beyond what is kept, at five times the rows", large_extra / small_extra, detail, at_most=2)
