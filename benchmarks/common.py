"""Timing, reporting and the model that the benchmarks share."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil
from support.hub_models import SMOL, model_folder

import mlx_notebook as mn

REPEATS = 3
# A machine is busy when other programs use this many cores.
BUSY_CORES = 0.25
# A row that an earlier run had kept would not be computed.
mn.configure(runs_bytes=0)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def medians(*measures: Callable[[], float], repeats: int = REPEATS) -> list[float]:
    """Each measure's median. The measures take turns, so that a drift in the machine's speed affects each alike."""
    rounds = [[measure() for measure in measures] for _ in range(repeats)]
    return [statistics.median(values) for values in zip(*rounds, strict=True)]


def require(holds: bool, otherwise: str) -> None:
    """End the benchmark with a failing status if a result is wrong, as its speed then means nothing."""
    if not holds:
        sys.exit(f"  {otherwise}")


def cores() -> list[int]:
    """One processor number for each core that this process may use. A core's hyperthreads count once."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return list({Path(siblings.format(cpu)).read_text(): cpu for cpu in sorted(os.sched_getaffinity(0))}.values())


def warn_if_busy() -> None:
    """Say so if other programs are using our cores. Call it while the benchmark itself is idle.

    Threads that spin while they wait, as llama-server's do, slow down many times over on a shared core.
    """
    percents = psutil.cpu_percent(interval=1, percpu=True)
    if (used := sum(percents[cpu] for cpu in os.sched_getaffinity(0)) / 100) >= BUSY_CORES:
        print(f"  THE MACHINE IS BUSY: other programs use {used:.1f} cores, so do not trust these timings.", flush=True)


def peak_memory(pid: int) -> int:
    """The most bytes that a process has had resident. `ru_maxrss` would start at its parent's figure."""
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def report(name: str, value: float, detail: str, at_least: float | None = None, at_most: float | None = None) -> None:
    """Print a figure beside its target. A miss is not a failure, because timings vary from run to run."""
    verdict = ""
    if at_least is not None:
        verdict = f"{'met' if value >= at_least else 'MISSED'}: at least {at_least:g}"
    if at_most is not None:
        verdict = f"{'met' if value <= at_most else 'MISSED'}: at most {at_most:g}"
    print(f"  {name:<58} {value:8.2f}  {verdict:<24} {detail}", flush=True)


def ask(messages: Any, **options: Any) -> mn.Reply:
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    return mn.complete(messages, **{"model": SMOL} | options)


def finish(replies: Iterable[mn.Reply]) -> list[str]:
    return [reply.text for reply in list(replies)]


def forget_caches() -> None:
    mn.configure(cache_bytes=0)
    mn.configure(cache_bytes=None)


def mlx_lm_model() -> tuple[Any, Any]:
    """The network and tokenizer as the mlx-lm runner would have them: on a Linux CPU, in float32 on tuned kernels."""
    import mlx.core as mx
    import mlx_lm

    from mlx_notebook.engine.runners.cpu.tuning import tuning

    network, tokenizer = mlx_lm.load(str(model_folder()))
    if tuning().is_on:
        tuning().patch_mlx_for(network)
        network.set_dtype(mx.float32)
    mx.eval(network.state)
    return network, tokenizer
