"""Our engine in a process of its own, so that its memory, threads and cores are those of one model alone."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil

import mlx_notebook as mn
from benchmarks.common import ask, finish, peak_memory
from benchmarks.workloads import WARM_UP, Sizes, Timed

Workload = Callable[[str, Sizes], dict[str, Timed]]


@dataclass(frozen=True)
class Loaded:
    """A process that has loaded its model and given one short reply. Memory is in resident bytes."""

    pid: int
    weight_bytes: int
    precision: str
    memory: int
    peak_memory: int


@dataclass(frozen=True)
class OurProcess:
    executor: ProcessPoolExecutor
    model: Path
    loaded: Loaded

    def start(self, workload: Workload, sizes: Sizes) -> Future[dict[str, Timed]]:
        """Begin one of the workloads in `benchmarks.ours`, which is timed inside the process."""
        return self.executor.submit(workload, str(self.model), sizes)


@contextmanager
def our_process(model: Path, threads: int, cpus: list[int] | None = None) -> Iterator[OurProcess]:
    """A new process with `model` loaded, and with drafts and the disk cache off. `cpus` confines it to those."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        # The first task starts the process. It inherits these, as libraries read their thread count on import.
        with mock.patch.dict(os.environ, OMP_NUM_THREADS=str(threads), MLX_NOTEBOOK_DISK_CACHE="0"):
            loading = executor.submit(_load, str(model), cpus)
        yield OurProcess(executor, model, loading.result())


def _load(model: str, cpus: list[int] | None) -> Loaded:
    if cpus:
        # The engine's threads start at the first request, and inherit this thread's cores.
        os.sched_setaffinity(0, cpus)
    mn.configure(drafts=False)
    finish([ask(WARM_UP, model=model, max_tokens=2, temp=0.7)])
    (status,), pid = mn.status().models, os.getpid()
    return Loaded(pid, status.weight_bytes, status.precision, psutil.Process().memory_info().rss, peak_memory(pid))
