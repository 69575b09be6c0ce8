"""Where tools run: on the thread of a cell that waits for them, or else on one of their own."""

import queue
import threading
from collections.abc import Callable

from mlx_notebook.chat.pending import Work
from mlx_notebook.interrupts import StateLock, interruptible

Job = Callable[[], object]


class ToolThread:
    """Runs the calls of one turn, or of all of a sweep's rows, one at a time. Any thread may post to it."""

    def __init__(self, run_by_caller: bool = False) -> None:
        """With `run_by_caller`, jobs wait for `serve` or `run_next`. A caller who gives up must `run_in_background`."""
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._has_runner = run_by_caller
        self._lock = StateLock()

    @property
    def is_due(self) -> bool:
        return not self._jobs.empty()

    def post(self, job: Job) -> None:
        with self._lock:
            self._jobs.put(job)
            if not self._has_runner:
                self.run_in_background()

    def run_next(self) -> None:
        """Wait for a job, and run it on this thread."""
        with interruptible():
            self._jobs.get()()

    def serve(self, work: Work) -> None:
        """Run jobs on this thread until the work has ended."""
        work.when_done(lambda: self._jobs.put(lambda: None))
        while not work.done:
            self.run_next()

    def run_in_background(self) -> None:
        """Leave any jobs to a thread that lasts only while there are some."""
        with self._lock:
            self._has_runner = self.is_due
            if self._has_runner:
                threading.Thread(target=self._run_all, name="mlx_notebook tools", daemon=True).start()

    def _run_all(self) -> None:
        while self._has_runner:
            self.run_next()
            with self._lock:
                if not self.is_due:
                    self._has_runner = False
                    return
