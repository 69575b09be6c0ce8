"""One thread that sends every live view's messages, within one budget."""

import logging
import threading
import time
from typing import Protocol

from mlx_notebook.interrupts import uninterrupted

FRAME_SECONDS = 1 / 30
# Jupyter's server drops messages past 1,000 a second, final outputs included.
MESSAGES_A_SECOND = 200


class Flushable(Protocol):
    def flush(self) -> int:
        """Send what is new, and return how many messages that took."""


class Pump:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[Flushable, None] = {}
        self._thread: threading.Thread | None = None
        self._closing = False

    @uninterrupted()
    def wake(self, view: Flushable) -> None:
        with self._changed:
            self._due[view] = None
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="mlx_notebook views", daemon=True)
                self._thread.start()
            self._changed.notify()

    def close(self) -> None:
        """Send what is due, then stop. The next `wake` starts it again."""
        with self._changed:
            thread, self._closing = self._thread, True
            self._changed.notify()
        if thread:
            thread.join()
        self._closing = False

    def _run(self) -> None:
        while due := self._take():
            sent = 0
            while due:
                try:
                    sent += due.pop(0).flush()
                except Exception:
                    logging.getLogger("mlx_notebook").exception("A view could not be updated")
            time.sleep(max(FRAME_SECONDS, sent / MESSAGES_A_SECOND))

    def _take(self) -> list[Flushable]:
        with self._changed:
            self._changed.wait_for(lambda: self._due or self._closing)
            due, self._due = list(self._due), {}
            if not due:
                self._thread = None
            return due


pump = Pump()
