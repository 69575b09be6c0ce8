"""A queue of calls, and the thread that runs them in order."""

import logging
import os
import queue
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from mlx_notebook.interrupts import StateLock, interruptible, uninterrupted


class Worker:
    """Runs calls one at a time, and logs any that raises. Any thread may post to it.

    ThreadPoolExecutor cannot serve. It refuses work as soon as the interpreter starts to exit, while replies must
    still be cancelled and delivered from `atexit`, and an interrupt can leave its futures locked.
    """

    def __init__(
        self,
        name: str,
        idle_seconds: float | None = None,
        *,
        before_end: Callable[[], object] = lambda: None,
        daemon: bool = True,
        paused: bool = False,
    ) -> None:
        """The thread starts with the first call. It ends at `stop` or after `idle_seconds`, and a call restarts it.

        A paused worker starts no thread until `resume`, so that its owner can run the calls with `run_next`.
        """
        self._name, self._idle_seconds, self._before_end, self._daemon = name, idle_seconds, before_end, daemon
        self._paused = paused
        self._lock = StateLock()  # It keeps a call from being posted just as the thread ends.
        self._clear()
        _workers.add(self)

    @property
    def has_calls(self) -> bool:
        return not self._calls.empty()

    @property
    def is_running(self) -> bool:
        return self._thread is not None

    def post(self, function: Callable[..., object], *args: Any) -> None:
        try:
            with self._lock:
                if not self._paused:
                    self._start()
                self._calls.put(partial(function, *args))
        except RuntimeError:
            if threading.main_thread().is_alive():
                raise
            self._run_logged(partial(function, *args))  # Python 3.12.1 starts no thread once it has begun to exit.

    def run_next(self) -> None:
        """While paused: wait for a call, and run it on this thread."""
        with interruptible():
            if call := self._calls.get():
                call()

    def resume(self) -> None:
        with self._lock:
            self._paused = False
            if self.has_calls:
                self._start()

    def drain(self) -> None:
        """Wait for the calls so far."""
        if self._thread not in (None, threading.current_thread()):
            done: queue.SimpleQueue[None] = queue.SimpleQueue()
            self.post(done.put, None)
            done.get()

    def stop(self) -> None:
        """Have the thread end as soon as no call is left."""
        with self._lock:
            if self._thread:
                self._calls.put(None)

    @uninterrupted()  # On Python 3.11, an interrupted join marks a thread as ended while it still runs.
    def finish(self, timeout: float | None = None) -> None:
        """Stop, and wait for the thread to end."""
        thread = self._thread
        self.stop()
        if thread and thread is not threading.current_thread():
            thread.join(timeout)

    def _clear(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def _start(self) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._run, name=f"mlx_notebook {self._name}", daemon=self._daemon)
            thread.start()
            self._thread = thread

    def _run(self) -> None:
        timeout = self._idle_seconds
        while True:
            try:
                call = self._calls.get(timeout=timeout)
            except queue.Empty:
                self._run_logged(self._before_end)
                with self._lock:
                    if not self.has_calls:
                        self._thread = None
                        return
                continue
            if call is None:
                timeout = 0
            else:
                self._run_logged(call)
            del call  # Otherwise its arguments, which may hold a model, would live until the next call.

    def _run_logged(self, call: Callable[[], object]) -> None:
        try:
            call()
        except Exception:
            logging.getLogger("mlx_notebook").exception("A call on the %s thread failed", self._name)


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


def _after_fork() -> None:
    """A forked child has none of the threads, and leaves their calls to the parent."""
    for worker in _workers:
        worker._clear()


os.register_at_fork(after_in_child=_after_fork)
