"""The thread that does a recording's slow work on disk, so that no caller or stream of tokens waits for it."""

import logging
import queue
import threading
from collections.abc import Callable

from mlx_notebook.interrupts import StateLock, uninterrupted

PAUSE_SECONDS = 2.0


class Worker:
    """Runs calls in order, on a thread that exists only while there is work.

    Before the thread ends it calls `tidy`. That happens at `finish`, or after a pause with no calls in which
    `expects_more` is false.
    """

    def __init__(self, tidy: Callable[[], None], expects_more: Callable[[], bool]) -> None:
        self._tidy, self._expects_more = tidy, expects_more
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = StateLock()  # It keeps a call from being posted just as the thread ends.

    def post(self, call: Callable[[], object]) -> None:
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="mlx_notebook recording", daemon=True)
                thread.start()
                self._thread = thread
            self._calls.put(call)

    @uninterrupted()  # On Python 3.11, an interrupted join marks a thread as ended while it still runs.
    def finish(self) -> None:
        """Wait for the calls so far, for any that they post, and for the thread to end."""
        with self._lock:
            if thread := self._thread:
                self._calls.put(None)
        if thread:
            thread.join()

    def _run(self) -> None:
        pause = PAUSE_SECONDS
        while True:
            try:
                call = self._calls.get(timeout=pause)
            except queue.Empty:
                if pause and self._expects_more():
                    continue
                _call_logged(self._tidy)
                with self._lock:
                    if self._calls.empty():
                        self._thread = None
                        return
            else:
                if call is None:
                    pause = 0
                else:
                    _call_logged(call)


def _call_logged(call: Callable[[], object]) -> None:
    try:
        call()
    except Exception:
        logging.getLogger("mlx_notebook").exception("Work on a recording failed")
