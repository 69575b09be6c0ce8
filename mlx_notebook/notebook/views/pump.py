"""Sending every live view's messages from one thread, within one budget."""

import logging
import time
from typing import Protocol

from mlx_notebook.interrupts import uninterrupted
from mlx_notebook.worker import Worker

FRAME_SECONDS = 1 / 30
# Jupyter's server drops messages past 1,000 a second, final outputs included.
MESSAGES_A_SECOND = 200


class Flushable(Protocol):
    def flush(self) -> int:
        """Send what is new, and return how many messages that took."""


class Pump:
    def __init__(self) -> None:
        self._due: dict[Flushable, None] = {}
        self._is_scheduled = False
        self._worker = Worker("views")

    def wake(self, view: Flushable) -> None:
        self._due[view] = None
        if not self._is_scheduled:
            with uninterrupted():
                self._is_scheduled = True
                self._worker.post(self._send_frame)

    def close(self) -> None:
        """Send what is due, then stop. The next `wake` starts it again."""
        self._worker.finish()

    def _send_frame(self) -> None:
        self._is_scheduled = False
        if not self._due:
            return
        sent = 0
        for view in list(self._due):
            del self._due[view]  # This comes first, so that news during the flush wakes the view again.
            try:
                sent += view.flush()
            except Exception:
                logging.getLogger("mlx_notebook").exception("A view could not be updated")
        time.sleep(max(FRAME_SECONDS, sent / MESSAGES_A_SECOND))


pump = Pump()
