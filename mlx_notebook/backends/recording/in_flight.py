"""Identical requests that overlap. Generated twice they might differ, and a recording keeps only one."""

import threading
from collections.abc import Callable

from mlx_notebook.protocol.backend import Cancel, Emit
from mlx_notebook.protocol.errors import as_chat_error
from mlx_notebook.protocol.events import Failed, Progress


class InFlight:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[str, list[Callable[[], None]]] = {}

    def join(self, key: str, retry: Callable[[], Cancel], emit: Emit) -> Cancel | None:
        """None for the first, which must call `land`. For any other, `retry` runs after that."""
        cancels: list[Cancel] = []
        cancelled = threading.Event()

        def resume() -> None:
            try:
                if not cancelled.is_set():
                    cancels.append(retry())
            except Exception as error:
                emit(Failed(as_chat_error(error, "Sending the request")))
            if cancelled.is_set():
                cancel()

        def cancel() -> None:
            cancelled.set()
            for each in cancels:
                each()

        with self._lock:
            if key not in self._waiting:
                self._waiting[key] = []
                return None
            self._waiting[key].append(resume)
        emit(Progress("queue", "the same request from another cell"))
        return cancel

    def land(self, key: str) -> None:
        with self._lock:
            waiting = self._waiting.pop(key, [])
        for resume in waiting:
            resume()
