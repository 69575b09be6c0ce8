"""Large sweeps against a mock server that answers each row after 100 ms. Each size runs in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
from support.kernels import child_environment

import mlx_notebook as mn
from benchmarks.common import report, require, seconds, warn_if_busy

MODELS: list[str] = []
SIZES = [int(size) for size in os.environ.get("ROWS", "100000 1000000").split()]
IN_FLIGHT = 256
PROMPTS = {"plain": "Is this ticket fine? {{ text }}", "polite": "{{ text }} Please, is that fine?"}


@contextmanager
def mock_server() -> Iterator[dict[str, Any]]:
    """Send requests to a mock in a process of its own. What it saw is in the result, once the block has ended."""
    command, seen = [sys.executable, "-m", "support.mock_server"], {}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=child_environment(), **pipes) as mock:
        mn.configure(model="mock", base_url=mock.stdout.readline().strip(), max_batch=IN_FLIGHT)
        yield seen
        seen |= json.loads(mock.communicate("\n")[0])


def measure(size: int) -> dict[str, float]:
    """One sweep of two prompts, in an empty folder where it is kept as any sweep is."""
    mn.configure(runs_bytes=None)
    inputs = range(size // len(PROMPTS))
    table = pd.DataFrame({"text": [f"Ticket {n}: my card has not come." for n in inputs], "n": inputs})
    process, peak = psutil.Process(), 0
    with mock_server() as seen:
        before, began = process.memory_info().rss, time.time()
        runs = mn.Session().sweep(PROMPTS, table, expect=lambda reply, row: "fine" in reply.text and row["n"] % 10 > 0)
        while not runs.done:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
        took, figures = time.time() - began, {}
        for name in ("summary", "compare"):
            figures[name] = seconds(getattr(runs, name))
            peak = max(peak, process.memory_info().rss)
        require(runs.pass_rate == 0.9 and runs[0].text == "It is fine.", "WRONG RESULTS")
    require(seen["most_open"] <= IN_FLIGHT and seen["requests"] == size, f"The server saw {seen}")
    kept = sum(path.stat().st_size for path in Path(".mlx_notebook").iterdir())
    return figures | {
        "first": seen["first_at"] - began,
        "took": took,
        "memory": (peak - before) / 1e6,
        "kept": kept / 1e6,
    }


def main() -> None:
    warn_if_busy()
    results = []
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "benchmarks.remote", str(size)]
            printed = subprocess.run(command, cwd=folder, env=child_environment(), stdout=subprocess.PIPE, check=True)
        results.append(found := json.loads(printed.stdout))
        report(f"{size:,} rows: seconds to the first request", found["first"], "with the client's import", at_most=2)
        report("  rows a second", size / found["took"], f"{IN_FLIGHT} in flight; {found['took']:.0f} s", at_least=800)
        report(
            "  peak memory beyond the table, MB", found["memory"], f"{found['kept']:.0f} MB kept on disk", at_most=300
        )
    first, last, times = results[0], results[-1], SIZES[-1] / SIZES[0]
    report(f"Memory at {times:g} times the rows", last["memory"] / first["memory"], "")
    for name in ("summary", "compare"):
        detail = f"{last[name]:.2f} s and {first[name]:.3f} s"
        report(f"Time of {name} at {times:g} times the rows", last[name] / first[name], detail, at_most=times * 1.2)


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]))))
