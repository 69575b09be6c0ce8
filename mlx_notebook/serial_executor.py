"""A thread that runs calls in order."""

import logging
import queue
import threading
from collections.abc import Callable
from typing import Any


class SerialExecutor:
    """Runs calls one at a time, and logs any that raises.

    ThreadPoolExecutor cannot serve, because it refuses work as soon as the interpreter starts to exit, and replies
    must still be cancelled and delivered from `atexit`.
    """

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[..., object], tuple[Any, ...]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=f"mlx_notebook {name}", daemon=True)
        self._thread.start()

    def post(self, function: Callable[..., object], *args: Any) -> None:
        self._calls.put((function, args))

    def drain(self) -> None:
        """Wait for what was posted so far."""
        # An interrupt in `Event.wait` can leave the event locked, and this thread would then wait on it for ever.
        done: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.post(done.put, None)
        done.get()

    def close(self) -> None:
        """Finish what was posted, then stop."""
        self._calls.put(None)
        self._thread.join()

    def _run(self) -> None:
        while call := self._calls.get():
            try:
                call[0](*call[1])
            except Exception:
                logging.getLogger("mlx_notebook").exception("A background call failed")
            del call  # Otherwise its arguments, which may hold a model, would live until the next call.
